from collections import Counter
from collections.abc import Iterator

from gradlab._analysis.facts import HALF_PRECISION, grouped
from gradlab._rules import ENOUGH_STEPS, DescribedRun, Finding, NotChecked, Rule, related

_STUCK = 10  # a tensor is stuck if it changes in fewer than one of this many steps


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    record = run.record
    asked = Counter(
        use.param
        for use in run.ledger.applications
        if record.params[use.param].dtype in HALF_PRECISION
        and use.finite
        and not use.zero
        and use.step.measured
        and use.param not in use.step.paused
    )
    moved = Counter(param for step in run.updates for param in step.moved)
    stuck = [param for param in sorted(asked) if _STUCK * moved[param] < asked[param]]
    if stuck and max(asked[param] for param in stuck) < ENOUGH_STEPS:
        yield NotChecked(RULE.name, f"it takes {ENOUGH_STEPS} steps to tell")
    lasting = (param for param in stuck if asked[param] >= ENOUGH_STEPS)
    for dtype, params in grouped(lasting, lambda param: record.params[param].dtype).items():
        info = record.params[params[0]]
        step = run.updates_of[params[0]][0]
        places = related(
            (info.cast, f"casts the weights to {dtype}"),
            (info.created if info.cast is None else None, f"these weights are in {dtype}"),
            (step.site, "adds less than the gap to the next number"),
        )
        yield Finding(
            message=f"updates to {run.names(params)} round away in {dtype}",
            help="keep the weights in float32 and compute under `torch.autocast`, or keep float32"
            " master weights",
            site=places[0].site if places else None,
            label=places[0].label if places else "",
            related=places[1:],
            params=tuple(params),
            evidence=(
                f"`{info.name}` had a gradient in {asked[params[0]]} steps, and changed in"
                f" {moved[params[0]]}",
            ),
        )


RULE = Rule(
    name="update-underflow",
    summary="a tensor's updates round away in half precision",
    severity="warning",
    cause="""\
Near 1.0, neighbouring bfloat16 numbers are up to 0.008 apart, and float16 ones 0.001. An update \
of less than half that gap rounds back to the old weight, every step. Normalization weights start \
at 1.0, so they are the first to freeze, while smaller weights go on learning.""",
    wrong_fixes=("A learning rate large enough to cross the gap. The other weights then diverge.",),
    quiet_on="Float32 weights under autocast, and groups with a learning rate of zero. A tensor in "
    "which some elements still move is not reported.",
    check=check,
    needs=("order", "gradients", "weight_changes", "learning_rates"),
    consequence_of=("scaler-misuse", "non-finite"),
)
