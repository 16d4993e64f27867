"""A run over time, as the plain records of `Trace.timeline` and `Trace.history`."""

from collections import defaultdict
from collections.abc import Mapping

from gradlab._analysis.memo import reading
from gradlab._analysis.replay import StepState, replay
from gradlab._analysis.shares import attributed_steps
from gradlab._analysis.vitals import loss_label, passes_at
from gradlab._trace.events import Backward, Clip, Step, Unscale, ZeroGrad
from gradlab._trace.model import SiteId, joint_norm
from gradlab._trace.record import Record
from gradlab._views.layers import layer_of


def timeline(record: Record) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for event in record.events:
        match event:
            case Backward():
                effective = event.error is None
                note = event.error or ("micro-step" if event.micro_step else None)
            case Step():
                effective, note = event.effective, event.skipped
            case ZeroGrad():
                effective, note = event.effective, None if event.effective else "accumulating"
            case Clip() | Unscale():
                effective, note = True, None
            case _:
                continue
        site = None if event.site is None else record.sites[event.site]
        rows.append(
            {
                "step": event.step,
                "event": event.__struct_config__.tag,
                "effective": effective,
                "note": note,
                "file": site and site.file,
                "line": site and site.line,
            }
        )
    return rows


@reading()
def history(record: Record) -> list[dict[str, object]]:
    """A record for each step and parameter. All have the same keys."""
    states = replay(record).values()
    sites = {backward.site for state in states for backward in state.passes}
    labels = {site: loss_label(record, passes_at(record, site)) for site in sites}
    losses = {state.step: mean_losses(state, labels) for state in states}
    shares = {split.step: split for split in attributed_steps(record)}
    blank = dict.fromkeys(key for own in losses.values() for key in own)
    blank |= dict.fromkeys(f"share/{term}" for split in shares.values() for term in split.terms)
    newest = record.by_name(key for key, info in record.params.items() if not info.transient)
    rows = []
    for state in states:
        for name in newest:
            key = state.params.get(name, newest[name])
            stats = state.grads.get(key)
            row: dict[str, object] = {
                "step": state.step,
                "layer": layer_of(record, key),
                "parameter": name,
                "norm": joint_norm([stats]) if stats else None,
                "update_ratio": state.ratios.get(key),
                **blank,
                **losses[state.step],
            }
            if split := shares.get(state.step):
                row |= {f"share/{term}": split.share(term, [key]) for term in split.terms}
            rows.append(row)
    return rows


def mean_losses(
    state: StepState, labels: Mapping[SiteId | None, tuple[str, float]]
) -> dict[str, float]:
    """Each loss's mean over the step's passes, as `loss/NAME`. `labels` are from `loss_label`."""
    values = defaultdict(list)
    for backward in state.passes:
        if backward.value is not None:
            name, factor = labels[backward.site]
            values[f"loss/{name}"].append(backward.value * factor)
    return {key: sum(own) / len(own) for key, own in values.items()}
