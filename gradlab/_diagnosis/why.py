"""Explains a parameter's gradient in sentences, whether or not anything is wrong with it.

`why` answers from a record alone. `gradlab.why` adds what the live tensors show.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from gradlab._analysis.coverage import how_to_trace
from gradlab._analysis.facts import grouped
from gradlab._analysis.memo import reading
from gradlab._analysis.reach import LEFT_NOTHING, Reach, Route
from gradlab._analysis.replay import grads_at
from gradlab._analysis.routes import Routes, routes_of
from gradlab._diagnosis.diagnose import diagnose
from gradlab._rules import DescribedRun, Finding
from gradlab._rules.shared.cuts import describe_cut
from gradlab._support.wording import counted, printable
from gradlab._trace.events import Backward, Edit, Event, ZeroGrad
from gradlab._trace.model import NodeId, ParamId, SiteId, Stats
from gradlab._trace.record import Record


class Answer(str):
    """Text that a debugger, a REPL and a notebook show as `print` would."""

    @classmethod
    def of(cls, blocks: Iterable[Sequence[str]]) -> "Answer":
        """Each block is a heading, and the lines that go under it."""
        return cls("\n\n".join("\n  ".join(map(printable, block)) for block in blocks))

    def __repr__(self) -> str:
        return str.__str__(self)


@reading()
def why(record: Record, target: str | list[ParamId]) -> Answer:
    """What reached and updated these parameters, or those of a name, over the whole run."""
    params = record.params_called(target) if isinstance(target, str) else target
    explainer = Explainer(record)
    groups = grouped(params, lambda param: (*explainer.routes(param), explainer.updates(param)))
    return Answer.of([explainer.heading(group), *lines] for lines, group in groups.items())


class Explainer:
    """The sentences that a record gives for one parameter."""

    def __init__(self, record: Record) -> None:
        self.record, self._run = record, DescribedRun(record)
        self._passes = [backward for backward in self._run.backwards if backward.accumulates]
        self._latest = {backward.site: backward for backward in self._passes}
        self._latest_traced = {b.site: b for b in self._passes if b.traced and b.roots}

    def heading(self, params: list[ParamId]) -> str:
        """Their names, and their gradient in the last step."""
        names, step = self._run.names(params), max(0, self.record.steps - 1)
        if not self._run.backwards:
            return f"{names}: no backward pass ran"
        try:
            grads = grads_at(self.record, 3, step)
        except LookupError:
            return f"{names}: no gradient was recorded"
        held = [stats for param in params if (stats := grads.get(param))]
        return f"{names}: `.grad` {grad_state(held)} after backward in step {step}"

    def routes(self, param: ParamId) -> list[str]:
        """What each loss did to it over the whole run."""
        lines = [self._route(reach, param) for reach in routes_of(self.record).terms]
        if lines and not self.record.params[param].trainable:
            lines.insert(0, "it is frozen: `requires_grad` is False")
        return lines

    def latest_routes(self, param: ParamId) -> list[str]:
        """What each loss did to it in the latest traced pass from each line."""
        lines = []
        for reach in self._latest_terms:
            site = next(iter(reach.passes))
            traced, latest = self._latest_traced[site], self._latest[site]
            long_ago = latest.step < self._passes[-1].step - 1
            if long_ago and reach.route(param).status in ("unused", "not reached"):
                continue  # an earlier phase's loss, or another model's
            line = self._route(reach, param)
            if (param in traced.reached) != (param in latest.reached):
                line = f"as of step {traced.step}, {line}; not so in step {latest.step}:"
                line += f" to see why, {how_to_trace(latest.step)}"
            lines.append(line)
        return lines

    def updates(self, param: ParamId) -> str:
        steps = self._run.updates_of.get(param, [])
        if not steps:
            return "your code sets it" if param in self._run.written else "nothing updates it"
        updaters = " and ".join(dict.fromkeys(map(self._run.updater, steps)))
        measured = [step for step in steps if step.measured]
        if not measured:
            return f"{updaters} steps it, but its weights were not compared"
        moved = sum(param in step.moved for step in measured)
        noun = "traced step" if self._run.thinned or len(measured) < len(steps) else "step"
        return f"{updaters} moved it in {moved} of {counted(len(measured), noun)}"

    def origin(self, param: ParamId | None, grad: Stats | None) -> str:
        """Where the gradient that it holds now came from, or what became of the last one."""
        if param is not None and grad is not None and (source := self._contributions(param)):
            return source
        hits = [] if param is None else self._run.passes.get(param, [])
        reached_at = hits[-1].id if hits else 0
        clears = [e for e in self._run.events(ZeroGrad) if e.effective and param in e.params]
        if hits and clears and clears[-1].id > reached_at and (grad is None or grad.zero):
            cleared = f"it was cleared {self._when(clears[-1])}"
            if self._passes[-1].id > clears[-1].id:
                return f"{cleared}, and no backward pass has reached it since"
            return cleared
        edits = [e for e in self._run.events(Edit) if param in e.grads and e.site is not None]
        if grad is not None and edits and edits[-1].id > reached_at:
            return f"your code set it {self._when(edits[-1])}"
        if hits:
            return f"the last backward pass to reach it was {self._when(hits[-1])}"
        if grad is not None:
            return "no backward pass that the trace holds gave it this"
        return f"no backward pass has {'reached it' if self._passes else 'run'} under the watch"

    def findings(self, param: ParamId, rule: str) -> list[str]:
        return [
            f"{rule} at {place(self.record, finding.site)}: {finding.message}"
            for finding in self._findings
            if finding.rule == rule and param in finding.params
        ]

    def _contributions(self, param: ParamId) -> str:
        """The passes whose gradient it holds, and the step that applied it. Empty if unknown."""
        parts = self._run.ledger.held.get(param, [])
        if steps := [part.applied_by for part in parts if part.applied_by]:
            applied = f"{self._run.updater(steps[-1])} applied it {self._when(steps[-1])}"
            if parts[-1].applied_by or parts[-1].backward is None:
                return f"{applied}, so it is stale until it is cleared"
            added = f"the backward pass {self._when(parts[-1].backward)} added to it"
            return f"it is partly stale: {applied}, nothing cleared it, and {added}"
        if not (passes := [part.backward for part in parts if part.backward]):
            return ""
        source = f"{len(passes):,} backward passes, the last" if passes[1:] else "the backward pass"
        return f"it is from {source} {self._when(passes[-1])}, and no step has applied it"

    def _route(self, reach: Reach, param: ParamId) -> str:
        route = reach.route(param)
        sentence = route_sentence(self.record, f"`{reach.name}`", route)
        if route.status == "reached":
            return f"{sentence}, at {place(self.record, next(iter(reach.passes)))}"
        return sentence

    def _when(self, event: Event) -> str:
        return f"in step {event.step}, at {place(self.record, event.site)}"

    @cached_property
    def _latest_terms(self) -> list[Reach]:
        kept = {backward.id for backward in self._latest_traced.values()}
        events = [e for e in self.record.events if e.id in kept or not isinstance(e, Backward)]
        return Routes(replace(self.record, events=events)).terms

    @cached_property
    def _findings(self) -> list[Finding]:
        return diagnose(replace(self.record, stopped_early=True)).findings


def grad_state(held: list[Stats]) -> str:
    """What some gradients hold together, to follow the word `.grad`."""
    if not held:
        return "is None"
    if not all(stats.finite for stats in held):
        return "holds NaN or Inf"
    if any(stats.unread for stats in held):
        return "is set, but could not be read"
    if all(stats.zero for stats in held):
        return "is all zero"
    return f"has norm {math.hypot(*(stats.norm for stats in held)):.4g}"


def route_sentence(record: Record, loss: str, route: Route) -> str:
    if route.status == "reached":
        return f"{loss} reaches it"
    if route.status == "cannot tell":
        return f"cannot tell whether {loss} sends it gradient: {route.reason}"
    if route.cut is not None:
        return f"{loss} is {cut_off(record, route.cut)}"
    if route.status == "frozen":
        return f"{loss} sends it no gradient, as it is frozen then"
    if route.reason == LEFT_NOTHING:
        return f"{loss} leads to it, but its backward left it no gradient"
    return f"{loss} sends it no gradient" if route.reason else f"{loss} does not depend on it"


def cut_off(record: Record, cut: NodeId) -> str:
    node = record.nodes[cut]
    if node.site is None and node.op == "detach":  # inferred, with no watch
        return "cut off by a detach"
    return f"cut off at {place(record, node.site)}: {describe_cut(record, node)[0]}"


def place(record: Record, site: SiteId | None) -> str:
    """The line and its code. A library's line is followed by the user's call that led there."""
    if site is None:
        return "a line that was not recorded"
    stack = [record.sites[key] for key in record.stack(site)]
    shown = stack[:1]
    if stack[0].library:
        shown += [info for info in stack if not info.library][:1]
    return ", from ".join(
        f"{Path(info.file).name}:{info.line}" + (f" `{info.code}`" if info.code else "")
        for info in shown
    )
