"""Finds copies of the weights in plain tensors, such as an average that is kept in a dict."""

import gc
import sys
from collections import OrderedDict
from typing import Any

from torch import Tensor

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


class Copies:
    """A copy was made from a weight between two steps, has a weight's shape, and lasts.

    Only traced steps show one being made. So the list or the dict that holds it is followed, which
    also has the tensors that later take its place.
    """

    def __init__(self, context: Context) -> None:
        self._registry = context.registry
        self._made: WeakTable[SiteId | None] = WeakTable()
        self._holders: list[Any] = []
        self._has_news, self._searches = False, 0
        self.site: SiteId | None = None  # that last wrote one

    def note(self, call: Call) -> None:
        for tensor in call.written() or tensors_in((call.result,)):
            marks = self._registry.marks.get(tensor)
            if marks and marks.cuts and not tensor.requires_grad and tensor.dim():
                self._made.set(tensor, marks.site)
                self._has_news = True

    def pieces(self, tensors: Tensors, at_end: bool = False) -> list[Piece]:
        """`at_end`, a holder that the script has dropped still counts, unless a new one came."""
        if not (len(self._made) or self._holders):
            return []
        known = [weight for weight, _ in self._registry.params.items() if readable(weight)]
        known += [piece.values for piece in tensors.buffers()]
        shapes, places = {own.shape for own in known}, {*map(storage_of, known)}

        def is_copy(own: Any) -> bool:
            is_alike = isinstance(own, Tensor) and readable(own) and own.shape in shapes
            return is_alike and not own.requires_grad and storage_of(own) not in places

        if not at_end:
            self._drop_unheld()
        found = {id(own): own for holder in self._holders for own in _items(holder) if is_copy(own)}
        made = {id(own): (own, site) for own, site in self._made.items() if is_copy(own)}
        self.site = next((site for _, site in reversed(made.values())), self.site)
        if not at_end and self._has_news and made.keys() - found.keys():
            self._find_holders(
                [own for key, (own, _) in made.items() if key not in found], len(known)
            )
        if at_end and made.keys() - found.keys() and self._has_news:
            found.clear()
        self._has_news = False
        found |= {key: own for key, (own, _) in made.items()}
        return [Piece((COPY, place), real_values(own)) for place, own in enumerate(found.values())]

    def _find_holders(self, copies: list[Tensor], most: int) -> None:
        self._searches += 1
        for holder in gc.get_referrers(*copies) if self._searches <= _MOST_SEARCHES else ():
            is_new = holder is not copies and not any(holder is own for own in self._holders)
            is_like = is_new and type(holder) in _HOLDERS and len(holder) <= most
            if is_like and all(isinstance(item, Tensor) for item in _items(holder)):
                self._holders.append(holder)

    def _drop_unheld(self) -> None:
        counts = [*map(sys.getrefcount, [*self._holders, []])]
        kept = zip(self._holders, counts, strict=False)
        self._holders = [holder for holder, count in kept if count > counts[-1] + 1]


def _items(holder: Any) -> list[Any]:
    return [*(holder.values() if isinstance(holder, dict) else holder)]
