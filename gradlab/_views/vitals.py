"""The vitals in a few labelled lines, for the summary and the report, and the dumps."""

from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from gradlab._analysis.vitals import Change, Clipping, Loss, Rate, Tensors, Vitals
from gradlab._support.wording import counted, printable
from gradlab._trace.progress import Dump
from gradlab._views.prose import hanging, short_path, stacked

_ROOM = 64  # characters beside a label
_LINES = 3  # of one kind, in a summary


def vitals_rows(vitals: Vitals, most: int = _LINES) -> list[tuple[str, str]]:
    """Labels and their text, which has at most about `most` lines. Empty rows are left out."""
    several = len({rate.optimizer for rate in vitals.learning_rates}) > 1
    rows = {
        "loss": [_loss(loss, most) for loss in vitals.losses],
        "rate": [_rate(rate, several) for rate in vitals.learning_rates],
        "update": [_update(ratio, several) for ratio in vitals.update_ratios],
        "clipping": [*map(_clipping, vitals.clipping)],
        "trains": _tensors(vitals.trains, most),
        "not trained": _tensors(vitals.idle, most) if vitals.trains else [],
        "frozen": _tensors(vitals.frozen, most),
    }
    return [(label, _joined(_some(lines, most))) for label, lines in rows.items() if lines]


def _joined(lines: list[str]) -> str:
    """On one line if they fit."""
    return one if len(one := "; ".join(lines)) <= _ROOM else "\n".join(lines)


def _some(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most:,} more"]


def _loss(loss: Loss, most: int) -> str:
    if loss.passes == 1:
        return f"`{loss.name}` {loss.first:.4g}"
    text = f"`{loss.name}` {loss.first:.4g} -> {loss.last:.4g}"
    if loss.non_finite:
        text += f"; not finite in {loss.non_finite:,} of {counted(loss.passes, 'pass')}"
    elif loss.trend is not None:
        word = "no clear trend" if loss.trend == "flat" else loss.trend
        text += f"; {word} (first tenth {loss.start:.3g}, last {loss.end:.3g})"
    if loss.terms:
        parts = [
            f"`{term.name}` {term.first:.3g} -> {term.last:.3g}" + " on average" * term.averaged
            for term in loss.terms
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
    groups = f", the highest of {rate.groups} groups" * (rate.groups > 1)
    return f"`{rate.optimizer}` " * named + text + groups


def _update(ratio: Change, named: bool) -> str:
    text = f"{_ratio(ratio.first)} of the weights in step {ratio.first_step:,}"
    if ratio.last_step != ratio.first_step:
        text += f", {_ratio(ratio.last)} in step {ratio.last_step:,}"
    return f"`{ratio.name}` " * named + text


def _ratio(ratio: float) -> str:
    return f"{ratio:.1e}" if ratio else "0"


def _clipping(clip: Clipping) -> str:
    kept = "" if clip.kept is None else f", by a mean factor of {clip.kept:.2g}"
    return f"bit in {clip.bites:,} of {counted(clip.calls, 'call')}{kept}"


def _tensors(groups: list[Tensors], most: int) -> list[str]:
    """The largest first, if some must be left out."""
    rest: list[Tensors] = []
    if len(groups) > most + 1:
        groups = sorted(groups, key=lambda group: -group.elements)
        groups, rest = groups[:most], groups[most:]
    lines = [f"`{group.pattern}`: {counted(group.tensors, 'tensor')}" for group in groups]
    return lines + [f"and {sum(group.tensors for group in rest):,} more tensors"] * bool(rest)


def dumps_text(dumps: Sequence[Dump], base: Path) -> Text:
    """Where each dump is, and code that loads the first. Code is never folded, to stay code."""
    lines = [
        hanging(
            "dump: ",
            f"step {dump.step}, with its {dump.cause}, "
            + (
                f"could not be saved: {dump.error}"
                if dump.error
                else f"is in {short_path(dump.folder, base)}"
            ),
        )
        for dump in dumps
    ]
    for dump in [dump for dump in dumps if not dump.error][:1]:
        lines += [Text(f"  {printable(line)}") for line in loading_code(dump, base)]
    return stacked(lines)


def loading_code(dump: Dump, base: Path) -> list[str]:
    def load(file: str) -> str:
        return f"load_file({short_path(str(Path(dump.folder, file)), base)!r})"

    return [
        "from safetensors.torch import load_file",
        *(
            f"{name}.load_state_dict({load(file)})" if name else f"parameters = {load(file)}"
            for name, file in dump.models.items()
        ),
        *["# The weights are sharded, and were not saved."] * (not dump.models),
        f"batch = {load('batch.safetensors')}" if dump.has_batch else "# No batch was seen.",
        f"torch.set_rng_state({load('rng.safetensors')}['cpu'])",
    ]
