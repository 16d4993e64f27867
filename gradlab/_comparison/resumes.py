"""Aligns a run that resumes another, and names what it lost on the way."""

from gradlab._comparison.result import Incomparable, Parting
from gradlab._comparison.runs import Pair, Run
from gradlab._support.wording import counted, listing, quoted

_FEW = 64  # optimizers. A digest below this only counts those that have any state
_DIGESTS = ("grads", "after", "state", "data", "optimizer", "schedule", "generators")


def aligned(a: Run, b: Run) -> Pair:
    """If B starts from weights that A had at a later step, they are compared from there."""
    if not (a.has_sketches and b.has_sketches and 0 in b.sketched):
        return Pair(a, b)
    pairs = (Pair(a, b, step) for step in a.sketched)
    alike = [pair for pair in pairs if pair.same(pair.first_step, "weights")]
    if not alike:
        return Pair(a, b)
    # Under a warm-up, the first update changes no weight.
    best = max(alike, key=lambda pair: sum(pair.same(pair.first_step, d) for d in _DIGESTS))
    has_loaded = b.record.sketches[0].restored or best.same(best.first_step, "grads", "after")
    if not alike[0].first_step and not has_loaded:
        return alike[0]
    if best.first_step >= a.record.steps > 0:
        raise Incomparable(
            f"B starts from the weights that A ends with, after {counted(best.first_step, 'step')}."
            " Let A run on past them, without a stop"
        )
    return best


def what_was_lost(parting: Parting, pair: Pair) -> dict[str, str]:
    """What B did not restore and may account for the parting, each with what shows that."""
    step = pair.first_step
    lost: dict[str, str] = {}
    if not step:
        return lost
    ours, theirs = pair.first_ranks(step)
    if parting.stage in ("state", "weights"):
        is_plain_copy = not parting.parameters and ours.copies is not None
        if parting.step == step and (is_plain_copy or not pair.same(step, "state")):
            lost[quoted(_owners(parting.parameters)) or "an average or a buffer"] = ""
    elif parting.stage == "update":
        counts = sorted(own.digests.optimizer for own in (ours, theirs))
        are_known = not 0 < counts[0] <= _FEW
        if are_known and not pair.same(step, "optimizer") and parting.step == step:
            state = "other" if theirs.digests.optimizer else "no"
            lost["the optimizer's state"] = f"B's optimizer begins with {state} state"
        if not pair.same(step, "schedule") and pair.settings_apart(parting.step):
            lost["the scheduler's state"] = "B's scheduler begins at another position"
    else:
        other_data = parting.stage in ("data", None) and not pair.same_data(parting.step)
        # A loader that starts anew draws from a generator that was restored.
        matters = not theirs.restored if other_data else ours.draws and parting.step == step
        if matters and not pair.same(step, "generators"):
            none = "" if theirs.restored else ", and it restored none"
            lost["the generator's state"] = f"B's random generators are in another state{none}"
        if other_data:
            lost["the place in the data"] = _other_batch(pair, parting.step)
    return lost


def put_down_to(lost: dict[str, str], parting: Parting) -> None:
    parting.seen = [*filter(None, lost.values()), *parting.seen]
    parting.stage, parting.message = "state", f"the resume lost {listing([*lost])}"
    parting.factor, parting.beyond_doubt, parting.undecided = None, True, False
    parting.help = "save that with the checkpoint, and restore it before B's first step"


def _owners(names: list[str]) -> list[str]:
    """The one model that they all belong to, or else themselves."""
    models = {name.partition(".")[0] for name in names}
    return (
        [*models] if len(models) == 1 and len(names) > 1 and all("." in n for n in names) else names
    )


def _other_batch(pair: Pair, step: int) -> str:
    batch = pair.b.on_ranks(step - pair.first_step)[0].digests.batches
    steps = [n for n, own in pair.a.record.sketches.items() if own.digests.batches == batch]
    if not steps:
        return f"in step {step}, B's batch is none that A had"
    return (
        f"in step {step}, B's batch is that of A's step {min(steps, key=lambda n: abs(n - step))}"
    )


def other_length(pair: Pair) -> Parting | None:
    """One run ends by itself, where the other goes on."""
    a, b = pair.a.record, pair.b.record
    ends = a.steps, b.steps + pair.first_step
    if ends[0] == ends[1] or (a if ends[0] < ends[1] else b).stopped_early:
        return None
    ended, other = ("A", "B") if ends[0] < ends[1] else ("B", "A")
    parting = Parting(min(ends), "update", f"{other} trains on where {ended} has ended")
    longer = "at least " * (b if other == "B" else a).stopped_early
    parting.seen = [f"{other} makes {longer}{counted(max(ends) - min(ends), 'step')} more"]
    parting.help = "compare the numbers of epochs and batches, or compare the start with `--steps`"
    if pair.first_step:
        parting.stage = "state"
        parting.message = "the resume lost the place in the data, or B is set to another length"
        parting.seen[0] += f": {ended} ends after {min(ends):,} in all"
        parting.help = (
            "resume at the epoch and the batch after the saved ones. If B is meant to be of"
            " another length, give `--steps`"
        )
    parting.beyond_doubt = True
    return parting
