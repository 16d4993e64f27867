"""Finds copies of the weights in plain tensors, such as an average that is kept in a dict."""

import gc
import math
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from gradlab._analysis.facts import grouped
from gradlab._capture.context import Context
from gradlab._capture.measure.tensors import readable
from gradlab._capture.state.calls import Call, tensors_in
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import storage_of
from gradlab._experiments.sketching.projection import real_values
from gradlab._experiments.sketching.tensors import COPY, Piece, Tensors
from gradlab._trace.model import SiteId

_HOLDERS = (list, dict, OrderedDict)
_MOST_SEARCHES = 8  # of the heap, each of which takes tens of milliseconds
_SAMPLE = 1024  # elements of each tensor that are compared
_NEAR = 0.2  # of the weight's norm
_COSINE, _SPREADS = 0.5, 4  # the least that counts, and its distance from what chance gives


class _Weights:
    """The weights and buffers as they are now, to compare other tensors with."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.count, self._places = len(tensors), {*map(storage_of, tensors)}
        self._by_shape = grouped(tensors, lambda tensor: tensor.shape)
        self._samples: dict[torch.Size, Tensor] = {}

    def fit(self, value: Any) -> bool:
        """Whether it has the shape of one of them, in memory of its own."""
        if not (isinstance(value, Tensor) and readable(value) and value.shape in self._by_shape):
            return False
        return not value.requires_grad and storage_of(value) not in self._places

    def resemble(self, tensor: Tensor) -> bool:
        """Whether it lies near one, or points its way as a sum or an average from zero does."""
        shape, own = tensor.shape, _sample(tensor)
        if shape not in self._samples:
            self._samples[shape] = torch.stack([*map(_sample, self._by_shape[shape])])
        samples = self._samples[shape]
        sizes = samples.norm(dim=1)
        is_near = (samples - own).norm(dim=1) <= _NEAR * sizes
        cosine = max(_COSINE, _SPREADS / math.sqrt(len(own) or 1))
        return bool((is_near | ((samples * own).sum(1) > cosine * sizes * own.norm())).any())


class Copies:
    """A copy was made from a weight between two steps, resembles one, and lasts.

    Only traced steps show one being made. So the list or the dict that holds it is followed, which
    also has the tensors that later take its place. An update, a gradient or an output that is kept
    for a log may have a weight's shape too, and is no state of the training.
    """

    def __init__(self, context: Context) -> None:
        self._registry = context.registry
        self._made: WeakTable[SiteId | None] = WeakTable()
        self._resembles: WeakTable[bool | None] = WeakTable()  # None after each traced write
        self._holders: list[Any] = []
        self._has_news, self._searches = False, 0
        self.site: SiteId | None = None  # that last wrote one

    def note(self, call: Call) -> None:
        for tensor in call.written() or tensors_in((call.result,)):
            marks = self._registry.marks.get(tensor)
            if marks and marks.cuts and not tensor.requires_grad and tensor.dim():
                self._made.set(tensor, marks.site)
                self._resembles.set(tensor, None)
                self._has_news = True

    def pieces(self, tensors: Tensors, at_end: bool = False) -> list[Piece]:
        """`at_end`, a holder that the script has dropped still counts, unless a new one came."""
        if not (len(self._made) or self._holders):
            return []
        known = [weight for weight, _ in self._registry.params.items() if readable(weight)]
        known += [piece.values for piece in tensors.buffers()]
        weights = _Weights(known)

        if not at_end:
            self._drop_unheld()
        made = {
            id(own): (own, site) for own, site in self._made.items() if self._is_copy(own, weights)
        }
        self.site = next((site for _, site in reversed(made.values())), self.site)
        found = self._held(weights)
        if not at_end and self._has_news and made.keys() - found.keys():
            self._find_holders([own for key, (own, _) in made.items() if key not in found], weights)
            found = self._held(weights)
        if at_end and made.keys() - found.keys() and self._has_news:
            found.clear()
        self._has_news = False
        found |= {key: own for key, (own, _) in made.items()}
        return [Piece((COPY, place), real_values(own)) for place, own in enumerate(found.values())]

    def _is_copy(self, tensor: Tensor, weights: _Weights) -> bool:
        if not weights.fit(tensor):
            return False
        if self._resembles.get(tensor) is None:
            self._resembles.set(tensor, weights.resemble(tensor))
        return bool(self._resembles.get(tensor))

    def _held(self, weights: _Weights) -> dict[int, Tensor]:
        return {id(own): own for held in self._holders for own in _items(held) if weights.fit(own)}

    def _find_holders(self, copies: list[Tensor], weights: _Weights) -> None:
        self._searches += 1
        for holder in gc.get_referrers(*copies) if self._searches <= _MOST_SEARCHES else ():
            is_new = holder is not copies and not any(holder is own for own in self._holders)
            is_like = is_new and type(holder) in _HOLDERS and len(holder) <= weights.count
            if is_like and all(isinstance(item, Tensor) for item in _items(holder)):
                # The average of a bias that starts at zero need not resemble it, but most must.
                fitting = filter(weights.fit, _items(holder))
                if sum(t.numel() * (1 if self._is_copy(t, weights) else -1) for t in fitting) > 0:
                    self._holders.append(holder)

    def _drop_unheld(self) -> None:
        counts = [*map(sys.getrefcount, [*self._holders, []])]
        kept = zip(self._holders, counts, strict=False)
        self._holders = [holder for holder, count in kept if count > counts[-1] + 1]


def _items(holder: Any) -> list[Any]:
    return [*(holder.values() if isinstance(holder, dict) else holder)]


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced elements, on the host. A complex tensor gives their magnitudes."""
    flat = tensor.detach().to_dense().flatten()
    picked = flat[:: max(1, len(flat) // _SAMPLE)].cpu()
    return (picked.abs() if picked.is_complex() else picked).double()
