"""Inner products of gradients, with float64's range at close to float32's cost."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradlab._capture.tensors import widen
from gradlab._trace.model import ParamId

_CHUNK = 1 << 18  # longer float32 sums lose digits
TermGrads = Mapping[ParamId, Mapping[str, Tensor]]


def flat(grad: Tensor) -> Tensor:
    grad = grad.detach().to_dense()
    grad = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
    return grad.reshape(-1).to(torch.promote_types(grad.dtype, torch.float32))


def dot(first: Tensor, second: Tensor) -> float:
    """Of two flat tensors."""
    chunks = list(zip(first.split(_CHUNK), second.split(_CHUNK), strict=True))
    total = sum(torch.dot(a, b).item() for a, b in chunks)
    if not 1e-20 < abs(total) < math.inf:
        total = sum(torch.dot(widen(a), widen(b)).item() for a, b in chunks)
    return total


def norm(grad: Tensor) -> float:
    return math.sqrt(dot(grad, grad))


def attribution_fields(terms: Sequence[str], grads: TermGrads) -> dict[str, object]:
    """The figures of an `Attribution` event, from flat gradients."""
    reach, products = {}, {}
    for param, by_term in grads.items():
        parts = list(by_term.values())
        upper = {
            (i, j): dot(a, b) for i, a in enumerate(parts) for j, b in enumerate(parts) if i <= j
        }
        order = range(len(parts))
        reach[param] = tuple(terms.index(term) for term in by_term)
        products[param] = tuple(upper[min(i, j), max(i, j)] for i in order for j in order)
    return {"terms": tuple(terms), "reach": reach, "products": products}
