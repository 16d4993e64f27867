from collections import defaultdict
from collections.abc import Iterator

from gradlab._rules.rule import Rule
from gradlab._rules.run import Run, related
from gradlab._trace.findings import Finding, NotChecked
from gradlab._trace.model import ParamId
from gradlab._trace.wording import counted


def check(run: Run) -> Iterator[Finding | NotChecked]:
    if not run.updates:
        yield NotChecked(RULE.name, "no optimizer stepped")
    elif run.record.stopped_early and run.record.steps < 2:
        yield NotChecked(RULE.name, "the run ended before its second step")
    idle = {param for param in run.starved if _awaits_its_turn(run, param)}
    if idle:
        reason = f"{run.names(idle)} never ran, but its siblings take turns and so may it"
        yield NotChecked(RULE.name, reason)
    groups = defaultdict(list)
    for param in sorted(run.starved - idle):
        groups[run.line(run.own_line(param))].append(param)
    for params in groups.values():
        yield _finding(run, params)


def without_backward(run: Run) -> Iterator[Finding]:
    """For a run that steps again and again, and never computes a gradient."""
    if len(run.updates) > 2 and not run.history and not any(step.moved for step in run.updates):
        step = run.updates[0]
        yield Finding(
            rule=RULE.name,
            message=f"{run.updater(step)} steps, but no backward pass ever runs",
            help="call `loss.backward()`, with its parentheses, before the step",
            site=step.site,
            label="has no gradient to apply",
            params=step.params,
            evidence=(f"every `.grad` is None in all {counted(run.record.steps, 'step')}",),
        )


def _awaits_its_turn(run: Run, param: ParamId) -> bool:
    """Whether it sits in a list of branches, like experts, of which each pass uses only some."""
    for module in run.lineage(run.record.params[param].module):
        if run.record.modules[module].type in ("ModuleList", "ModuleDict"):
            siblings = run.contents[module]
            patterns = {frozenset(siblings.intersection(b.reached)) for b in run.backwards}
            if len(patterns - {frozenset()}) > 1:
                return True
    return False


def _finding(run: Run, params: list[ParamId]) -> Finding:
    record = run.record
    use = run.first_use(params)
    step = next(step for step in run.updates if params[0] in step.params)
    site = run.own_line(params[0])
    return Finding(
        rule=RULE.name,
        message=f"no loss depends on {run.names(params)}",
        help=("add its output to the loss" if use else "use it in the forward pass")
        + "; if it is not needed, remove it, or freeze it with `requires_grad_(False)`",
        site=step.site if site is None else site,
        label="never gets a gradient",
        related=related(
            (use.site if use else None, "runs here, but no backward pass sees the result"),
            (step.site, f"{run.updater(step)} has nothing to apply to it"),
        ),
        params=tuple(params),
        evidence=(
            f"`.grad` of {run.counted(params)} is None in all {counted(record.steps, 'step')}",
        ),
    )


RULE = Rule(
    name="no-gradient",
    summary="an optimizer's parameter takes no part in any loss",
    severity="warning",
    cause="""\
An optimizer skips every parameter whose `.grad` is None, without a word. A layer that `forward` \
never calls, or whose output never joins a loss, keeps its random weights for the whole run, and \
is saved with the trained ones.""",
    wrong_fixes=(
        "Adding `0 * layer.weight.sum()` to the loss. The layer gets a gradient of zero, and "
        "still learns nothing.",
    ),
    quiet_on="Frozen parameters, ones that your code sets itself, and branches that are used on "
    "some steps. A branch that first runs after the watched steps looks unused.",
    check=check,
    consequence_of=("graph-cut", "not-optimized", "ddp-unused-parameter"),
)
