"""Words for a difference in the weights, the gradients, the update or the state."""

import math

from gradlab._comparison.result import Gaps, Parting, share
from gradlab._comparison.runs import Frame, Pair, Run
from gradlab._support.wording import counted, listing
from gradlab._trace.events import Backward, Clip, Step, Write
from gradlab._trace.record import Record


def _about(parting: Parting, what: str, found: Gaps) -> Parting:
    rows = found.furthest_first()
    parting.parameters = [*dict.fromkeys(r.name for r in rows if r.kind in ("param", "buffer"))]
    parting.seen = [spread(what, found)]
    first = next((row.name for row in found.rows if row.name in parting.parameters), "")
    parting.module = first.rpartition(".")[0] or None
    parting.rank = min(row.rank for row in rows) or None
    return parting


def first_weights(number: int, found: Gaps, b: Run) -> Parting:
    parting = Parting(number, "weights", "the runs start from different weights")
    _about(parting, "weights", found).beyond_doubt = True
    if first := next((row.name for row in found.rows if row.name in parting.parameters), None):
        infos = (
            info for info in b.of_rank(parting.rank or 0).params.values() if info.name == first
        )
        if info := next(infos, None):
            parting.site = info.created if info.initialized is None else info.initialized
        parting.label = f"sets `{first}`"
    parting.help = (
        "use the same seed or checkpoint, and build the modules in the same order. If B resumes A,"
        " let A run past the step of that checkpoint"
    )
    return parting


def written_weights(number: int, found: Gaps, pair: Pair) -> Parting:
    """The weights differ as step `number` begins."""
    parting = Parting(number - 1, "update", "the weights change differently after the update")
    events = pair.b.of_rank(_about(parting, "weights", found).rank or 0).events
    writes = (e for e in events if isinstance(e, Write) and e.step == number - pair.first_step)
    parting.site, parting.label = next((e.site for e in writes), None), "writes to weights"
    parting.help = "look for a clamp, an average or a reload between two steps"
    parting.agrees = ["the gradients", "the optimizer's update"]
    return parting


def state(number: int, found: Gaps, pair: Pair, is_end: bool) -> Parting:
    kinds = {row.kind for row in found.furthest_first()}
    nouns = {"buffer": "buffers", "param": "untrained weights", "copies": "copies of the weights"}
    what = listing([noun for kind, noun in nouns.items() if kind in kinds]) or "untrained tensors"
    # An average is written after the update before, and running statistics in this forward pass.
    is_earlier = is_end or (number > pair.first_step and not kinds <= {"buffer", "state"})
    parting = Parting(number - is_earlier, "state", f"the same gradients leave other {what}")
    _about(parting, "value", found).agrees = ["the trained weights", "the gradients"]
    record, first = pair.b.of_rank(parting.rank or 0), parting.parameters[:1]
    taps = (tap for step in record.sketches.values() for tap in step.taps)
    calls = (tap.site for tap in taps if record.modules[tap.module].name == parting.module)
    writes = (e for e in record.events if isinstance(e, Write))
    sites = (e.site for e in writes if any(record.params[p].name in first for p in e.params))
    parting.site, parting.label = next(sites, None), "writes to them"
    if kinds == {"copies"}:
        parting.site, parting.label = (
            record.sketches[number - pair.first_step].copied_at,
            "makes them",
        )
    elif parting.site is None:
        parting.site, parting.label = next(calls, None), "calls the module that holds them"
    parting.seen[0] += ", as the training ends" if is_end else ""
    parting.help = "compare what writes them: a momentum or a decay, and how often it runs"
    if kinds == {"buffer"}:
        parting.help += ". A checkpoint's second forward pass updates running statistics again"
    return parting


def update(
    number: int, found: Gaps | None, factor: float | None, frame: Frame, pair: Pair
) -> Parting:
    """Without `found`, only the optimizers' settings could still be compared."""
    parting = Parting(number, "update", "the optimizers have different settings")
    if found is not None:
        _about(parting, "update", found).module = None
        parting.message = "the same gradients give different weights"
        parting.agrees = ["the gradients"]
    record, first = pair.b.of_rank(parting.rank or 0), parting.parameters[:1]
    steps = (e for e in record.events if isinstance(e, Step) and e.step == number - pair.first_step)
    sites = (e.site for e in steps if any(record.params[p].name in first for p in e.params))
    parting.site, parting.label = next(sites, None if parting.rank else frame.update), "B's update"
    parting.wants_a_look = parting.site is None
    if factor is not None:
        parting.seen.append(f"B's update is {_times(factor)} times A's")
    causes = [
        f"`{name}` is {_numbers(ours)} in A and {_numbers(theirs)} in B"
        for name, (ours, theirs) in pair.settings_apart(number).items()
    ]
    ours, theirs = (
        sorted({o.type for o in r.optimizers.values()}) for r in (pair.a.record, record)
    )
    if ours and theirs and ours != theirs:
        causes.insert(0, f"A steps with {listing(ours)}, and B with {listing(theirs)}")
    parting.seen += causes
    parting.help = "compare the optimizers: learning rate, schedule, weight decay and loaded state"
    if causes:
        parting.help = "give the optimizers the same settings in every step"
    return parting


def _times(factor: float) -> str:
    return f"{factor:.4g}" if abs(factor - 1) > 1e-3 else f"{factor:.9g}"


def _numbers(values: tuple[float, ...]) -> str:
    return listing([f"{value:.8g}" for value in values])


def gradients(parting: Parting, found: Gaps, pair: Pair, by_norms: bool) -> None:
    """Add the size of the difference, and its usual cause, to what the locator found."""
    if parting.factor is not None:
        cause = f", as {parting.message}" if parting.cause else ""
        parting.message = f"B's gradient is {_times(parting.factor)} times A's{cause}"
        if not cause or _factor_of_split(parting.factor, pair, parting.step):
            parting.help = _cause_of_factor(parting.factor, pair, parting.step)
        parting.agrees.append("the gradient's direction")
    elif found.beyond.any():
        parting.seen.append(spread("gradient", found))
    if not by_norms:
        parting.agrees.insert(0, "the weights")
    for label, record, step in _sides(pair, parting.step):
        events = [event for event in record.events if event.step <= step]
        if skipped := sum(isinstance(e, Step) and e.skipped == "overflow" for e in events):
            updates = counted(skipped, "update")
            parting.seen.append(f"{label}'s scaler had skipped {updates} by then")


def spread(what: str, found: Gaps) -> str:
    """How many rows differ in `what`, and the one that is furthest apart."""
    rows, compared = found.furthest_first(), found.compared()
    row, worst = rows[0], compared[rows[0]]
    amount = f"off by {share(worst.seen)}" if worst.seen < math.inf else "finite in one run only"
    amount += f", where rounding explains {share(worst.allowed)}"
    if row.kind not in ("param", "buffer"):
        return f"the {what} of {row.name}, taken together, is {amount}"
    count, among = len({r.name for r in rows}), len({r.name for r in compared if r.in_a})
    noun, verb = (
        "untrained tensor" if what == "value" else "parameter",
        "differ" + "s" * (count == 1),
    )
    rank = f" on rank {row.rank}" if row.rank else ""
    return f"{count} of {counted(among, noun)} {verb} in the {what}; `{row.name}`{rank} is {amount}"


def _sides(pair: Pair, step: int) -> list[tuple[str, Record, int]]:
    return [("A", pair.a.record, step), ("B", pair.b.record, step - pair.first_step)]


def _factor_of_split(factor: float, pair: Pair, step: int) -> str | None:
    def near(number: float) -> bool:
        return number != 1 and math.isclose(factor, number, rel_tol=0.02)

    sides = _sides(pair, step)
    passes = [
        sum(isinstance(e, Backward) and e.step == own for e in record.events) or 1
        for _, record, own in sides
    ]
    ranks = [record.world_size for _, record, _ in sides]
    for counts, noun, many, few in (
        (passes, "backward passes a step", "is not divided by", "is divided once too often by"),
        (ranks, "ranks", "is summed, not averaged, over", "is divided once too often by"),
    ):
        label, more = ("B", 1) if counts[1] > counts[0] else ("A", 0)
        quotient = counts[1] / counts[0]
        if near(quotient) or near(1 / quotient):
            fault = many if near(quotient) else few
            return f"usually the gradient in {label} {fault} its {counts[more]} {noun}"
    return None


def _cause_of_factor(factor: float, pair: Pair, step: int) -> str:
    if cause := _factor_of_split(factor, pair, step):
        return cause
    for label, record, own in _sides(pair, step):
        for event in (event for event in record.events if event.step == own):
            if isinstance(event, Step) and event.scaled:
                return f"{label} steps on gradients that still carry the scaler's factor"
            if isinstance(event, Clip) and event.by == "norm" and event.measured > event.limit:
                return (
                    f"{label} clips this step's gradient: compare the limits, and when they apply"
                )
    if factor < 0:
        return "usually the loss has the other sign"
    return "usually one loss is a sum where the other is a mean, or has another weight or divisor"
