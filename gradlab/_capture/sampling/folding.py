"""Takes out of the record the models and optimizers that are gone, and did only what others did."""

import itertools
from collections import Counter
from collections.abc import Hashable

from msgspec.structs import replace

from gradlab._capture.sampling.lifetimes import Entry, Lifetime, lifetimes, likeness
from gradlab._capture.sampling.novelty import SIGHTINGS
from gradlab._capture.sampling.policy import SamplingPolicy, around
from gradlab._capture.sampling.thinning import drop_events
from gradlab._capture.state.registry import Registry
from gradlab._trace.events import Gap
from gradlab._trace.integrity import references
from gradlab._trace.model import ParamId

_TABLES = ("params", "modules", "optimizers")
_OTHERS = ("nodes", "sites")
_LEAST_GROWTH = 256  # in entries, between two looks


class Folder:
    """Keeps a loop that builds a model or an optimizer again and again from filling the record.

    To thinning each of them is new, and so are its first steps. Once it is gone, all its events are
    known. The first few of each kind stay, and so do those with a step that is kept for
    another reason. The rest become gaps, whole, so that no rule sees half of one.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry, self._record = registry, registry.record
        self._due = _LEAST_GROWTH
        self._in_graphs: set[Entry] = set()
        self._nodes_read_to = 0

    def after_step(self, policy: SamplingPolicy, now: int) -> None:
        """A look reads the whole record, so the next waits until as much again is discovered."""
        if self._registry.discoveries >= self._due:
            self._fold(policy, now)
            size = sum(len(getattr(self._record, table)) for table in _TABLES)
            self._due = self._registry.discoveries + max(_LEAST_GROWTH, size)

    def _fold(self, policy: SamplingPolicy, now: int) -> None:
        record, registry = self._record, self._registry
        gone = {(table, key) for table in _TABLES for key in getattr(record, table)}
        gone -= {("params", tracked.id) for _, tracked in registry.params.items()}
        gone -= {("params", tracked.id) for _, tracked in registry.twins.items()}
        gone -= {("modules", key) for _, key in registry.modules.items()}
        gone -= {("optimizers", key) for _, key in registry.optimizers.items()}
        # A rule may look up the steps of an optimizer that has a curve or a schedule.
        summaries = replace(record, events=[], nodes={}, params={}, modules={}, optimizers={})
        gone.difference_update(references(summaries))
        if not gone or not (repeats := self._repeats(gone, policy, now)):
            return
        drop_events(record, 0, {event.id for life in repeats for event in life.events})
        policy.forget_dropped_steps(now)
        ended = set().union(*(life.gone for life in repeats))
        self._remove(self._unused(ended | self._rest_of_models(ended, gone)))

    def _repeats(self, gone: set[Entry], policy: SamplingPolicy, now: int) -> list[Lifetime]:
        seen: Counter[Hashable] = Counter()
        found, needed, rare = [*lifetimes(self._record, gone)], policy.needed(now), set[int]()
        for life in found:
            seen[kind := likeness(self._record, life)] += 1
            if seen[kind] <= SIGHTINGS:
                rare.update(*map(around, {event.step for event in life.events}))
        return [
            life
            for life in found
            if not any(step in rare or needed(step) for step in {e.step for e in life.events})
        ]

    def _rest_of_models(self, ended: set[Entry], gone: set[Entry]) -> set[Entry]:
        """Their modules and frozen parameters, which no event names."""
        record = self._record

        def model(entry: Entry) -> tuple[int, ...]:
            table, key = entry
            module = record.params[ParamId(key)].module if table == "params" else key
            return () if table == "optimizers" else record.lineage(module)[:1]  # type: ignore[arg-type]

        models = set(map(model, ended)) - {()}
        return {entry for entry in gone if model(entry) in models}

    def _unused(self, candidates: set[Entry]) -> set[Entry]:
        """Those that nothing in the rest of the record leads to."""
        record = self._record
        for key in itertools.takewhile(self._nodes_read_to.__lt__, reversed(record.nodes)):
            self._in_graphs.update(references(record.nodes[key], _OTHERS))
        self._nodes_read_to = self._registry.clock.now
        used = {(table, key) for table in _TABLES for key in getattr(record, table)} - candidates
        events = (event for event in record.events if type(event) is not Gap)
        used.update(self._in_graphs, *(references(event, _OTHERS) for event in events))
        pending = list(used)
        while pending:
            table, key = pending.pop()
            found = set(references(getattr(record, table)[key], _OTHERS)) - used
            used |= found
            pending += found
        return candidates - used

    def _remove(self, entries: set[Entry]) -> None:
        record = self._record
        for table, key in entries:
            info = getattr(record, table).pop(key)
            if not (table == "params" and info.transient):
                record.folded[table] = record.folded.get(table, 0) + 1
        for gap in record.events:
            if type(gap) is Gap:
                gap.grads = {p: stats for p, stats in gap.grads.items() if p in record.params}
