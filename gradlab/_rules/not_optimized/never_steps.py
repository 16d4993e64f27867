"""An optimizer holds parameters that get gradients, and never steps."""

from collections import defaultdict
from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, related
from gradlab._rules.not_optimized.common import NAME
from gradlab._trace.events import Step
from gradlab._trace.model import Optimizer, ParamId


def never_steps(run: DescribedRun, unchanged: set[ParamId]) -> Iterator[Finding | NotChecked]:
    """A result for each optimizer that holds some of the `unchanged`."""
    held = defaultdict(list)
    for param in sorted(unchanged & run.owners.keys()):
        held[run.owners[param]].append(param)
    for key in sorted(held):
        yield _judge(run, run.record.optimizers[key], held[key])


def _judge(run: DescribedRun, optimizer: Optimizer, params: list[ParamId]) -> Finding | NotChecked:
    cleared = {d.clear.id for d in run.ledger.discards if params[0] in d.params}
    overflowed = not all(stats.finite for _, stats in run.history.get(params[0], ()))
    if overflowed or (run.record.stopped_early and len(cleared) < 2):
        return NotChecked(NAME, f"`{optimizer.name}` had not stepped when the run ended")
    backward = run.passes[params[0]][0]
    who, site = f"`{optimizer.name}`", optimizer.created
    label = "`step()` is never called on it"
    advice = f"call `{optimizer.name}.step()` after backward"
    if any(s.skipped == "overflow" and params[0] in s.params for s in run.events(Step)):
        label = "the scaler skips each of its steps"
        advice = "every step is skipped as an overflow: find what makes the gradients so large"
    elif optimizer.engine is not None:
        who, site = "its DeepSpeed engine", optimizer.engine
        advice = (
            "step that engine. An accelerator steps only its first one, and its optimizers' `step`"
            " does nothing: put the models in one module, or give each its own accelerator and loss"
        )
    return Finding(
        message=f"gradients reach {run.names(params)}, but {who} never steps",
        help=advice,
        site=backward.site if site is None else site,
        label=label,
        related=related((backward.site, "computes gradients that nothing applies")),
        params=tuple(params),
        evidence=(f"{run.count_phrase(len(run.passes[params[0]]), 'backward pass')}, and no step",),
    )
