import math
from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, Rule

_HUGE = 1e6
_GROWTH = 1e3


def check(run: DescribedRun) -> Iterator[Finding]:
    stepped = run.stepped
    starts: dict[object, float] = {}
    for backward in run.backwards:
        norms = {
            p: s.norm
            for p, s in backward.grads.items()
            if s and s.finite and not s.unread and p in stepped
        }
        norm = math.hypot(*norms.values())
        if not norm:
            continue
        start = starts.setdefault(backward.site, norm)
        if norm > _HUGE or norm > _GROWTH * max(start, 1.0):
            growth = f", up from {start:.1e} at first" if start != norm else ""
            yield Finding(
                severity="note",
                message=f"the gradient of {run.loss(backward)} has a norm of {norm:.1e}",
                help="check the initialization and the scale of inputs and targets; if it grows"
                " step by step, lower the learning rate",
                site=backward.site,
                params=tuple(norms),
                evidence=(
                    f"in step {backward.step}{growth}; largest in"
                    f" {run.names([max(norms, key=norms.__getitem__)])}",
                ),
                step=backward.step,
            )
            return


RULE = Rule(
    name="exploding-gradient",
    summary="the gradient's norm passes a million, or grows a thousandfold",
    severity="note",
    cause="""\
Large weights multiply the gradient at each layer, and too high a learning rate makes each step \
overshoot further than the last. Either way the run is a few steps from Inf.""",
    wrong_fixes=("Clipping alone. It limits the damage, and leaves the cause.",),
    quiet_on="Gradients that are large only because a GradScaler scaled the loss.",
    check=check,
    needs=("order", "gradients"),
    consequence_of=("stale-gradient", "scaler-misuse"),
)
