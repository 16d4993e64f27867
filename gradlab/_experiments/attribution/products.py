"""Inner products of gradients, with float64's range at close to float32's cost."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce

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
        grad = grad.data.to_dense()
        if grad.is_complex():
            grad = torch.view_as_real(grad.resolve_conj())
        if grad.dtype.itemsize < 4:
            grad = grad.float()
        return cls(grad.reshape(-1))

    @cached_property
    def norm(self) -> float:
        return math.sqrt(self.dot(self))

    def dot(self, other: "Flat") -> float:
        chunks = [(self.values, other.values)]
        if self.values.numel() > _CHUNK:
            chunks = list(zip(self.values.split(_CHUNK), other.values.split(_CHUNK), strict=True))
        total = sum(torch.dot(a, b).item() for a, b in chunks)
        if not 1e-20 < abs(total) < math.inf:  # float32 may have underflowed or overflowed
            total = sum(torch.dot(widen(a), widen(b)).item() for a, b in chunks)
        return total


def _all_products(grads: list[Flat]) -> tuple[float, ...]:
    """The inner product of each gradient with each, row by row.

    For one or two, a call for each product is fastest. For more, one matrix product is, and it is
    in float64 because autocast and TF32 leave that alone.
    """
    if not grads:
        return ()
    first, last = grads[0], grads[-1]
    if len(grads) == 1:
        return (first.norm * first.norm,)
    if len(grads) == 2:
        mixed = first.dot(last)
        return first.norm * first.norm, mixed, mixed, last.norm * last.norm
    columns = max(1, _CHUNK // len(grads))
    chunks = zip(*(grad.values.split(columns) for grad in grads), strict=True)
    matrices = (widen(torch.stack(chunk)) for chunk in chunks)
    total = reduce(torch.add, (rows @ rows.T for rows in matrices))
    return tuple(total.flatten().tolist())


def attribution_event(
    terms: Sequence[str], grads: Mapping[ParamId, Mapping[str, Flat]]
) -> Attribution:
    """The inner products of the terms' gradients, for each parameter."""
    index = {term: place for place, term in enumerate(terms)}
    reach, products = {}, {}
    for param, by_term in grads.items():
        reach[param] = tuple(index[term] for term in by_term)
        products[param] = _all_products(list(by_term.values()))
    return Attribution(
        terms=tuple(terms), reach=reach, products=products, rank_local=world()[1] > 1
    )
