"""Attribution of a watched run: adds up each term's gradient until the step that applies it."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from gradlab._capture.context import Observer
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.patches import Around
from gradlab._capture.state.registry import Tracked
from gradlab._capture.torch_internals import compiles_backward
from gradlab._experiments.attribution.hazards import SHARDED, Declined
from gradlab._experiments.attribution.products import Flat, attribution_event
from gradlab._experiments.attribution.replay import seed
from gradlab._experiments.attribution.split import LeafGrads, Split, hidden_route
from gradlab._experiments.attribution.terms import LiveTerms
from gradlab._support.secrets import masked
from gradlab._trace.events import Attribution, Backward
from gradlab._trace.model import ParamId, SiteId


class Attributor(Observer):
    """Splits each traced pass by term, and emits an `Attribution` event before each step."""

    def install(self, module: Any) -> None:
        self._sums: dict[ParamId, dict[str, Flat]] = defaultdict(dict)
        self._incomplete: set[ParamId] = set()  # hold gradient from a pass that was not split
        self._steps: dict[int, int] = defaultdict(int)  # by loop: that of its last traced pass
        self._terms = LiveTerms(self.context)
        self._by_subtraction: dict[SiteId | None, str | None] = {}
        self._declined: set[SiteId | None] = set()
        self.context.patches.on_undo(self._sums.clear)

    def on_backward(self, backward: BackwardPass) -> Around:
        event, split, grads = backward.event, None, None
        if event.traced:
            try:
                split = self._split(backward)
            except Declined as reason:
                self._decline(event.site, reason)
        yield
        if not event.traced and self._sums:
            for tracked in self._params():
                self._sums.pop(tracked.id, None)
        if split is not None:
            try:
                grads = self._finish(split, event)
            except Declined as reason:
                self._decline(event.site, reason)
            self._by_subtraction[event.site] = split.next_by_subtraction
        unsplit = set(event.reached)
        if grads and event.error is None:
            unsplit -= self._add_up(grads, event.scale)
        self._incomplete |= unsplit

    def on_step(self, update: Update) -> None:
        if self._sums and update.event.effective:
            self._emit([tracked.id for _, tracked in update.params if tracked.stats is not None])

    def before_stop(self) -> None:
        """If no optimizer has stepped, attribute the gradients as they are."""
        if not any(isinstance(event, Attribution) for event in self.context.record.events):
            unstepped = [tracked.id for tracked in self._params() if not tracked.stepped]
            self._emit(unstepped, self._steps[self.context.thread.loop.number])

    def _params(self) -> list[Tracked]:
        return [tracked for _, tracked in self.context.loops.params(self.context.thread.loop)]

    def _split(self, backward: BackwardPass) -> Split | None:
        """Begin to split the pass. First emit or forget the sums that were applied or zeroed."""
        event, loop, params = backward.event, self.context.thread.loop, self._params()
        if self._steps[loop.number] != loop.counter.steps:
            self._emit([t.id for t in params if t.by_hand], self._steps[loop.number])
            self._steps[loop.number] = loop.counter.steps
        for tracked in params:
            if tracked.stats is None or tracked.stats.zero:
                self._sums.pop(tracked.id, None)
                self._incomplete.discard(tracked.id)
        has_graph = all(not isinstance(r, Tensor) or r.requires_grad for r in backward.roots)
        if not (event.accumulates and has_graph) or event.site in self._declined:
            return None
        if any(tracked.sharded for tracked in params):
            raise Declined(SHARDED)
        if compiles_backward():
            raise Declined("compiled autograd would trace the hooks that it needs")
        start = seed(zip(backward.roots, backward.seeds, strict=True))
        terms, by_subtraction = self._terms.of(event, start), self._by_subtraction.get(event.site)
        return Split(start, terms, by_subtraction, self.context.guard)

    def _finish(self, split: Split, event: Backward) -> LeafGrads | None:
        grads = split.finish()
        if split.functions:
            shown = {self.context.registry.track(leaf.variable).id for leaf in split.leaves}
            if not shown.issuperset(event.reached):
                raise hidden_route(split.functions)
        return grads

    def _add_up(self, grads: LeafGrads, scale: float | None) -> set[ParamId]:
        """Add a pass's gradients to the step's sums, and return their parameters."""
        done = set()
        for leaf, by_term in grads.items():
            param = self.context.registry.track(leaf.variable).id
            done.add(param)
            sums = self._sums[param]
            for name, grad in by_term.items():
                if scale:
                    grad = Flat(grad.values / scale)
                sums[name] = Flat(sums[name].values + grad.values) if name in sums else grad
        return done

    def _emit(self, params: list[ParamId], step: int | None = None) -> None:
        grads = {param: self._sums.pop(param) for param in params if param in self._sums}
        if grads and self._incomplete.isdisjoint(params):
            event = attribution_event(list(self._terms.names.values()), grads)
            event.keys = tuple(self._terms.names)
            self.context.emit(event)
            if step is not None:
                event.step = step

    def _decline(self, site: SiteId | None, reason: Declined) -> None:
        self._declined.add(site)
        self.context.emit(
            Attribution(site=site, declined=masked(str(reason), None if reason.__cause__ else ()))
        )
