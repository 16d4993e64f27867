"""What was watched, the vitals and the dumps, in labelled lines for the summary and the report."""

from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from gradlab._analysis.coverage import backward_count, traced_steps
from gradlab._analysis.replay import by_loop
from gradlab._analysis.vitals import (
    BY_HAND,
    ClipCounts,
    FirstAndLast,
    LossVitals,
    Rate,
    Tensors,
    model_parameters,
    updater_names,
)
from gradlab._analysis.vitals import vitals as vitals_of
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.events import Step
from gradlab._trace.model import Parameter
from gradlab._trace.progress import Dump
from gradlab._trace.record import COMPILED_REGION, Record
from gradlab._views.places import short_path
from gradlab._views.stages import stage_rows
from gradlab._views.terminal import hanging, stacked

_ROOM = 64  # characters beside a label
_LINES = 3  # of one kind, in a summary


def vitals_rows(record: Record, most: int = _LINES) -> list[tuple[str, str]]:
    """Labels and their text, which has at most about `most` lines. Empty rows are left out."""
    vitals, in_full = vitals_of(record), most > _LINES
    stages = {
        label: _some(lines, 4 * most if in_full else 1)
        for label, lines in stage_rows(record, in_full).items()
    }
    several = len({rate.optimizer for rate in vitals.learning_rates}) > 1
    updaters = {ratio.name for ratio in vitals.update_ratios}
    rows = {
        "inputs": [],
        "targets": [],
        "loss": [_loss(loss, most) for loss in vitals.losses],
        "learning": [],
        "rate": [*dict.fromkeys(_rate(rate, several) for rate in vitals.learning_rates)],
        "update": [_update(ratio, several or len(updaters) > 1) for ratio in vitals.update_ratios],
        "clipping": [*map(_clipping, vitals.clipping)],
        "trains": _tensors(vitals.trains, most),
        "updated": [
            *(f"{line}, by loading" for line in _tensors(vitals.loaded, most)),
            *(f"{line}, by writing" for line in _tensors(vitals.written, most)),
        ],
        "not trained": _tensors(vitals.idle, most) if record.steps else [],
        "frozen": _tensors(vitals.frozen, most),
    }
    rows = {label: _some(lines, most) for label, lines in rows.items()} | stages
    return [(label, _joined(lines)) for label, lines in rows.items() if lines]


def _joined(lines: list[str]) -> str:
    """On one line if they fit."""
    return one if len(one := "; ".join(lines)) <= _ROOM else "\n".join(lines)


def _some(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most:,} more"]


def _loss(loss: LossVitals, most: int) -> str:
    if loss.passes == 1:
        return f"`{loss.name}` {loss.first:.4g}"
    text = f"`{loss.name}` {loss.first:.4g} -> {loss.last:.4g}"
    if loss.non_finite:
        text += f"; not finite in {loss.non_finite:,} of {counted(loss.passes, 'pass')}"
    elif loss.trend is not None:
        word = "no clear trend" if loss.trend == "flat" else loss.trend
        text += f"; {word} (first tenth {loss.start:.3g}, last {loss.end:.3g})"
    if loss.window > 1:
        divisor = "the same count" if loss.divisor is None else f"{loss.divisor:,}"
        text += f"\neach step adds up {loss.window:,} passes, each divided by {divisor}"
    if loss.terms:
        parts = [
            f"`{t.name}` {t.first:.3g} -> {t.last:.3g}{' on average' if t.averaged else ''}"
            for t in loss.terms
        ]
        text += f"\nits terms, to step {loss.terms[0].last_step:,}: {', '.join(_some(parts, most))}"
    return text


def _rate(rate: Rate, named: bool) -> str:
    points = [rate.first, rate.last] if rate.low != rate.high else [rate.first]
    if rate.high > max(points):
        points.insert(1, rate.high)
    elif rate.low < min(points):
        points.insert(1, rate.low)
    text = " -> ".join(f"{point:.3g}" for point in points)
    if rate.groups > 1:
        text += f", the highest of {rate.groups} groups"
    return f"`{rate.optimizer}` {text}" if named else text


def _update(ratio: FirstAndLast, named: bool) -> str:
    text = f"{_ratio(ratio.first)} of the weights in step {ratio.first_step:,}"
    if ratio.last_step != ratio.first_step:
        text += f", {_ratio(ratio.last)} in step {ratio.last_step:,}"
    name = BY_HAND if ratio.name == BY_HAND else f"`{ratio.name}`"
    return f"{name} {text}" if named else text


def _ratio(ratio: float) -> str:
    return f"{ratio:.1e}" if ratio else "0"


def _clipping(clip: ClipCounts) -> str:
    kept = "" if clip.kept is None else f", by a mean factor of {clip.kept:.2g}"
    return f"bit in {clip.bites:,} of {counted(clip.calls, 'call')}{kept}"


def _tensors(groups: list[Tensors], most: int) -> list[str]:
    """The largest first, if some must be left out."""
    rest: list[Tensors] = []
    if len(groups) > most + 1:
        groups = sorted(groups, key=lambda group: -group.elements)
        groups, rest = groups[:most], groups[most:]
    lines = [f"`{group.pattern}`: {counted(group.tensors, 'tensor')}" for group in groups]
    if rest:
        lines.append(f"and {sum(group.tensors for group in rest):,} more tensors")
    return lines


def dumps_text(dumps: Sequence[Dump], base: Path) -> Text:
    """Where each dump is, and code that loads the first. Code is never wrapped, to stay code."""
    lines = []
    for dump in dumps:
        outcome = f"is in {short_path(dump.folder, base)}"
        if dump.error:
            outcome = f"could not be saved: {dump.error}"
        lines.append(hanging("dump: ", f"step {dump.step}, with its {dump.cause}, {outcome}"))
    if saved := [dump for dump in dumps if not dump.error]:
        lines += [Text(f"  {printable(line)}") for line in loading_code(saved[0], base)]
    return stacked(lines)


def loading_code(dump: Dump, base: Path) -> list[str]:
    def load(file: str) -> str:
        return f"load_file({short_path(str(Path(dump.folder, file)), base)!r})"

    weights = [
        f"{name}.load_state_dict({load(file)})" if name else f"parameters = {load(file)}"
        for name, file in dump.models.items()
    ]
    return [
        "from safetensors.torch import load_file",
        *(weights or ["# The weights are sharded, and were not saved."]),
        f"batch = {load('batch.safetensors')}" if dump.has_batch else "# No batch was seen.",
        f"torch.set_rng_state({load('rng.safetensors')}['cpu'])",
    ]


def watched_text(record: Record, most: int) -> str:
    """The steps, the models and what updates them. Past `most` names, the rest are counted."""
    steps = counted(record.steps, "step")
    passes = counted(backward_count(record), "backward pass")
    if (loops := sum(backward_count(loop) > 0 for loop in by_loop(record))) > 1:
        text = f"{loops} loops in threads, of up to {steps}; {passes}"
    elif (traced := traced_steps(record)) is not None and record.steps:
        text = f"{steps} ({traced:,} traced in full), {passes}"
    else:
        text = f"{steps}, {passes}"
    if record.eager and COMPILED_REGION not in record.unseen:
        text += ", with nothing compiled"
    return "\n".join(filter(None, [text, _models(record, most)]))


def _models(record: Record, most: int) -> str:
    owners: dict[str, list[Parameter]] = {}
    for name, param in model_parameters(record).items():
        modules = record.lineage(param.module)
        owners.setdefault(record.modules[modules[0]].name if modules else name, []).append(param)
    trained = {name: own for name, own in owners.items() if any(p.trainable for p in own)}
    text = listing([_model(name, params) for name, params in trained.items()], most)
    updates = [event for event in record.events if isinstance(event, Step)]
    if trained and updates:
        held = {record.params[key].name for update in updates for key in update.params}
        rest = [p for own in trained.values() for p in own if p.trainable and p.name not in held]
        whole = all(param.updated_by for param in rest)
        updaters = (name for update in updates for name in updater_names(record, update))
        names = ["hand" if name == BY_HAND else f"`{name}`" for name in updaters]
        names += [param.updated_by for param in rest if param.updated_by]
        text += f", updated {'by' if whole else 'in part by'} "
        text += listing([*dict.fromkeys(names)], most)
    return text


def _model(name: str, params: list[Parameter]) -> str:
    if params[0].module is None:
        return f"`{name}`"
    size = counted(len(params), "parameter")
    if frozen := sum(not param.trainable for param in params):
        size += f", {frozen:,} frozen"
    return f"`{name}` ({size})"
