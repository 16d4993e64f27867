"""What the rules ask of a record, worked out once."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gradlab._analysis.curves import curves_of
from gradlab._analysis.evidence import EVENTS, Cache, cached, declared, note_read
from gradlab._analysis.graph import graph_of, params_among
from gradlab._analysis.graph.param_set import ParamSet
from gradlab._analysis.ledger import Ledger
from gradlab._analysis.sources import SourceIndex, source_index
from gradlab._trace.events import Backward, Edit, Gap, Step, Write
from gradlab._trace.model import ModuleId, Node, NodeId, OptimizerId, ParamId, SiteId, Stats
from gradlab._trace.progress import Curve
from gradlab._trace.record import Record

Kind = TypeVar("Kind")
Key = TypeVar("Key")
HALF_PRECISION = ("float16", "bfloat16")


def grouped(items: Iterable[Kind], key: Callable[[Kind], Key]) -> dict[Key, list[Kind]]:
    """The items that have each key, in their order."""
    groups: dict[Key, list[Kind]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class fact(Generic[Kind]):
    """A `cached_property` of `Facts` that a rule may use only if it declares its evidence."""

    def __init__(self, derive: Callable[[Any], Kind]) -> None:
        self._derive = derive

    def __get__(self, run: "Facts", owner: type | None = None) -> Kind:
        return cached(run.cache, self, lambda: self._derive(run))


@dataclass
class FrozenTurn:
    """A loss that nothing applied, since the optimizer that stepped next held a frozen model."""

    backward: Backward
    step: Step
    params: set[ParamId]


class Facts:
    """A record with the indexes and queries that rules share.

    Each is cached on first use, so the record must not change afterwards.
    """

    def __init__(self, record: Record) -> None:
        self.record = record
        self.cache: Cache = {}
        self.backwards = self.events(Backward)

    def events(self, kind: type[Kind]) -> list[Kind]:
        if kind in EVENTS:
            note_read(EVENTS[kind])
        events = self.record.events
        return cached(self.cache, kind, lambda: [e for e in events if isinstance(e, kind)])

    @fact
    def updates(self) -> list[Step]:
        """The steps that took effect."""
        return [step for step in self.events(Step) if step.effective]

    @fact
    def sources(self) -> SourceIndex:
        return source_index(self.record)

    def failures(self, words: str) -> list[Backward]:
        """The first pass on each line that raised an error with these words."""
        failed = [backward for backward in self.backwards if words in (backward.error or "")]
        return list({self.line(b.site): b for b in reversed(failed)}.values())

    def next_update(self, after: int) -> Step | None:
        """The first update later than this clock time."""
        updates = self.updates
        index = bisect_right(updates, after, key=lambda step: step.id)
        return updates[index] if index < len(updates) else None

    def step_began(self, backward: Backward) -> int:
        """When the step before this pass's ended. What was cut earlier is data by now."""
        index = bisect_left(self.updates, backward.step, key=lambda update: update.step)
        return self.updates[index - 1].id if index else 0

    @fact
    def updates_by(self) -> dict[OptimizerId | None, list[Step]]:
        """The updates of each optimizer; None has those made by hand."""
        return grouped(self.updates, lambda update: update.optimizer)

    @fact
    def updates_of(self) -> dict[ParamId, list[Step]]:
        """The updates that held each parameter."""
        updates = defaultdict(list)
        for update in self.updates:
            for param in set(update.params):
                updates[param].append(update)
        return dict(updates)

    @fact
    def ledger(self) -> Ledger:
        return Ledger(self.record)

    @fact
    def curves(self) -> list[Curve]:
        """The losses, rates and clipping of every step, also of those that were dropped."""
        note_read("curves")
        with declared(None):  # it counts the latest events, which capture has yet to count
            return curves_of(self.record)

    @fact
    def passes(self) -> dict[ParamId, list[Backward]]:
        """The backward passes that reached each parameter."""
        passes = defaultdict(list)
        for backward in self.backwards:
            for param in backward.reached:
                passes[param].append(backward)
        return dict(passes)

    @fact
    def history(self) -> dict[ParamId, list[tuple[int, Stats]]]:
        """Each parameter's gradients, with their steps, however it came by them."""
        history = defaultdict(list)
        for position, event in enumerate(self.record.events):
            if position == 0 and isinstance(event, Edit) and event.site is None:
                continue  # left over from before the watch
            for param, stats in event.grads.items():
                if stats is not None:
                    history[param].append((event.step, stats))
        return dict(history)

    @fact
    def owners(self) -> dict[ParamId, OptimizerId]:
        return {p: key for key, info in self.record.optimizers.items() for p in info.params}

    @fact
    def windows(self) -> list[tuple[Step, list[Backward]]]:
        """Each update, with the backward passes that it was the first to apply."""
        windows: dict[int, tuple[Step, list[Backward]]] = {}
        for backward in self.backwards:
            for step in self.ledger.applied_by[backward.id][:1]:
                windows.setdefault(step.id, (step, []))[1].append(backward)
        return list(windows.values())

    @fact
    def trained_by(self) -> dict[int, set[ParamId]]:
        """By the id of a pass, the parameters that a step applied its gradient to."""
        trained = defaultdict(set)
        for use in self.ledger.applications:
            for backward in filter(None, use.fresh):
                trained[backward.id].add(use.param)
        return trained

    @fact
    def nonzero(self) -> set[ParamId]:
        """The parameters that ever had a gradient that was not zero."""
        return {p for p, grads in self.history.items() if not all(s.zero for _, s in grads)}

    @fact
    def stepped(self) -> set[ParamId]:
        return set(self.updates_of)

    @fact
    def written(self) -> set[ParamId]:
        """Parameters that the user's code sets during training, like an averaged teacher's."""
        start = self.backwards[0].id if self.backwards else 0
        return {p for write in self.events(Write) if write.id > start for p in write.params}

    @fact
    def starved(self) -> set[ParamId]:
        """Trainable parameters that an optimizer steps, and that never had a gradient."""
        if self.record.stopped_early and self.record.steps < 2:
            return set()  # losses that take turns may not have had theirs
        infos = self.record.params
        fed = (p for p in self.history if not infos[p].zero_filled or p in self.nonzero)
        return {
            param
            for param in self.stepped.difference(fed, self.passes, self.written)
            if infos[param].trainable and 0 not in infos[param].shape
        }

    def without_gradient(self, params: Iterable[ParamId]) -> str:
        """What the `.grad` of parameters that no pass reaches is, in words."""
        filled = any(self.record.params[param].zero_filled for param in params)
        return "just the data-parallel wrapper's zeros" if filled else "None"

    def in_eval(self, params: Iterable[ParamId]) -> bool:
        """Whether each of them belongs to a module in eval mode."""
        modules = [self.record.params[param].module for param in params]
        return all(m is not None and not self.record.modules[m].training for m in modules)

    @fact
    def contents(self) -> dict[ModuleId, set[ParamId]]:
        """The trainable parameters that are named after each module."""
        return self._under(built=False)

    @fact
    def all_contents(self) -> dict[ModuleId, set[ParamId]]:
        """The same, with the frozen ones."""
        return self._under(built=False, frozen=True)

    @fact
    def held_by(self) -> dict[ModuleId, set[ParamId]]:
        """The trainable parameters that each module really holds, whatever they are called."""
        return self._under(built=True)

    def _under(self, built: bool, frozen: bool = False) -> dict[ModuleId, set[ParamId]]:
        contents = defaultdict(set)
        for param, info in self.record.params.items():
            if info.trainable or frozen:
                for module in self.record.lineage(info.module, built):
                    contents[module].add(param)
        return contents

    @fact
    def thinned(self) -> bool:
        """Whether events were dropped, as in a long run."""
        return any(isinstance(event, Gap) for event in self.record.events)

    def with_graph(self, backward: Backward) -> Backward:
        """The pass itself or, if it was not traced, one from the same call that was."""
        return backward if backward.roots else self._traced_at.get(backward.site, backward)

    @fact
    def _traced_at(self) -> dict[SiteId | None, Backward]:
        return {backward.site: backward for backward in self.backwards if backward.roots}

    def line(self, site: SiteId | None) -> tuple[str, int] | None:
        """The site's file and line, to group by: sites also differ by column and by caller."""
        sites = self.record.sites
        return None if site is None else (sites[site].file, sites[site].line)

    def distinguishing_site(self, site: SiteId | None, other: SiteId | None) -> SiteId | None:
        """Where two uses of one helper differ: the innermost call of `site` on another line."""
        shared = {self.line(s) for s in self.record.stack(other)}
        return next((s for s in self.record.stack(site) if self.line(s) not in shared), site)

    def own_line(self, param: ParamId) -> SiteId | None:
        """The line that builds this parameter, above any helper that also built trained ones."""
        record = self.record
        made = record.params[param].created
        site = next((s for s in record.stack(made) if self.line(s) not in self._builders), made)
        if site is None and param in self.owners:
            return record.optimizers[self.owners[param]].created
        return site

    @fact
    def _builders(self) -> set[tuple[str, int] | None]:
        made = {self.record.params[param].created for param in self.passes}
        return {self.line(site) for created in made for site in self.record.stack(created)}

    def last_freeze(self, params: Iterable[ParamId]) -> tuple[SiteId | None, list[ParamId]]:
        """The line that froze the last of these, if it was seen, and all that it froze."""
        infos = {param: self.record.params[param] for param in sorted(params)}
        last = max(infos.values(), key=lambda info: info.frozen_at, default=None)
        if last is None or last.frozen_by is None:
            return None, []
        return last.frozen_by, [p for p, info in infos.items() if info.frozen_by == last.frozen_by]

    def first_use(self, params: list[ParamId]) -> Node | None:
        """The first operation of the run that uses one of the parameters."""
        uses = [self._first_uses[param] for param in params if param in self._first_uses]
        return self.record.nodes[min(uses)] if uses else None

    @fact
    def _first_uses(self) -> dict[ParamId | None, NodeId]:
        nodes = self.record.nodes
        operations = (key for key in reversed(nodes) if nodes[key].kind == "op")
        return {nodes[source].param: key for key in operations for source in nodes[key].inputs}

    def used_since(self, time: int) -> set[ParamId]:
        """The parameters that an operation took as an input after this clock time."""
        later = (n for key, n in self.record.nodes.items() if key > time and n.kind == "op")
        return params_among(self.record, (source for node in later for source in node.inputs))

    def first_node_using(self, backward: Backward, params: set[ParamId]) -> NodeId | None:
        """The first operation of this pass's graph that uses one of the parameters."""
        nodes = self.record.nodes
        graph = graph_of(self.record, backward)
        uses = (n for n in graph if any(nodes[i].param in params for i in nodes[n].inputs))
        return min(uses, default=None)

    @fact
    def frozen_turns(self) -> list[FrozenTurn]:
        """The passes that trained nothing because their optimizer's model was frozen."""
        turns = []
        frozen: dict[object, set[ParamId]] = {}
        for backward in self.backwards:
            step = self.next_update(backward.id)
            if step is None or step.id in self.ledger.fed or self.ledger.applied_by[backward.id]:
                continue
            if backward.accumulates and backward.id not in self.ledger.consumed:
                key = (backward.site, step.optimizer)
                if backward.roots:
                    frozen[key] = self._wholly_frozen(backward, step)
                if frozen.get(key):
                    turns.append(FrozenTurn(backward, step, frozen[key]))
        return turns

    def _wholly_frozen(self, backward: Backward, step: Step) -> set[ParamId]:
        """The step's parameters that this pass ran frozen; none if any of them required grad."""
        if (self.shaping(backward) | backward.reached) & step.params:
            return set()
        return self.frozen_in(backward).intersection(step.params)

    def shaping(self, backward: Backward) -> ParamSet:
        """The parameters that the value of its loss came from, also across cuts."""
        return self.sources.of(backward.roots).shaping

    def frozen_in(self, backward: Backward) -> set[ParamId]:
        """Parameters whose module is in the graph, while they are not."""
        nodes, graph = self.record.nodes, graph_of(self.record, backward)
        ran = {nodes[node].module for node in graph} - {None}
        inside = {param for module in ran for param in self._directly_in.get(module, ())}
        return inside - params_among(self.record, graph)

    @fact
    def _directly_in(self) -> dict[ModuleId | None, list[ParamId]]:
        return grouped(self.record.params, lambda param: self.record.params[param].module)
