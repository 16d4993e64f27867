"""Compares runs that have no sketches: by the norms of the steps that were kept, and by the
fingerprint of the others.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from gradlab._analysis.replay import StepState, by_loop, replay
from gradlab._comparison.result import DiffResult, Incomparable, Parting, Row, share
from gradlab._comparison.runs import Frame, Run
from gradlab._comparison.tolerance import ROUNDING
from gradlab._trace.record import Record
from gradlab._trace.sketches import AFTER, GRAD, PARTS, WEIGHTS, Milestone


class Stretch(NamedTuple):
    """Steps `first` to `last`, and whether the runs were the same in them."""

    first: int
    last: int
    exact: bool
    gap: float  # between their mean losses or gradient norms, as a share


class KeptSteps:
    """Makes frames of the steps that both records kept.

    A gradient's norm and sum stand in for its sketch. The weights count as 1, so that an update
    is its ratio to them.
    """

    def __init__(self, a: Run, b: Run, rows: list[Row]) -> None:
        self._rows, self._records = rows, [by_loop(run.record)[0] for run in (a, b)]
        self._states = [
            {state.step: state for state in replay(record).values() if state.updates}
            for record in self._records
        ]
        self.steps = sorted(self._states[0].keys() & self._states[1].keys())

    def frames(self, step: int, with_updates: bool) -> tuple[Frame, Frame]:
        a, b = (
            _frame(record, states[step], [row.name if side else row.in_a for row in self._rows])
            for side, (record, states) in enumerate(zip(self._records, self._states, strict=True))
        )
        brief = np.isnan(a.sums[:, WEIGHTS, 1]), np.isnan(b.sums[:, WEIGHTS, 1])
        for frame in (a, b):
            frame.sums[:, WEIGHTS, 1], frame.sums[brief[0] | brief[1], GRAD, 1] = 0, 0
            frame.bits[:, AFTER] *= with_updates
        # A traced step's norm and a steady one's are not measured alike.
        same = ((a.grads == b.grads) | (np.isnan(a.grads) & np.isnan(b.grads))).all(1)
        b.bits[:, GRAD] *= np.where(same | (brief[0] != brief[1]), 1, 2)
        return a, b


def _frame(record: Record, state: StepState, names: list[str]) -> Frame:
    """The gradients are those that the updates applied, after any clipping."""
    count, places = len(names), {name: place for place, name in enumerate(names)}
    sums, bits = np.zeros((count, len(PARTS), 2)), np.zeros((count, len(PARTS)), int)
    frame = Frame(sums, bits, np.full(count, 2.0**-23), update=state.updates[-1].site)
    is_alone, sums[:, WEIGHTS, 0], bits[:, WEIGHTS] = record.world_size == 1, 1, 1
    for backward in state.passes:
        if backward.id < state.updates[0].id:
            frame.backward = backward.site
            if backward.value is not None and is_alone:
                frame.loss = (frame.loss or 0.0) + backward.value
    for update in state.updates:
        for param in update.params:
            info, stats = record.params[param], state.index.grad_before(update.id, param)
            if stats is not None and stats.unread:
                raise Incomparable(f"the gradient of `{info.name}` could not be read")
            if (row := places.get(info.name)) is None:
                continue
            if stats is not None:  # the sum is scaled so that it is never larger than the norm
                sums[row, GRAD] = stats.norm, stats.sum / max(1, math.prod(info.shape)) ** 0.5
                sums[row, WEIGHTS, 1], bits[row, GRAD] = math.nan if stats.brief else 0, 1
            if update.measured and is_alone:
                sums[row, AFTER, 0], bits[row, AFTER] = 1 + update.update_ratios.get(param, 0), 1
    return frame


def stretches(a: Record, b: Record) -> list[Stretch]:
    """Between the milestones that both fingerprints have."""
    theirs = {mark.steps: mark for mark in b.fingerprint}
    shared = [(mark, theirs[mark.steps]) for mark in a.fingerprint if mark.steps in theirs]
    pairs = itertools.pairwise([(Milestone(), Milestone()), *shared])
    # Losses that differ from the start, as by a constant, say nothing of later steps.
    losses = all(ours.loss_digest == other.loss_digest for ours, other in shared[:1])
    return [
        _stretch(_since(a0, a1), _since(b0, b1), a0.steps, losses) for (a0, b0), (a1, b1) in pairs
    ]


def go_on_by_fingerprint(result: DiffResult, found: list[Stretch]) -> None:
    """Extend a result that is exact so far."""
    for stretch in (stretch for stretch in found if stretch.last >= result.steps):
        first, result.steps = max(stretch.first, result.steps), stretch.last + 1
        if stretch.exact:
            continue
        result.exact = False
        if stretch.gap > ROUNDING[result.precision].usual / (stretch.last + 1 - stretch.first):
            parting = result.parting = Parting(first, None, "runs that were identical part")
            parting.last_step = stretch.last if stretch.last > first else None
            parting.seen = [f"their loss or gradient norm is off by {share(stretch.gap)} there"]
            parting.beyond_doubt = True
            if parting.last_step is not None:
                result.notes.append("whether it began as rounding, somewhere in that range")
        else:
            result.notes.append(
                f"what made the last digits differ in steps {first} to {stretch.last}:"
                f" `gradlab diff --steps {stretch.last + 1}` on the two commands tells"
            )
        return


def _since(old: Milestone, new: Milestone) -> Milestone:
    return Milestone(*(now - then for then, now in zip(astuple(old), astuple(new), strict=True)))


def _stretch(a: Milestone, b: Milestone, first: int, losses: bool) -> Stretch:
    same_norms = a.norm_digest == b.norm_digest or a.depth_digest != b.depth_digest
    same_losses = a.loss_digest == b.loss_digest or not losses
    gap = max(_gap(a.norm, b.norm), _gap(a.loss, b.loss) if losses else 0.0)
    return Stretch(first, first + a.steps - 1, same_losses and same_norms, gap)


def _gap(ours: float, theirs: float) -> float:
    whole = max(abs(ours), abs(theirs))
    return abs(ours - theirs) / whole if 0 < whole < math.inf else 0.0
