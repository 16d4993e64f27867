"""Explains one parameter's gradient, whether or not anything is wrong with it."""

import math
from pathlib import Path

from gradlab._analysis.checks import grads_at
from gradlab._analysis.routes import distinct_passes, routes
from gradlab._rules import DescribedRun
from gradlab._rules.shared.cuts import describe_cut
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._wording import counted, printable


def why(record: Record, name: str) -> str:
    """What reaches and updates the parameter or module `name`. Like parameters go together."""
    run = DescribedRun(record)
    params = record.params_called(name)
    stories: dict[tuple[str, ...], list[ParamId]] = {}
    losses = _losses(run, params)
    for param in params:
        stories.setdefault((*losses[param], _updates(run, param)), []).append(param)
    return "\n\n".join(
        "\n  ".join(map(printable, [f"{run.names(group)}: {_state(run, group)}", *story]))
        for story, group in stories.items()
    )


def _state(run: DescribedRun, params: list[ParamId]) -> str:
    if not run.backwards:
        return "no backward pass ran"
    step = max(0, run.record.steps - 1)
    try:
        grads = grads_at(run.record, 3, step)
    except LookupError:
        return "no gradient was recorded"
    held = [stats for param in params if (stats := grads.get(param)) is not None]
    if not held:
        state = "is None"
    elif not all(stats.finite for stats in held):
        state = "holds NaN or Inf"
    elif all(stats.zero for stats in held):
        state = "is all zero"
    else:
        state = f"has norm {math.hypot(*(stats.norm for stats in held)):.4g}"
    return f"`.grad` {state} after backward in step {step}"


def _losses(run: DescribedRun, params: list[ParamId]) -> dict[ParamId, list[str]]:
    record = run.record
    lines: dict[ParamId, dict[str, None]] = {param: {} for param in params}
    for backward in distinct_passes(record):
        for route in routes(record, backward):
            loss = f"`{route.term.name}`"
            for param in params:
                if not record.params[param].trainable:
                    line = "it is frozen: `requires_grad` is False"
                elif param in route.reached and param in backward.reached:
                    line = f"{loss} reaches it, at {_place(record, backward.site)}"
                elif param in route.reached:
                    line = f"{loss} leads to it, but its backward left it no gradient"
                elif param in route.cut:
                    cut = record.nodes[route.cut[param]]
                    how, _ = describe_cut(record, cut)
                    line = f"{loss} is cut off at {_place(record, cut.site)}: {how}"
                else:
                    line = f"{loss} does not depend on it"
                lines[param][line] = None
    return {param: list(found) for param, found in lines.items()}


def _updates(run: DescribedRun, param: ParamId) -> str:
    steps = [step for step in run.updates if param in step.params]
    if not steps:
        return "your code sets it" if param in run.written else "nothing updates it"
    updaters = " and ".join(dict.fromkeys(map(run.updater, steps)))
    measured = [step for step in steps if step.measured]
    moved = sum(param in step.moved for step in measured)
    noun = "traced step" if run.thinned or len(measured) < len(steps) else "step"
    return f"{updaters} moved it in {moved} of {counted(len(measured), noun)}"


def _place(record: Record, site: SiteId | None) -> str:
    if site is None:
        return "a line that was not recorded"
    info = record.sites[site]
    return f"{Path(info.file).name}:{info.line}" + (f" `{info.code}`" if info.code else "")
