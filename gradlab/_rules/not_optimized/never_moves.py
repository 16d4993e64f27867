"""An optimizer steps on gradients and changes no weight, as with a learning rate of zero."""

from collections.abc import Iterator

from gradlab._analysis.facts import HALF_PRECISION
from gradlab._rules import ENOUGH_STEPS, DescribedRun, Finding, related
from gradlab._support.wording import counted


def never_moves(run: DescribedRun) -> Iterator[Finding]:
    for key, optimizer in run.record.optimizers.items():
        steps = [step for step in run.updates_by.get(key, ()) if step.measured]
        if len(steps) < ENOUGH_STEPS or any(step.moved for step in steps):
            continue
        applied = {a.param for a in run.ledger.applications if a.step.optimizer == key and a.finite}
        applied = {p for p in applied if run.record.params[p].dtype not in HALF_PRECISION}
        if all(stats.zero for p in applied for _, stats in run.history.get(p, ())):
            continue
        rates = {rate for step in steps for rate in step.evidence.get("learning_rates", [None])}
        evidence = [f"no weight changed in {counted(len(steps), 'step')} with gradients"]
        site = steps[0].site if optimizer.created is None else optimizer.created
        scheduled = rates == {0} and optimizer.paused_by is not None
        if rates == {0}:
            evidence.append("its learning rate was 0 in all of them")
        yield Finding(
            message=f"`{optimizer.name}` steps, but never changes {run.names(applied)}",
            help="make the schedule rise above 0, and step it"
            if scheduled
            else "check the learning rate, and any scheduler that sets it",
            site=optimizer.paused_by if scheduled else site,
            label="sets the learning rate to 0" if scheduled else "moves nothing",
            related=related((site, "moves nothing")) if scheduled else (),
            params=tuple(sorted(applied)),
            evidence=tuple(evidence),
        )
