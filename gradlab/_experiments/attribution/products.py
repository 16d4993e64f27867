"""Inner products of gradients, with float64's range at close to float32's cost."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from gradlab._capture.distributed.exchange import world
from gradlab._capture.measure.tensors import readable, widen
from gradlab._experiments.attribution.hazards import UNREAD, Declined
from gradlab._trace.events import Attribution
from gradlab._trace.model import ParamId

_CHUNK = 1 << 20  # longer float32 sums lose digits


class Flat:
    """A gradient as a real vector of at least float32."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    @classmethod
    def of(cls, grad: Tensor) -> "Flat":
        if not readable(grad):
            raise Declined(UNREAD)
        grad = grad.data if grad.layout is torch.strided else grad.data.to_dense()
        grad = torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad
        return cls((grad.float() if grad.dtype.itemsize < 4 else grad).reshape(-1))

    @cached_property
    def norm(self) -> float:
        return math.sqrt(self.dot(self))

    def dot(self, other: "Flat") -> float:
        chunks = [(self.values, other.values)]
        if self.values.numel() > _CHUNK:
            chunks = list(zip(self.values.split(_CHUNK), other.values.split(_CHUNK), strict=True))
        total = sum(torch.dot(a, b).item() for a, b in chunks)
        if not 1e-20 < abs(total) < math.inf:
            total = sum(torch.dot(widen(a), widen(b)).item() for a, b in chunks)
        return total


def attribution_event(
    terms: Sequence[str], grads: Mapping[ParamId, Mapping[str, Flat]]
) -> Attribution:
    """The inner products of the terms' gradients, for each parameter."""
    reach, products = {}, {}
    for param, by_term in grads.items():
        parts = list(by_term.values())
        order = range(len(parts))
        upper = {(i, i): parts[i].norm * parts[i].norm for i in order}
        upper |= {(i, j): parts[i].dot(parts[j]) for i in order for j in order if i < j}
        reach[param] = tuple(terms.index(term) for term in by_term)
        products[param] = tuple(upper[min(i, j), max(i, j)] for i in order for j in order)
    return Attribution(
        terms=tuple(terms), reach=reach, products=products, rank_local=world()[1] > 1
    )
