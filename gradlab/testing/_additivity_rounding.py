"""The tolerances that allow for the precision in which a backward pass really ran."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gradlab._capture.state.graph import is_leaf
from gradlab._capture.torch_internals import outputs_of
from gradlab._experiments.attribution.replay import ordered


class Rounding(NamedTuple):
    """The default tolerances for one precision. A coarser precision compares as greater."""

    rtol: float
    # The default atol, as a share of the largest gradient anywhere. It is for gradients that are
    # pure rounding noise, like that of a bias before BatchNorm.
    noise: float


DOUBLE, SINGLE = Rounding(1e-10, 1e-13), Rounding(1e-5, 2e-6)
TF32, HALF = Rounding(4e-3, 5e-4), Rounding(3e-2, 4e-3)
Gradients = dict[Tensor, Tensor]


def by_dtype(losses: Iterable[Tensor], leaves: list[Tensor]) -> dict[Tensor, Rounding]:
    """For each leaf, the coarsest dtype that gradient has on its way there, as under autocast."""
    found = {leaf: _of(leaf.dtype) for leaf in leaves}
    arriving: dict[object, Rounding] = {}
    for node in reversed(ordered(loss.grad_fn for loss in losses if loss.grad_fn is not None)):
        coarsest = max([arriving.get(node, DOUBLE), *(_of(o.dtype) for o in outputs_of(node))])
        for edge, _ in node.next_functions:
            arriving[edge] = max(coarsest, arriving.get(edge, DOUBLE))
        if is_leaf(node):
            found[node.variable] = coarsest
    return found


def measured(
    gradients: Gradients,
    scaled_by: Callable[[float], Gradients],
    allowed: Callable[[Tensor, Rounding], float],
) -> Rounding:
    """The precision that kernels used within, as TF32 does, which no dtype shows.

    `scaled_by` repeats the passes that gave `gradients` with a factor, and divides it out again.
    A factor of 2 leaves rounding as it was, so if it changes the result the backward pass is not
    linear. Any other factor rounds differently, and shows by how much.
    """

    def agrees(again: Gradients, rounding: Rounding) -> bool:
        return again.keys() == gradients.keys() and all(
            ((again[leaf] - grad).abs() <= allowed(leaf, rounding) / 2).all()
            for leaf, grad in gradients.items()
        )

    rounded_anew = scaled_by(4 / 3)
    rounding = next((r for r in (DOUBLE, SINGLE, TF32, HALF) if agrees(rounded_anew, r)), DOUBLE)
    return rounding if rounding is DOUBLE or agrees(scaled_by(2), DOUBLE) else DOUBLE


def _of(dtype: torch.dtype) -> Rounding:
    if not (dtype.is_floating_point or dtype.is_complex):
        return DOUBLE
    return {64: DOUBLE, 32: SINGLE}.get(torch.finfo(dtype).bits, HALF)
