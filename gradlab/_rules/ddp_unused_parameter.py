from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import cuts_of
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._rules.shared.cuts import describe_cut
from gradlab._trace.events import Backward, UnfinishedReduction
from gradlab._trace.model import ParamId, SiteId


def check(run: DescribedRun) -> Iterator[Finding]:
    for error in run.events(UnfinishedReduction)[:1]:
        expected = set(error.params)
        passes = [b for b in run.backwards if b.id < error.id and expected.intersection(b.reached)]
        if not passes:
            continue
        last = passes[-1]
        reached = {p for b in passes if b.step == last.step and not b.micro_step for p in b.reached}
        missing = sorted(expected - reached or expected.difference(last.reached))
        site, label, advice = _reason(run, error, last, missing)
        yield Finding(
            severity="error",
            message=f"DDP waits for a gradient of {run.names(missing)} that never comes",
            help=advice,
            site=error.site if site is None else site,
            label=label,
            related=related(
                (run.last_freeze(set(missing) & set(error.frozen))[0], "frozen here"),
                (last.site, "leaves it without one"),
                (error.site, "DDP raises here"),
            ),
            params=tuple(missing),
            evidence=(
                f"{run.loss(last)} did not reach {run.counted(missing)} in step {last.step}",
            ),
            step=last.step,
        )


@wording
def _reason(
    run: DescribedRun, error: UnfinishedReduction, backward: Backward, missing: list[ParamId]
) -> tuple[SiteId | None, str, str]:
    """The line to change, what to say under it, and the change."""
    record = run.record
    if not missing:
        return None, "raises here", "pass `find_unused_parameters=True`"
    if set(missing) <= set(error.frozen):
        wrapped_at = record.params[missing[0]].wrapped_at
        return wrapped_at, "wrapped while it was still trainable", "freeze it before wrapping"
    blocked = cuts_of(record, backward)
    if cut := next((record.nodes[blocked[p]] for p in missing if p in blocked), None):
        return cut.site, *describe_cut(record, cut)
    if any(param in run.passes for param in missing):
        return (
            run.own_line(missing[0]),
            "is used on some steps only",
            "wrap the model with `find_unused_parameters=True`",
        )
    return (
        run.own_line(missing[0]),
        "runs, but no loss uses its output" if run.first_use(missing) else "does not run",
        "remove it, or freeze it before wrapping; if other steps use it, pass"
        " `find_unused_parameters=True`",
    )


RULE = Rule(
    name="ddp-unused-parameter",
    summary="DDP fails because a parameter got no gradient",
    severity="error",
    cause="""\
DDP averages gradients in buckets, and a bucket waits for all its parameters. If one gets no \
gradient, the next forward raises "Expected to have finished reduction in the prior iteration", \
with indices for names. The parameter never ran, ran without reaching the loss, was cut off from \
it, or was frozen after wrapping.""",
    wrong_fixes=(
        "`find_unused_parameters=True` without looking. It is right for branches that take turns; "
        "for a forgotten or cut-off layer it hides the fault and slows every step.",
    ),
    quiet_on="Models that DDP accepts. An unused parameter in one of those is no-gradient's.",
    check=check,
    needs=("ranks",),
)
