"""What the replays of a record show about who sees whom."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradlab._trace.record import Record
from gradlab._trace.replays import InputUse, Positions, Replay, Samples

NO_EFFECT = 1e-4  # up to here an effect is rounding in any precision


class Sight(NamedTuple):
    """How far the prediction at `row` moved, when the input at `changed` was changed."""

    effect: float
    changed: int
    row: int


def sights(positions: Positions) -> Iterator[Sight]:
    for changed, effects in zip(positions.changed, positions.effects, strict=False):
        for row, effect in zip(positions.rows, effects, strict=False):
            yield Sight(effect, changed, row)


def strongest(positions: Positions, ahead: range) -> Sight:
    """The largest effect of an input that lies so many positions ahead of its prediction."""
    found = (sight for sight in sights(positions) if sight.changed - sight.row in ahead)
    return max(found, default=Sight(0.0, 0, 0))


def of_the_future(positions: Positions) -> Sight:
    return strongest(positions, range(1, positions.lengths[0]))


def of_the_past(positions: Positions) -> Sight:
    return strongest(positions, range(-positions.lengths[1], 0))


def of_the_target(positions: Positions) -> Sight:
    return strongest(positions, range(positions.shift, positions.shift + 1))


def is_causal(positions: Positions, replay: Replay) -> bool:
    """A change moved the predictions from its own position on, and none before it."""
    tested = positions.lengths[1] > 1 and any(positions.changed)
    moved = strongest(positions, range(-positions.lengths[1], 1)).effect > replay.rounding
    return tested and moved and of_the_future(positions).effect <= NO_EFFECT


def _are_independent(samples: Samples) -> bool:
    return samples.axis is not None and samples.mixing <= NO_EFFECT and not samples.uneven


def uses_by_argument(record: Record) -> list[list[InputUse]]:
    """All that was measured of each argument of each model's call."""
    uses = defaultdict(list)
    for replay in record.replays:
        for use in replay.inputs:
            uses[use.site, use.name].append(use)
    return [*uses.values()]


def conditions_of(replays: Sequence[Replay]) -> list[str]:
    """What the replays kept as it was, and so did not test."""
    held = dict.fromkeys(what for replay in replays for what in replay.held)
    return [f"with {' and '.join(held)} held fixed"] * bool(held)


def proved(records: Sequence[Record]) -> list[str]:
    """What held on every rank and in every replayed pass that could test it, and on what terms."""
    tried = [replay for record in records for replay in record.replays]
    replays = [replay for replay in tried if not replay.problem]
    batches = [samples for replay in replays for samples in replay.samples if samples.count != 1]
    sequences = [(p, r) for r in replays for p in r.positions if p.lengths[1] > 1 and p.shift]
    padding = [region for replay in replays for region in replay.padding]
    arguments = [uses for record in records for uses in uses_by_argument(record)]
    holds = {
        "samples independent": [*map(_are_independent, batches)],
        "causal": [is_causal(p, r) and not p.partly_held for p, r in sequences],
        "padding ignored": [
            r.effect <= NO_EFFECT and not r.counted for r in padding if r.kind == "padding"
        ],
        "documents apart": [r.effect <= NO_EFFECT for r in padding if r.kind == "document"],
        "all inputs used": [any(use.used for use in uses) for uses in arguments],
    }
    holds["all inputs used"] += [False for replay in replays if replay.unnamed_unused]
    claims = [claim for claim, results in holds.items() if results and all(results)]
    terms = conditions_of(replays)
    if "samples independent" in claims:  # time and samples can look alike
        terms += [f"with samples on axis {s.axis}" for s in batches if s.axis and not s.known][:1]
    if "causal" in claims:
        tested = ((len(p.changed), p.lengths[0]) for p, _ in sequences)
        terms += [f"causal as tried at {n} of {of} positions" for n, of in tested if n < of - 1][:1]
    if len(replays) < len(tried):
        terms.append("in the passes that could be replayed")
    return claims and claims + terms
