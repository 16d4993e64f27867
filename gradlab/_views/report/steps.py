"""Data for the step-through of Check1-4, and for the curves by layer and step."""

from pathlib import Path
from typing import Any

from gradlab._analysis.checks import CHECKS, grads_at, updates
from gradlab._trace.events import Backward, Event, Step, ZeroGrad
from gradlab._trace.record import Record
from gradlab._views.history import HEALTHY_RATIO, by_layer, history
from gradlab._views.report.findings import code_at, place
from gradlab._views.report.sampling import rounded, spread
from gradlab._views.sizes import layer_of, layer_sizes
from gradlab._wording import printable

_STEPPED = 6  # steps in the step-through
_STEPS, _POINTS = 200, 30_000  # in the curves; the second counts layers times steps


def step_through(record: Record, base: Path) -> list[dict[str, Any]]:
    traced = (e for e in record.events if isinstance(e, Backward) and e.accumulates and e.traced)
    whole = {e.step for e in record.events if isinstance(e, Step) and e.effective}
    steps = sorted({e.step for e in traced if e.step in whole or e.step >= record.steps})
    # The second step is the first to show what the one before it left behind.
    return [_step(record, step, base) for step in steps[:1] + spread(steps[1:], _STEPPED - 1)]


def curves(record: Record) -> dict[str, Any] | None:
    moments = history(record)
    count = len(by_layer(record, []))
    if not moments or not count:
        return None
    shown = spread(moments, max(2, min(_STEPS, _POINTS // count)))
    return {
        "steps": [moment.step for moment in shown],
        "healthy": HEALTHY_RATIO,
        "layers": [
            {
                "name": printable(layer.name),
                "norms": [*map(rounded, layer.norms)],
                "ratios": [*map(rounded, layer.ratios)],
            }
            for layer in by_layer(record, shown)
        ],
    }


def _step(record: Record, step: int, base: Path) -> dict[str, Any]:
    done = updates(record, step)
    checks = [check for check in CHECKS if done or check != 4]
    columns = [layer_sizes(record, grads_at(record, check, step)) for check in checks]
    measured = {layer_of(record, p) for update in done if update.measured for p in update.params}
    unmeasured = {layer_of(record, p) for update in done for p in update.params} - measured
    moved = {layer_of(record, param) for update in done for param in update.moved}
    events = [event for event in record.events if event.step == step]

    def lines(kind: type[Event]) -> list[tuple[str, str]]:
        sites = (e.site for e in events if isinstance(e, kind) and e.site is not None)
        return list({place(record, s, base): code_at(record, s) for s in sites}.items())[:4]

    return {
        "step": step,
        "lines": [lines(ZeroGrad), [], lines(Backward), lines(Step)],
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
