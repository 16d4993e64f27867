"""Data for the step-through of Check1-4."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.replay import CHECKS, StepState, grads_at, replay
from gradlab._support.wording import counted, printable
from gradlab._trace.events import Backward, Clip, Edit, Event, Step, Unscale, ZeroGrad
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.layers import layer_of, layer_sizes
from gradlab._views.places import code_at, full_place
from gradlab._views.report.charts import rounded, spread

_STEPPED = 6  # steps in the step-through, besides those of findings
_LINES = 4  # of source, at one check


def step_through(
    record: Record, base: Path, wanted: Iterable[int], script: str | None = None
) -> list[dict[str, Any]]:
    """A few traced steps, and some `wanted` ones. Lines are those of `script`, where it has any."""
    states = {step: state for step, state in replay(record).items() if state.passes}
    traced = [step for step, state in states.items() if state.passes[-1].traced]
    # The second step is the first to show what the one before it left behind.
    chosen = {*traced[:1], *spread(traced[1:], _STEPPED - 1)}
    chosen.update([step for step in dict.fromkeys(wanted) if step in states][:_STEPPED])
    return [_step(record, states[step], base, script) for step in sorted(chosen)]


def _step(record: Record, state: StepState, base: Path, script: str | None) -> dict[str, Any]:
    columns, inputs = [], mere_inputs(record)
    for check in CHECKS:
        if state.updates or check != 4:
            grads = grads_at(record, check, state.step)
            columns.append(layer_sizes(record, {p: grads[p] for p in grads.keys() - inputs}))
    held = {layer_of(record, param) for update in state.updates for param in update.params}
    unmeasured = held - {layer_of(record, param) for param in state.measured}
    moved = {layer_of(record, param) for update in state.updates for param in update.moved}
    events = [e for e in state.events if not isinstance(e, Backward) or e.accumulates]

    def line(key: SiteId | None) -> tuple[str, str]:
        own = next((site for site in record.stack(key) if record.sites[site].file == script), key)
        return full_place(record, own, base), code_at(record, own)

    def lines(kind: type[Event]) -> list[tuple[str, str]]:
        sites = (e.site for e in events if isinstance(e, kind) and e.site is not None)
        found = list(dict(map(line, sites)).items())
        if rest := found[_LINES:]:
            found[_LINES:] = [(f"and {counted(len(rest), 'more line')}", "")]
        return found

    return {
        "step": state.step,
        "lines": [lines(ZeroGrad), [], lines(Backward), lines(Step)],
        "changes": [(_change(event), *line(event.site)) for event in _before_updates(events)],
        "finished": bool(state.updates),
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
