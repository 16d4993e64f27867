"""Attribution of a watched run: adds up each term's gradient until the step that applies it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradlab._analysis.terms import keyed_terms
from gradlab._attribution.hazards import SHARDED, Declined
from gradlab._attribution.products import Flat, attribution_fields
from gradlab._attribution.replay import seed
from gradlab._attribution.split import Split
from gradlab._capture.adapters.base import Adapter
from gradlab._capture.exchange import world
from gradlab._capture.graph import live_nodes
from gradlab._capture.registry import Live
from gradlab._trace.events import Attribution, Backward
from gradlab._trace.model import ParamId, SiteId, TermKey


class Attributor(Adapter):
    def install(self, module: Any) -> None:
        self._sums: dict[ParamId, dict[str, Flat]] = defaultdict(dict)
        self._incomplete: set[ParamId] = set()  # hold gradient from a pass that was not split
        self._step = 0
        self._names: dict[TermKey, str] = {}
        self._by_subtraction: dict[SiteId | None, str | None] = {}
        self._split: Split | None = None
        self._declined: dict[SiteId | None, str] = {}
        self.probe.patches.on_undo(self._sums.clear)

    def before_engine(self, roots: Sequence[Any], seeds: Sequence[Any], coming: Backward) -> None:
        params = self.probe.registry.params.items()
        if self._step != self.probe.record.steps:
            self._emit([t.id for _, t in params if t.by_hand], self._step)
            self._step = self.probe.record.steps
        for _, tracked in params:
            if tracked.stats is None or tracked.stats.zero:
                self._sums.pop(tracked.id, None)
                self._incomplete.discard(tracked.id)
        has_graph = all(not isinstance(root, Tensor) or root.requires_grad for root in roots)
        if not (coming.accumulates and has_graph) or coming.site in self._declined:
            return
        try:
            if any(tracked.sharded for _, tracked in params):
                raise Declined(SHARDED)
            start = seed(zip(roots, seeds, strict=True))
            plan = self._by_subtraction.get(coming.site)
            self._split = Split(start, self._terms(coming, start), plan)
        except Declined as reason:
            self._decline(coming.site, reason)

    def _terms(self, coming: Backward, start: Any) -> dict[str, Any]:
        """The live node of each term that has one, under a name that no other term has."""
        record = self.probe.record
        live = {self.probe.graph.id_of(node): node for node in live_nodes(start, leaves=True)}
        found = {}
        for key, term in keyed_terms(record, coming).items():
            if key not in self._names:
                taken = sum(name == term.name for name, *_ in self._names)
                self._names[key] = f"{term.name}#{taken + 1}" if taken else term.name
            if term.node in live:
                found[self._names[key]] = live[term.node]
        return found

    def after_backward(self, event: Backward) -> None:
        if not event.traced:
            self._sums.clear()
        split, self._split, grads = self._split, None, None
        if split is not None:
            try:
                grads = split.finish()
            except Declined as reason:
                self._decline(event.site, reason)
            self._by_subtraction[event.site] = split.next_by_subtraction
        done = set()
        for leaf, by_term in grads.items() if grads and event.error is None else ():
            param = self.probe.registry.track(leaf.variable).id
            done.add(param)
            sums = self._sums[param]
            for name, grad in by_term.items():
                grad = Flat(grad.values / event.scale) if event.scale else grad
                sums[name] = Flat(sums[name].values + grad.values) if name in sums else grad
        self._incomplete.update(set(event.reached) - done)

    def before_step(self, optimizer: Any, params: list[Live], fields: dict[str, Any]) -> None:
        if self._sums and fields.get("effective", True):
            self._emit([tracked.id for _, tracked in params if tracked.stats is not None])

    def before_stop(self) -> None:
        """For gradients that no optimizer step has come for."""
        record = self.probe.record
        params = [t for _, t in self.probe.registry.params.items() if not t.stepped]
        if not any(isinstance(event, Attribution) for event in record.events):
            self._emit([tracked.id for tracked in params], self._step)

    def _emit(self, params: list[ParamId], step: int | None = None) -> None:
        grads = {param: self._sums.pop(param) for param in params if param in self._sums}
        if grads and self._incomplete.isdisjoint(params):
            fields = attribution_fields(list(self._names.values()), grads)
            fields["keys"] = tuple(self._names)
            event = self.probe.emit(Attribution, None, rank_local=world()[1] > 1, **fields)
            event.step = event.step if step is None else step

    def _decline(self, site: SiteId | None, reason: Declined) -> None:
        self._declined[site] = str(reason)
        self.probe.emit(Attribution, site, declined=str(reason))
