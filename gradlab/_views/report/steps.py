"""Data for the step-through of Check1-4."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradlab._analysis.checks import CHECKS, grads_at, updates
from gradlab._analysis.inputs import mere_inputs
from gradlab._support.wording import counted, printable
from gradlab._trace.events import Backward, Clip, Edit, Event, Step, Unscale, ZeroGrad
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.report.findings import code_at, place
from gradlab._views.report.sampling import rounded, spread
from gradlab._views.sizes import layer_of, layer_sizes

_STEPPED = 6  # steps in the step-through, besides those of findings
_LINES = 4  # of source, at one check


def step_through(
    record: Record, base: Path, wanted: Iterable[int], script: str | None = None
) -> list[dict[str, Any]]:
    """A few traced steps, and some `wanted` ones. Lines are those of `script`, where it has any."""
    passes = [e for e in record.events if isinstance(e, Backward) and e.accumulates]
    whole = {e.step for e in record.events if isinstance(e, Step) and e.effective}
    kept = {e.step: e.traced for e in passes if e.step in whole or e.step >= record.steps}
    steps = sorted(step for step, traced in kept.items() if traced)
    # The second step is the first to show what the one before it left behind.
    chosen = {*steps[:1], *spread(steps[1:], _STEPPED - 1)}
    chosen.update([step for step in dict.fromkeys(wanted) if step in kept][:_STEPPED])
    return [_step(record, step, base, script) for step in sorted(chosen)]


def _step(record: Record, step: int, base: Path, script: str | None) -> dict[str, Any]:
    done = updates(record, step)
    checks = [check for check in CHECKS if done or check != 4]
    inputs = mere_inputs(record)
    columns = [
        layer_sizes(
            record, {p: g for p, g in grads_at(record, check, step).items() if p not in inputs}
        )
        for check in checks
    ]
    measured = {layer_of(record, p) for update in done if update.measured for p in update.params}
    unmeasured = {layer_of(record, p) for update in done for p in update.params} - measured
    moved = {layer_of(record, param) for update in done for param in update.moved}
    events = [event for event in record.events if event.step == step]
    events = [event for event in events if not isinstance(event, Backward) or event.accumulates]

    def line(key: SiteId | None) -> tuple[str, str]:
        own = next((site for site in record.stack(key) if record.sites[site].file == script), key)
        return place(record, own, base), code_at(record, own)

    def lines(kind: type[Event]) -> list[tuple[str, str]]:
        sites = (e.site for e in events if isinstance(e, kind) and e.site is not None)
        found = list(dict(map(line, sites)).items())
        rest = found[_LINES:]
        return found[:_LINES] + [(f"and {counted(len(rest), 'more line')}", "")] * bool(rest)

    return {
        "step": step,
        "lines": [lines(ZeroGrad), [], lines(Backward), lines(Step)],
        "changes": [(_change(event), *line(event.site)) for event in _before_updates(events)],
        "finished": bool(done),
        "layers": [
            {
                "name": printable(layer),
                "sizes": [(column[layer].label, rounded(column[layer].norm)) for column in columns],
                "moved": None if layer in unmeasured else layer in moved,
            }
            for layer in columns[0]
            if all(layer in column for column in columns)
        ],
    }


def _before_updates(events: list[Event]) -> list[Event]:
    """What acted on `.grad` between Check3 and Check4, once for each line."""
    found: list[Event] = []
    since_backward: dict[ParamId, list[Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, Backward):
            since_backward.clear()
        elif isinstance(event, Clip) and event.measured <= event.limit:
            continue
        elif isinstance(event, Clip | Unscale | Edit | ZeroGrad):
            for param in event.grads:
                since_backward[param].append(event)
        elif isinstance(event, Step) and event.effective:
            own = {e.id: e for param in event.params for e in since_backward.get(param, ())}
            found += [own[key] for key in sorted(own)]
    return list({(type(event), event.site): event for event in found}.values())


def _change(event: Event) -> str:
    if isinstance(event, Clip):
        size = "total norm" if event.by == "norm" else "largest value"
        return f"It was clipped from a {size} of {event.measured:.4g} to {event.limit:g}."
    if isinstance(event, Unscale):
        return "The scaler divided its factor out."
    return "It was cleared." if isinstance(event, ZeroGrad) else "Other code changed it."
