"""Measures how far grad(total) is from the sum of its terms' gradients."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradlab._capture.state.graph import leaves_behind, live_nodes
from gradlab._capture.torch_internals import running_backward_id
from gradlab._experiments.attribution.functions import copies_instead
from gradlab._experiments.attribution.hazards import require_no_cpp_function
from gradlab.testing._additivity_rounding import (
    DOUBLE,
    HALF,
    Gradients,
    Rounding,
    by_dtype,
    measured,
)
from gradlab.testing._failure import Mismatch, number, tolerance


def compare(
    terms: dict[str, Tensor],
    total: Tensor | None,
    names: dict[Tensor, str],
    rtol: float | None,
    atol: float | None,
) -> tuple[list[Mismatch], int]:
    """The parameters that differ, and how many were compared."""
    total = _checked_total(terms, total)
    losses = [*terms.values(), total]
    for node in live_nodes(loss.grad_fn for loss in losses):
        require_no_cpp_function(node)
    reached = dict.fromkeys(_leaves(losses))
    if not reached:
        raise ValueError("no loss requires grad, so nothing would be checked")
    leaves = [p for p in names if p in reached] + [p for p in reached if p not in names]

    sums: dict[Tensor, Tensor] = {}
    magnitudes: dict[Tensor, Tensor] = {}
    sources: dict[Tensor, list[str]] = {leaf: [] for leaf in leaves}
    for name, term in terms.items():
        for leaf, grad in _gradients(term, leaves).items():
            sums[leaf] = grad + sums.get(leaf, 0)
            magnitudes[leaf] = grad.abs() + magnitudes.get(leaf, 0)
            sources[leaf].append(name)
    scales = {leaf: _largest(magnitude) for leaf, magnitude in magnitudes.items()}
    largest = max(scales.values(), default=0.0)
    whole = _gradients(total, leaves)
    roundings = by_dtype(losses, leaves)

    def tolerances(leaf: Tensor, at_least: Rounding) -> tuple[float, float, float]:
        default = max(roundings[leaf], at_least)
        relative = default.rtol if rtol is None else rtol
        absolute = default.noise * largest if atol is None else atol
        return absolute + relative * scales.get(leaf, 0.0), relative, absolute

    def mismatches(at_least: Rounding) -> Iterator[Mismatch]:
        for leaf in leaves:
            allowed, relative, absolute = tolerances(leaf, at_least)
            if difference := _difference(sums.get(leaf), whole.get(leaf), allowed):
                expected, observed, note = difference
                yield Mismatch(
                    names.get(leaf, f"unnamed, of shape {tuple(leaf.shape)} (pass modules=...)"),
                    f"{expected} from {' + '.join(sources[leaf]) or 'the losses'}",
                    f"{observed} from the total",
                    tolerance(allowed, relative, absolute),
                    note,
                )

    rounding = DOUBLE
    # Measuring costs more passes, so it waits until rounding could decide the matter.
    if any(mismatches(DOUBLE)) and not any(mismatches(HALF)):
        rounding = measured(
            sums,
            lambda factor: _summed_gradients(terms.values(), leaves, factor),
            lambda leaf, at_least: tolerances(leaf, at_least)[0],
        )
    return list(mismatches(rounding)), len(leaves)


def _checked_total(terms: dict[str, Tensor], total: Tensor | None) -> Tensor:
    for name, term in terms.items():
        if term.numel() != 1:
            raise ValueError(f"loss {name!r} must be one number, not shape {tuple(term.shape)}")
    if total is None:
        if len(terms) < 2:
            raise ValueError("pass two or more losses, or a total to compare the one loss with")
        first, *rest = terms.values()
        with torch.enable_grad():
            return sum(rest, first)
    if not isinstance(total, Tensor):
        raise TypeError(f"total must be a tensor, not {type(total).__name__}")
    if total.numel() != 1:
        raise ValueError(f"total must be one number, not shape {tuple(total.shape)}")
    return total


def _leaves(losses: list[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from these would write."""
    own = [loss for loss in losses if loss.is_leaf and loss.requires_grad]
    return own + [node.variable for node in leaves_behind(loss.grad_fn for loss in losses)]


def _summed_gradients(losses: Iterable[Tensor], leaves: list[Tensor], factor: float) -> Gradients:
    sums: Gradients = {}
    for loss in losses:
        for leaf, grad in _gradients(loss, leaves, factor).items():
            sums[leaf] = grad / factor + sums.get(leaf, 0)
    return sums


def _gradients(loss: Tensor, leaves: list[Tensor], factor: float = 1) -> Gradients:
    """The gradients that are not None: dense, on the CPU and in double precision."""
    if not loss.requires_grad:
        return {}
    with torch.enable_grad():
        root = loss * factor
    this_pass: list[int] = []  # its id, by which autograd's own threads know it
    root.register_hook(lambda _: this_pass.append(running_backward_id()))
    try:
        with copies_instead(lambda: running_backward_id() in this_pass):
            grads = torch.autograd.grad(root, leaves, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "second time" not in str(error):
            raise
        raise ValueError(
            "backward has freed the graph: call assert_additive before it, or pass it"
            " retain_graph=True"
        ) from error
    return {
        leaf: grad.to_dense().cpu().to(torch.promote_types(grad.dtype, torch.float64))
        for leaf, grad in zip(leaves, grads, strict=True)
        if grad is not None
    }


def _largest(magnitude: Tensor) -> float:
    finite = magnitude.nan_to_num(nan=0.0, posinf=0.0)
    return finite.max().item() if finite.numel() else 0.0


def _difference(
    expected: Tensor | None, observed: Tensor | None, allowed: float
) -> tuple[str, str, str] | None:
    """Expected, observed and a note, in words; None if they agree."""
    if expected is None or observed is None:
        if expected is observed:
            return None
        left, right = (
            "None" if grad is None else f"norm {number(grad.norm().item())}"
            for grad in (expected, observed)
        )
        if observed is None:
            return left, right, "the total does not reach it: look for .item() or .detach()"
        return left, right, "the total has a term that is not among the losses"
    errors = (observed - expected).abs()
    wrong = int((~(errors <= allowed)).sum())  # a comparison with NaN is False
    if not wrong:
        return None
    worst = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
    note = f"{wrong} of {errors.numel()} elements differ; shown is the worst, at {list(worst)}"
    if not errors.isfinite().all():
        note += "; NaN or Inf never passes"
    return number(expected[worst].item()), number(observed[worst].item()), note
