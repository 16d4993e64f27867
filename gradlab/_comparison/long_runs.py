"""Compares the steps that the records did not keep, by their fingerprints."""

import itertools
import math
from typing import NamedTuple

from msgspec.structs import astuple

from gradlab._trace.record import Record
from gradlab._trace.sketches import Milestone


class Span(NamedTuple):
    """Steps `first` to `last`, and whether the runs were the same in them."""

    first: int
    last: int
    exact: bool
    gap: float  # between their mean losses or gradient norms, as a share


def spans(a: Record, b: Record) -> list[Span]:
    """The stretches between the milestones that both fingerprints have."""
    theirs = {mark.steps: mark for mark in b.fingerprint}
    shared = [(mark, theirs[mark.steps]) for mark in a.fingerprint if mark.steps in theirs]
    pairs = itertools.pairwise([(Milestone(), Milestone()), *shared])
    # Losses that differ from the start, as by a constant, say nothing of later steps.
    losses = all(ours.loss_digest == other.loss_digest for ours, other in shared[:1])
    return [_span(_since(a0, a1), _since(b0, b1), a0.steps, losses) for (a0, b0), (a1, b1) in pairs]


def _since(old: Milestone, new: Milestone) -> Milestone:
    return Milestone(*(now - then for then, now in zip(astuple(old), astuple(new), strict=True)))


def _span(a: Milestone, b: Milestone, first: int, losses: bool) -> Span:
    same_norms = a.norm_digest == b.norm_digest or a.depth_digest != b.depth_digest
    same_losses = a.loss_digest == b.loss_digest or not losses
    gap = max(_gap(a.norm, b.norm), losses * _gap(a.loss, b.loss))
    return Span(first, first + a.steps - 1, same_losses and same_norms, gap)


def _gap(ours: float, theirs: float) -> float:
    whole = max(abs(ours), abs(theirs))
    return abs(ours - theirs) / whole if 0 < whole < math.inf else 0.0
