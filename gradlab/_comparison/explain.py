"""Words for a difference in the weights, the gradients or the update, and its usual causes."""

import math

from gradlab._comparison.result import Difference, DiffResult, Parting, share
from gradlab._comparison.runs import Frame, Run
from gradlab._comparison.tolerance import furthest_first
from gradlab._support.wording import counted
from gradlab._trace.events import Clip, Step, Write


def weights(number: int, gaps: dict[str, Difference], b: Run) -> Parting:
    """The weights differ as step `number` begins."""
    names = furthest_first(gaps.items())
    first = next(name for name in gaps if name in names)
    parting = Parting(max(0, number - 1), "update" if number else "weights", parameters=names)
    parting.module, parting.seen = first.rpartition(".")[0] or None, [_spread("weights", gaps)]
    if number:
        parting.message = "the weights change differently after the optimizer's step"
        writes = (e for e in b.record.events if isinstance(e, Write) and e.step == number)
        parting.site, parting.label = next((e.site for e in writes), None), "writes to weights"
        parting.help = "look for a clamp, an average or a reload between two steps"
        parting.agrees = ["the gradients", "the optimizer's update"]
    else:
        info = b.params[first]
        parting.message = "the runs start from different weights"
        parting.site = info.created if info.initialized is None else info.initialized
        parting.label = f"sets `{first}`"
        parting.help = "use the same seed or checkpoint, and build the modules in the same order"
    return parting


def update(
    number: int, gaps: dict[str, Difference], factor: float | None, frame: Frame, b: Run
) -> Parting:
    parting = Parting(number, "update", "the same gradients give different weights")
    parting.parameters, parting.seen = furthest_first(gaps.items()), [_spread("update", gaps)]
    steps = (e for e in b.record.events if isinstance(e, Step) and e.step == number)
    first = parting.parameters[0]
    sites = (e.site for e in steps if any(b.record.params[p].name == first for p in e.params))
    parting.site, parting.label = next(sites, frame.update), "B's update"
    parting.agrees = ["the gradients"]
    parting.help = "compare the optimizers: learning rate, schedule, weight decay and loaded state"
    if factor is not None:
        parting.seen.append(f"B's update is {factor:.4g} times A's")
        parting.help = "compare the learning rates and their schedules"
    return parting


def gradients(parting: Parting, a: Run, b: Run, result: DiffResult) -> None:
    """Add the size of the difference, and its usual cause, to what the locator found."""
    step = parting.step
    if parting.factor is not None:
        parting.message = f"B's gradient is {parting.factor:.4g} times A's"
        parting.help = _cause_of_factor(parting.factor, a, b, step)
        parting.agrees.append("the gradient's direction")
    elif parting.parameters:
        parting.seen.append(_spread("gradient", result.gaps[step]))
    if not result.by_norms:
        parting.agrees.insert(0, "the weights")
    for label, run in (("A", a), ("B", b)):
        events = [event for event in run.record.events if event.step <= step]
        if skipped := sum(isinstance(e, Step) and e.skipped == "overflow" for e in events):
            updates = counted(skipped, "update")
            parting.seen.append(f"{label}'s scaler had skipped {updates} by then")


def _spread(what: str, gaps: dict[str, Difference]) -> str:
    names = furthest_first(gaps.items())
    worst = gaps[names[0]]
    amount = f"off by {share(worst.seen)}" if worst.seen < math.inf else "finite in one run only"
    verb = "differs" if len(names) == 1 else "differ"
    return (
        f"{len(names)} of {counted(len(gaps), 'parameter')} {verb} in the {what};"
        f" `{names[0]}` is {amount}, where rounding explains {share(worst.allowed)}"
    )


def _cause_of_factor(factor: float, a: Run, b: Run, step: int) -> str:
    def near(number: float) -> bool:
        return number != 1 and math.isclose(factor, number, rel_tol=0.02)

    passes = [run.passes_in(step) or 1 for run in (a, b)]
    ranks = [run.record.world_size for run in (a, b)]
    for counts, noun, many, few in (
        (passes, "backward passes a step", "is not divided by", "is divided once too often by"),
        (ranks, "ranks", "is summed, not averaged, over", "is divided once too often by"),
    ):
        label, more = ("B", 1) if counts[1] > counts[0] else ("A", 0)
        quotient = counts[1] / counts[0]
        if near(quotient) or near(1 / quotient):
            fault = many if near(quotient) else few
            return f"usually the gradient in {label} {fault} its {counts[more]} {noun}"
    for label, run in (("A", a), ("B", b)):
        for event in (event for event in run.record.events if event.step == step):
            if isinstance(event, Step) and event.scaled:
                return f"{label} steps on gradients that still carry the scaler's factor"
            if isinstance(event, Clip) and event.by == "norm" and event.measured > event.limit:
                return (
                    f"{label} clips this step's gradient: compare the limits, and when they apply"
                )
    if factor < 0:
        return "usually the loss has the other sign"
    return "usually one loss is a sum where the other is a mean, or has another weight or divisor"
