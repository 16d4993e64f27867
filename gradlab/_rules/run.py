"""A record together with the facts that several rules derive from it."""

import shlex
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import TypeVar

from gradlab._analysis.graph import upstream
from gradlab._analysis.ledger import Ledger
from gradlab._analysis.terms import loss_name
from gradlab._rules.finding import Related
from gradlab._trace.events import Backward, Edit, Gap, Step, Write
from gradlab._trace.model import ModuleId, Node, NodeId, OptimizerId, ParamId, SiteId, Stats
from gradlab._trace.record import CELL_MAGIC, Record
from gradlab._wording import counted, listing

Kind = TypeVar("Kind")
HALF_PRECISION = ("float16", "bfloat16")


class Run:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.backwards = self.events(Backward)
        self.updates = [step for step in self.events(Step) if step.effective]

    def events(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.record.events if isinstance(event, kind)]

    def failures(self, words: str) -> list[Backward]:
        """The first pass on each line that raised an error with these words."""
        failed = [backward for backward in self.backwards if words in (backward.error or "")]
        return list({self.line(b.site): b for b in reversed(failed)}.values())

    def next_update(self, after: int) -> Step | None:
        index = bisect_right(self.updates, after, key=lambda step: step.id)
        return self.updates[index] if index < len(self.updates) else None

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.record)

    @cached_property
    def passes(self) -> dict[ParamId, list[Backward]]:
        """The backward passes that reached each parameter."""
        passes = defaultdict(list)
        for backward in self.backwards:
            for param in backward.reached:
                passes[param].append(backward)
        return dict(passes)

    @cached_property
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

    @cached_property
    def owners(self) -> dict[ParamId, OptimizerId]:
        return {p: key for key, info in self.record.optimizers.items() for p in info.params}

    @cached_property
    def stepped(self) -> set[ParamId]:
        return {param for step in self.updates for param in step.params}

    @cached_property
    def written(self) -> set[ParamId]:
        """Parameters that the user's code sets during training, like an averaged teacher's."""
        start = self.backwards[0].id if self.backwards else 0
        return {p for write in self.events(Write) if write.id > start for p in write.params}

    @cached_property
    def starved(self) -> set[ParamId]:
        """Trainable parameters that an optimizer steps, and that never had a gradient."""
        if self.record.stopped_early and self.record.steps < 2:
            return set()  # losses that take turns may not have had theirs
        return {
            param
            for param in self.stepped - self.history.keys() - self.passes.keys() - self.written
            if self.record.params[param].trainable and 0 not in self.record.params[param].shape
        }

    def in_eval(self, params: Iterable[ParamId]) -> bool:
        modules = [self.record.params[param].module for param in params]
        return all(m is not None and not self.record.modules[m].training for m in modules)

    @cached_property
    def contents(self) -> dict[ModuleId, set[ParamId]]:
        """The trainable parameters under each module."""
        contents = defaultdict(set)
        for param, info in self.record.params.items():
            for module in self.record.lineage(info.module) if info.trainable else ():
                contents[module].add(param)
        return contents

    def names(self, params: Iterable[ParamId]) -> str:
        """The parameters in few words: whole modules by their own name."""
        chosen, names = set(params), []
        for param in sorted(chosen):
            info = self.record.params[param]
            whole = [m for m in self.record.lineage(info.module) if self.contents[m] <= chosen]
            names.append(self.record.modules[whole[0]].name if whole else info.name)
        return listing([f"`{name}`" for name in dict.fromkeys(names)])

    def counted(self, params: Iterable[ParamId]) -> str:
        chosen = set(params)
        return f"{self.names(chosen)} ({counted(len(chosen), 'parameter')})"

    @cached_property
    def thinned(self) -> bool:
        return any(isinstance(event, Gap) for event in self.record.events)

    def kept(self, count: int, noun: str) -> str:
        """A count of events, of which a long run has dropped some."""
        return "at least " * self.thinned + counted(count, noun)

    def loss(self, backward: Backward | None) -> str:
        if backward is None:
            return "an assigned gradient"
        return f"`{loss_name(self.record, self.with_graph(backward))}`"

    def with_graph(self, backward: Backward) -> Backward:
        """The pass itself or, if it was not traced, one from the same call that was."""
        return backward if backward.roots else self._traced_at.get(backward.site, backward)

    @cached_property
    def _traced_at(self) -> dict[SiteId | None, Backward]:
        return {backward.site: backward for backward in self.backwards if backward.roots}

    def rerun(self, step: int) -> str:
        """How to get the lines of a step that was not traced in full."""
        first, last = max(0, step - 1), step + 2
        if not self.record.command:
            return f"to find the line, run again under `gradlab.watch(deep=range({first}, {last}))`"
        if self.record.command == (CELL_MAGIC,):
            return f"to find the line, train again under `{CELL_MAGIC} --deep {first}:{last}`"
        options = ("--deep", f"{first}:{last}", "--steps", str(last + 3))
        return (
            f"to find the line, run `gradlab check {shlex.join((*options, *self.record.command))}`"
        )

    def updater(self, step: Step) -> str:
        if step.optimizer is None:
            return "the hand-written update"
        return f"`{self.record.optimizers[step.optimizer].name}`"

    def line(self, site: SiteId | None) -> tuple[str, int] | None:
        """Sites on one line differ by column and by caller; a finding belongs to the line."""
        return (
            None if site is None else (self.record.sites[site].file, self.record.sites[site].line)
        )

    def apart(self, site: SiteId | None, other: SiteId | None) -> SiteId | None:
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

    @cached_property
    def _builders(self) -> set[tuple[str, int] | None]:
        made = {self.record.params[param].created for param in self.passes}
        return {self.line(site) for created in made for site in self.record.stack(created)}

    def first_use(self, params: list[ParamId]) -> Node | None:
        nodes = self.record.nodes
        leaves = {key for key, node in nodes.items() if node.param in params}
        return next((n for n in nodes.values() if n.kind == "op" and leaves & set(n.inputs)), None)

    def entry(self, backward: Backward, params: set[ParamId]) -> NodeId | None:
        """The first operation of this pass's graph that uses one of the parameters."""
        nodes = self.record.nodes
        graph = upstream(self.record, backward.roots)
        uses = (n for n in graph if any(nodes[i].param in params for i in nodes[n].inputs))
        return min(uses, default=None)

    def seen(self, steps: Iterable[int]) -> str:
        hit, kept = set(steps), {update.step for update in self.updates}
        if len(kept) < self.record.steps:
            first = min(hit & kept or hit)
            return f"in {len(hit & kept)} of the {len(kept)} steps kept, first in step {first}"
        return f"in {len(hit)} of {counted(max(self.record.steps, max(hit) + 1), 'step')}"


def related(*places: tuple[SiteId | None, str]) -> tuple[Related, ...]:
    """The places that are known, each once."""
    labels = {site: label for site, label in reversed(places) if site is not None}
    return tuple(Related(site, label) for site, label in reversed(labels.items()))
