"""Lays out what the replays measured as grids of who sees whom, by sample and by position."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gradlab._analysis.dependence import conditions_of
from gradlab._rules import batch_mixing, label_leak
from gradlab._rules.shared.replayed import by, called
from gradlab._trace.record import Record
from gradlab._trace.replays import Positions, Replay, Samples

_MOST_GRIDS = 6


@dataclass(frozen=True)
class Cell:
    """How far one change moved one prediction."""

    status: str  # blind, unclear, sees or leak
    title: str


@dataclass(frozen=True)
class Grid:
    """A row for each change of the input, and a column for each prediction."""

    caption: str
    hint: str
    across: str
    columns: Sequence[int]
    rows: list[tuple[str, list[Cell]]]

    @property
    def statuses(self) -> list[str]:
        return [cell.status for _, cells in self.rows for cell in cells]


def grids(record: Record, reported: Collection[str]) -> tuple[list[Grid], int]:
    """Those to draw, and how many more there are. Only a `reported` rule marks a leak."""
    found = sorted(_grids(record, reported), key=lambda grid: "leak" not in grid.statuses)
    return found[:_MOST_GRIDS], max(0, len(found) - _MOST_GRIDS)


def _grids(record: Record, reported: Collection[str]) -> Iterator[Grid]:
    for replay in record.replays:
        for samples in replay.samples:
            if samples.first:
                is_fault = batch_mixing.RULE.name in reported
                is_fault &= batch_mixing.culprit(samples, replay) is not None
                yield _by_sample(replay, samples, is_fault)
        for positions in replay.positions:
            if positions.lengths[1] > 1:
                is_fault = label_leak.RULE.name in reported and label_leak.leaks(positions, replay)
                yield _by_position(replay, positions, is_fault)


def _cell(replay: Replay, effect: float, is_fault: bool) -> Cell:
    if not effect:
        return Cell("blind", "no effect")
    if effect <= replay.rounding:
        return Cell("unclear", "too small to tell from rounding")
    return Cell("leak" if is_fault else "sees", f"changes it {by(effect)}")


def _hint(replay: Replay, text: str) -> str:
    return ", ".join([f"{text} Step {replay.step}", *conditions_of([replay])]) + "."


def _by_sample(replay: Replay, samples: Samples, is_fault: bool) -> Grid:
    first = [_cell(replay, e, is_fault and n > 0) for n, e in enumerate(samples.first)]
    rest = [_cell(replay, e, is_fault and n == 0) for n, e in enumerate(samples.rest)]
    shown = f", and {len(first)} are shown" if len(first) < samples.count else ""
    where = f"There are {samples.count} on axis {samples.axis}{shown}."
    return Grid(
        f"By sample, in {called(samples.input)}",
        _hint(replay, f"Independent samples move only their own predictions. {where}"),
        "prediction for sample",
        range(len(first)),
        [("sample 0", first), ("all others", rest)],
    )


def _by_position(replay: Replay, positions: Positions, is_fault: bool) -> Grid:
    shift, noun = positions.shift, "token" if positions.tokens else "position"
    rows = []
    for changed, effects in zip(positions.changed, positions.effects, strict=False):
        pairs = zip(positions.rows, effects, strict=False)
        cells = [_cell(replay, effect, is_fault and changed - at == shift) for at, effect in pairs]
        rows.append((f"{noun} {changed}", cells))
    target = f"{noun} p + {shift}" if shift else f"{noun} p"
    tested = f"Of {positions.lengths[0]} {noun}s, {len(rows)} were changed."
    tested += " Latents or an earlier prediction were held fixed." * positions.partly_held
    return Grid(
        f"By position, in {called(positions.input)}",
        _hint(replay, f"The target at position p is {target}. {tested}"),
        "prediction at position",
        positions.rows,
        rows,
    )
