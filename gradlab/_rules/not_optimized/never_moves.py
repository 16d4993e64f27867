"""An optimizer steps on gradients and changes no weight, as with a learning rate of zero."""

from collections.abc import Iterator

from gradlab._analysis.facts import HALF_PRECISION
from gradlab._rules import ENOUGH_STEPS, DescribedRun, Finding
from gradlab._wording import counted


def never_moves(run: DescribedRun) -> Iterator[Finding]:
    for key, optimizer in run.record.optimizers.items():
        steps = [step for step in run.updates if step.optimizer == key and step.measured]
        if len(steps) < ENOUGH_STEPS or any(step.moved for step in steps):
            continue
        applied = {a.param for a in run.ledger.applications if a.step.optimizer == key and a.finite}
        applied = {p for p in applied if run.record.params[p].dtype not in HALF_PRECISION}
        params = sorted(p for p in applied if any(not s.zero for _, s in run.history.get(p, ())))
        rates = {rate for step in steps for rate in step.evidence.get("learning_rates", [None])}
        cause = ["its learning rate was 0 in all of them"] if rates == {0} else []
        if params:
            yield Finding(
                message=f"`{optimizer.name}` steps, but never changes {run.names(params)}",
                help="check the learning rate, and any scheduler that sets it",
                site=steps[0].site if optimizer.created is None else optimizer.created,
                label="moves nothing",
                params=tuple(params),
                evidence=(
                    f"no weight changed in {counted(len(steps), 'step')} with gradients",
                    *cause,
                ),
            )
