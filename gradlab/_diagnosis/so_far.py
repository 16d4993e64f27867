"""What a run that is still going has done to one parameter's `.grad`, in sentences."""

from functools import cached_property

from msgspec.structs import replace

from gradlab._analysis.coverage import how_to_trace
from gradlab._analysis.reach import Reach
from gradlab._analysis.routes import Routes
from gradlab._diagnosis.diagnose import diagnose
from gradlab._diagnosis.why import place, route_sentence
from gradlab._rules import DescribedRun, Finding
from gradlab._trace.events import Backward, Edit, Event, ZeroGrad
from gradlab._trace.model import ParamId, Stats
from gradlab._trace.record import Record


class RunSoFar:
    """Speaks of the latest passes, where `Trace.why` speaks of the whole run."""

    def __init__(self, record: Record) -> None:
        self.record, self._run = record, DescribedRun(record)
        self.passes = [backward for backward in self._run.backwards if backward.accumulates]
        self._latest = {backward.site: backward for backward in self.passes}
        self._traced = {b.site: b for b in self.passes if b.traced and b.roots}

    def origin(self, param: ParamId | None, grad: Stats | None) -> list[str]:
        """Where the gradient that it holds came from, or what became of the last one."""
        hits = self._run.passes.get(param) if param is not None else None
        parts = self._run.ledger.held.get(param, []) if param is not None else []
        if grad is not None and any(part.applied_by for part in parts):
            step = next(part.applied_by for part in reversed(parts) if part.applied_by)
            applied = f"{self._run.updater(step)} applied it {self._when(step)}"
            if parts[-1].applied_by or parts[-1].backward is None:
                return [f"{applied}, so it is stale until it is cleared"]
            added = f"the backward pass {self._when(parts[-1].backward)} added to it"
            return [f"it is partly stale: {applied}, nothing cleared it, and {added}"]
        if grad is not None and (passes := [part.backward for part in parts if part.backward]):
            source = (
                f"{len(passes):,} backward passes, the last" if passes[1:] else "the backward pass"
            )
            return [f"it is from {source} {self._when(passes[-1])}, and no step has applied it"]
        clears = [e for e in self._run.events(ZeroGrad) if e.effective and param in e.params]
        if hits and clears and clears[-1].id > hits[-1].id and (grad is None or grad.zero):
            missed = ", and no backward pass has reached it since"
            return [
                f"it was cleared {self._when(clears[-1])}"
                + missed * (self.passes[-1].id > clears[-1].id)
            ]
        if grad is not None:
            edits = [e for e in self._run.events(Edit) if param in e.grads and e.site is not None]
            if hits and hits[-1].id > max((edit.id for edit in edits), default=0):
                return [f"the last backward pass to reach it was {self._when(hits[-1])}"]
            if edits:
                return [f"your code set it {self._when(edits[-1])}"]
            return ["no backward pass that the trace holds gave it this"]
        if hits:
            return [f"the last backward pass to reach it was {self._when(hits[-1])}"]
        return [f"no backward pass has {'reached it' if self.passes else 'run'} under the watch"]

    def routes(self, param: ParamId) -> list[str]:
        """What each loss did to it, in the latest traced pass from each line."""
        lines = []
        for reach in self._terms:
            site = next(iter(reach.passes))
            traced, latest = self._traced[site], self._latest[site]
            long_ago = latest.step < self.passes[-1].step - 1
            if long_ago and reach.route(param).status in ("unused", "not reached"):
                continue  # an earlier phase's loss, or another model's
            line = route_sentence(self.record, reach, param)
            if (param in traced.reached) != (param in latest.reached):
                line = f"as of step {traced.step}, {line}; not so in step {latest.step}:"
                line += f" to see why, {how_to_trace(latest.step)}"
            lines.append(line)
        return lines

    def findings(self, param: ParamId, rule: str) -> list[str]:
        return [
            f"{rule} at {place(self.record, finding.site)}: {finding.message}"
            for finding in self._findings
            if finding.rule == rule and param in finding.params
        ]

    @cached_property
    def _terms(self) -> list[Reach]:
        kept = {backward.id for backward in self._traced.values()}
        events = [e for e in self.record.events if e.id in kept or not isinstance(e, Backward)]
        return Routes(replace(self.record, events=events)).terms

    @cached_property
    def _findings(self) -> list[Finding]:
        return diagnose(replace(self.record, stopped_early=True)).findings

    def _when(self, event: Event) -> str:
        return f"in step {event.step}, at {place(self.record, event.site)}"
