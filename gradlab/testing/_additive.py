"""`assert_additive`: how far grad(total) is from the sum of its terms' gradients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradlab._api.arguments import named_losses, named_modules, parameter_names
from gradlab._capture.state.graph import is_leaf, leaves_behind, live_nodes
from gradlab._capture.torch_internals import outputs_of, running_backward_id
from gradlab._experiments.attribution.functions import copies_instead
from gradlab._experiments.attribution.hazards import Declined, require_no_cpp_function
from gradlab._experiments.attribution.replay import ordered
from gradlab.testing._shared import Failure, check_tolerances, message, number, tolerance

Gradients = Mapping[Any, Tensor]  # by parameter, or by its name; those that are None are left out


class _Defaults(NamedTuple):
    """The default tolerances for one precision. A coarser precision compares as greater."""

    rtol: float
    # The default atol, as a share of the largest gradient anywhere. It is for gradients that are
    # pure rounding noise, like that of a bias before BatchNorm.
    noise: float


_DOUBLE, _SINGLE = _Defaults(1e-10, 1e-13), _Defaults(1e-5, 2e-6)
_TF32, _HALF = _Defaults(4e-3, 5e-4), _Defaults(3e-2, 4e-3)


class GradientSum:
    """Adds up the gradients of several losses for each parameter, in double precision."""

    def __init__(self) -> None:
        self.sums: dict[Any, Tensor] = {}
        self.losses: dict[Any, list[str]] = defaultdict(list)  # those that reach each parameter
        self._magnitudes: dict[Any, Tensor] = {}

    def add(self, loss: str, grads: Gradients) -> None:
        for param, grad in grads.items():
            grad = _precise(grad)
            self.sums[param] = grad + self.sums.get(param, 0)
            self._magnitudes[param] = grad.abs() + self._magnitudes.get(param, 0)
            self.losses[param].append(loss)

    def scales(self) -> dict[Any, float]:
        """Each parameter's largest finite sum of magnitudes, to which its rounding is relative."""
        return {
            param: magnitude.nan_to_num(nan=0.0, posinf=0.0).max().item()
            for param, magnitude in self._magnitudes.items()
            if magnitude.numel()
        }

    def worst_gap(self, total: Gradients) -> float:
        """The largest difference from `total`, as a share of its parameter's scale."""
        scales, zero = self.scales(), torch.zeros(())
        gaps = []
        for param in self.sums.keys() | total.keys():
            difference = self.sums.get(param, zero) - _precise(total.get(param, zero))
            gaps.append(difference.abs().max() / (scales.get(param) or 1))
        return torch.stack(gaps).max().item()  # unlike Python's, this max keeps a NaN


def assert_additive(
    losses: Mapping[str, Tensor],
    modules: nn.Module | Mapping[str, nn.Module] | None = None,
    *,
    total: Tensor | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Assert that the gradient of the total is the sum of the losses' gradients.

    `losses` holds the named scalar terms, each with its weight applied. `total` is the loss that
    your code built from them, and defaults to their sum. Every element of every parameter that
    any of them reaches is compared; `modules` supplies the parameters' names.

    An element passes if it is within `atol + rtol * scale`, where `scale` is the parameter's
    largest sum of the terms' gradient magnitudes. The default tolerances allow for rounding in
    the precision that ran, under autocast and TF32 too. None is not zero, and NaN or Inf never
    passes.

    Call it before `backward`. It runs one `autograd.grad` pass for each loss and one for the
    total, keeps the graph, and leaves `.grad` alone. Gradient hooks fire in those passes. A custom
    Function's backward runs on copies, and where it cannot, this raises RuntimeError.
    """
    __tracebackhide__ = True
    check_tolerances(rtol=rtol, atol=atol)
    terms = named_losses(losses)
    names = parameter_names(named_modules(modules))
    try:
        mismatches, compared = _compare(terms, _checked_total(terms, total), names, rtol, atol)
    except Declined as reason:
        raise RuntimeError(f"gradlab declines to check the sum: {reason}") from reason.__cause__
    if mismatches:
        parts = " + ".join(f"grad({name})" for name in terms)
        headline = f"grad(total) is not {parts} for {len(mismatches)} of {compared} parameters"
        raise AssertionError(message(headline, mismatches))


def _compare(
    terms: dict[str, Tensor],
    total: Tensor,
    names: dict[Tensor, str],
    rtol: float | None,
    atol: float | None,
) -> tuple[list[Failure], int]:
    """The parameters that differ, and how many were compared."""
    losses = [*terms.values(), total]
    for node in live_nodes(loss.grad_fn for loss in losses):
        require_no_cpp_function(node)
    reached = dict.fromkeys(_leaves(losses))
    if not reached:
        raise ValueError("no loss requires grad, so nothing would be checked")
    leaves = [p for p in names if p in reached] + [p for p in reached if p not in names]

    def summed(factor: float) -> GradientSum:
        result = GradientSum()
        for name, term in terms.items():
            result.add(name, _gradients(term, leaves, factor))
        return result

    parts, whole = summed(1), _gradients(total, leaves)
    scales, by_dtype = parts.scales(), _defaults_by_dtype(losses, leaves)
    largest = max(scales.values(), default=0.0)

    def tolerances(leaf: Tensor, at_least: _Defaults) -> tuple[float, float, float]:
        """The difference that is allowed, and the rtol and atol that give it."""
        default = max(by_dtype[leaf], at_least)
        relative = default.rtol if rtol is None else rtol
        absolute = default.noise * largest if atol is None else atol
        return absolute + relative * scales.get(leaf, 0.0), relative, absolute

    def mismatches(at_least: _Defaults) -> Iterator[Failure]:
        for leaf in leaves:
            allowed, relative, absolute = tolerances(leaf, at_least)
            if difference := _difference(parts.sums.get(leaf), whole.get(leaf), allowed):
                expected, observed, note = difference
                yield Failure(
                    names.get(leaf, f"unnamed, of shape {tuple(leaf.shape)} (pass modules=...)"),
                    f"{expected} from {' + '.join(parts.losses[leaf]) or 'the losses'}",
                    f"{observed} from the total",
                    tolerance(allowed, relative, absolute),
                    note,
                )

    def repeats(again: GradientSum, at_least: _Defaults) -> bool:
        return again.sums.keys() == parts.sums.keys() and all(
            ((again.sums[leaf] - grad).abs() <= tolerances(leaf, at_least)[0] / 2).all()
            for leaf, grad in parts.sums.items()
        )

    # A kernel may use a lower precision than any dtype shows, as TF32 does. Where that could decide
    # the matter, measure it: with the losses scaled by 4/3, the same passes round differently.
    # A factor of 2 leaves rounding as it was, so if that changes them, they are not linear.
    precision = _DOUBLE
    if any(mismatches(_DOUBLE)) and not any(mismatches(_HALF)):
        again = summed(4 / 3)
        measured = next((p for p in (_DOUBLE, _SINGLE, _TF32, _HALF) if repeats(again, p)), _DOUBLE)
        if measured is not _DOUBLE and repeats(summed(2), _DOUBLE):
            precision = measured
    return list(mismatches(precision)), len(leaves)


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


def _gradients(loss: Tensor, leaves: list[Tensor], factor: float = 1) -> Gradients:
    """The loss's gradients, from a pass in which it is multiplied by `factor`."""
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
    pairs = zip(leaves, grads, strict=True)
    return {leaf: _precise(grad) / factor for leaf, grad in pairs if grad is not None}


def _precise(grad: Tensor) -> Tensor:
    return grad.to_dense().cpu().to(torch.promote_types(grad.dtype, torch.float64))


def _defaults_by_dtype(losses: Iterable[Tensor], leaves: list[Tensor]) -> dict[Tensor, _Defaults]:
    """For each leaf, the coarsest dtype that gradient has on its way there, as under autocast."""
    found = {leaf: _of(leaf.dtype) for leaf in leaves}
    arriving: dict[object, _Defaults] = {}
    for node in reversed(ordered(loss.grad_fn for loss in losses if loss.grad_fn is not None)):
        coarsest = max([arriving.get(node, _DOUBLE), *(_of(o.dtype) for o in outputs_of(node))])
        for edge, _ in node.next_functions:
            arriving[edge] = max(coarsest, arriving.get(edge, _DOUBLE))
        if is_leaf(node):
            found[node.variable] = coarsest
    return found


def _of(dtype: torch.dtype) -> _Defaults:
    if not (dtype.is_floating_point or dtype.is_complex):
        return _DOUBLE
    return {64: _DOUBLE, 32: _SINGLE}.get(torch.finfo(dtype).bits, _HALF)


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
