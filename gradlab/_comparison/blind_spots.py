"""Looks for the faults that a further run takes away, along with dropout or with rounding."""

import math
from collections import defaultdict

import numpy as np

from gradlab._comparison.align import Alignment
from gradlab._comparison.result import DiffResult, Parting, share
from gradlab._comparison.runs import Pair
from gradlab._comparison.tolerance import ROUNDING, distances, has_kinks, is_half, overall, sizes
from gradlab._support.wording import listing
from gradlab._trace.record import Record
from gradlab._trace.sketches import GRAD, PRODUCT_AFTER

FIRST = 3  # steps, in which a run's own rounding error has not yet grown
_FEWEST = 32  # elements, below which a tensor's error is a matter of luck
_TIMES = 2.5  # A's error, that B's may be
_VISIBLE = 4e-6  # of a weight. A smaller update is mostly rounded away in float32 too
_LOST = 0.9  # of a gradient or an update


def other_dropout(pair: Pair) -> Parting | None:
    """Whether the runs drop at other rates, or at the same rates after other layers."""
    alignment = Alignment(pair.a, pair.b)
    for step in pair.steps:
        ours = _rates(pair.a.record, step)
        ours = {alignment.module(layer) or layer: rates for layer, rates in ours.items()}
        theirs = _rates(pair.b.record, step - pair.first_step)
        layers = [n for n in {**theirs, **ours} if ours.get(n) != theirs.get(n)]
        all_rates = [sorted(r for rates in own.values() for r in rates) for own in (ours, theirs)]
        if not layers or (all_rates[0] == all_rates[1] and ours.keys() != theirs.keys()):
            continue
        parting = Parting(step, "forward", "the runs have different dropout", beyond_doubt=True)
        first, second = (own.get(layers[0], []) for own in (ours, theirs))
        where = f"after `{layers[0]}`" if layers[0] else "before the first layer"
        parting.seen = [
            f"{where}, the rate is {_in_words(first)} in A, and {_in_words(second)} in B"
        ]
        record = pair.b.record
        for dropout in record.sketches[step - pair.first_step].dropouts:
            layer = "" if dropout.after is None else record.modules[dropout.after].name
            if layer == layers[0] and dropout.rate not in first:
                parting.site, parting.label = dropout.site, "drops at another rate"
        parting.help = "compare the rates, and which modules are in training mode"
        return parting
    return None


def _rates(record: Record, step: int) -> dict[str, list[float]]:
    rates = defaultdict(list)
    for dropout in record.sketches[step].dropouts:
        rates["" if dropout.after is None else record.modules[dropout.after].name].append(
            dropout.rate
        )
    return {layer: sorted({*own}) for layer, own in rates.items()}


def _in_words(rates: list[float]) -> str:
    return listing([f"{rate:g}" for rate in rates]) or "0"


def own_errors_differ(coarse: Pair, fine: Pair, before: DiffResult) -> Parting | None:
    """Whether B's own run is much further from its finer one than rounding takes A's.

    `before` is the comparison of the coarse runs. The finer ones have been found to agree.
    """
    rows, precision = Alignment(fine.a, fine.b).rows(), coarse.precision
    shapes = (fine.b.params[row.name].shape if row.kind == "param" else () for row in rows)
    is_large = np.array([math.prod(shape) >= _FEWEST for shape in shapes])
    kink = (0.1 if is_half(precision) else 0.01) * has_kinks(fine.b.record)
    for step in filter(coarse.is_by_tensor, fine.steps[:FIRST]):
        frames = *coarse.frames(step, rows), *fine.frames(step, rows)
        # After equal forward passes, each unit is on the same side of its kink.
        least = max(ROUNDING[precision].most / 3, kink * (frames[0].loss != frames[1].loss))
        ours, theirs, fine_ours, fine_theirs = (sizes(frame.grads) for frame in frames)
        is_noise = np.maximum(fine_ours, fine_theirs) < np.maximum(ours, theirs) / 10  # it shrinks
        is_noise &= (ours > 10 * fine_ours) | (coarse.a.precision != precision)
        for what, part, taken in (("gradient", "grads", GRAD), ("update", "pushes", PRODUCT_AFTER)):
            a, b, fine_a, fine_b = (getattr(frame, part) for frame in frames)
            own, are_taken = sizes(fine_b), np.all([frame.has(taken) for frame in frames], 0)
            judged = is_large & ~is_noise & (own > 0) & are_taken
            if part == "pushes":
                judged &= sizes(frames[3].moves) > _VISIBLE * sizes(frames[3].weights)
            with np.errstate(all="ignore"):
                ours, theirs = distances(a, fine_a) / own, distances(b, fine_b) / own
            usual = np.maximum(ours, overall(fine_a[judged], a[judged]))
            allowed = np.maximum(
                _TIMES * usual, least if coarse.a.precision == precision else _LOST
            )
            if (apart := np.flatnonzero(judged & (theirs > allowed))).size:
                row = max(apart, key=theirs.__getitem__)
                seen = (
                    f"against the same run in {ROUNDING[precision].finer}, the {what} of"
                    f" `{rows[row].name}` is off by {share(theirs[row])} in B, and by"
                    f" {share(ours[row])} in A"
                )
                return _only_coarse(coarse, step, what, seen, [rows[row].name])
    step, gap = next(((n, gap.seen) for n, gap in before.overall.items() if gap.seen), (0, 0.0))
    if step >= FIRST and gap > 10 * max(ROUNDING[precision].most, kink / 3):
        seen = f"the gradients were equal until this step, and are then {share(gap)} apart"
        return _only_coarse(coarse, step, "gradient", seen, [])
    return None


def _only_coarse(coarse: Pair, step: int, what: str, seen: str, names: list[str]) -> Parting:
    message = f"in {coarse.b.precision}, B's {what} is further off than A's"
    parting = Parting(step, None, message, parameters=names, seen=[seen], undecided=True)
    parting.help = (
        "the finer runs agree, so look at what only B's own run does: an underflow, a cast, a"
        " compiled region or a kernel for that dtype"
    )
    return parting
