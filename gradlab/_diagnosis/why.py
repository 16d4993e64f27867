"""Explains one parameter's gradient, whether or not anything is wrong with it."""

import math
from pathlib import Path

from gradlab._analysis.checks import grads_at
from gradlab._analysis.memo import reading
from gradlab._analysis.reach import LEFT_NOTHING, Reach
from gradlab._analysis.routes import routes_of
from gradlab._rules import DescribedRun
from gradlab._rules.shared.cuts import describe_cut
from gradlab._support.wording import counted, printable
from gradlab._trace.model import NodeId, ParamId, SiteId, Stats
from gradlab._trace.record import Record


@reading()
def why(record: Record, target: str | list[ParamId]) -> str:
    """What reaches and updates these parameters, or those of a name. Like ones go together."""
    run = DescribedRun(record)
    params = record.params_called(target) if isinstance(target, str) else target
    stories: dict[tuple[str, ...], list[ParamId]] = {}
    reaches = routes_of(record).terms
    for param in params:
        story = (*_losses(record, reaches, param), _updates(run, param))
        stories.setdefault(story, []).append(param)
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
    return f"`.grad` {grad_state(held)} after backward in step {step}"


def grad_state(held: list[Stats]) -> str:
    """What some gradients hold together, to follow the word `.grad`."""
    if not held:
        return "is None"
    if not all(stats.finite for stats in held):
        return "holds NaN or Inf"
    if any(stats.unread for stats in held):
        return "is set, but could not be read"
    if all(stats.zero for stats in held):
        return "is all zero"
    return f"has norm {math.hypot(*(stats.norm for stats in held)):.4g}"


def _losses(record: Record, reaches: list[Reach], param: ParamId) -> list[str]:
    lines = [route_sentence(record, reach, param) for reach in reaches]
    if lines and not record.params[param].trainable:
        return ["it is frozen: `requires_grad` is False", *lines]
    return lines


def route_sentence(record: Record, reach: Reach, param: ParamId) -> str:
    loss, (status, cut, reason) = f"`{reach.name}`", reach.route(param)
    if status == "reached":
        return f"{loss} reaches it, at {place(record, next(iter(reach.passes)))}"
    if status == "cannot tell":
        return f"cannot tell whether {loss} sends it gradient: {reason}"
    if cut is not None:
        return f"{loss} is {cut_off(record, cut)}"
    if status == "frozen":
        return f"{loss} sends it no gradient, as it is frozen then"
    if reason == LEFT_NOTHING:
        return f"{loss} leads to it, but its backward left it no gradient"
    return f"{loss} sends it no gradient" if reason else f"{loss} does not depend on it"


def cut_off(record: Record, cut: NodeId) -> str:
    node = record.nodes[cut]
    return f"cut off at {place(record, node.site)}: {describe_cut(record, node)[0]}"


def _updates(run: DescribedRun, param: ParamId) -> str:
    steps = run.updates_of.get(param, [])
    if not steps:
        return "your code sets it" if param in run.written else "nothing updates it"
    updaters = " and ".join(dict.fromkeys(map(run.updater, steps)))
    measured = [step for step in steps if step.measured]
    if not measured:
        return f"{updaters} steps it, but its weights were not compared"
    moved = sum(param in step.moved for step in measured)
    noun = "traced step" if run.thinned or len(measured) < len(steps) else "step"
    return f"{updaters} moved it in {moved} of {counted(len(measured), noun)}"


def place(record: Record, site: SiteId | None) -> str:
    if site is None:
        return "a line that was not recorded"
    stack = [record.sites[key] for key in record.stack(site)]
    users = next((info for info in stack if not info.library), stack[0])
    return ", from ".join(
        f"{Path(info.file).name}:{info.line}" + (f" `{info.code}`" if info.code else "")
        for info in ([users] if users is stack[0] else [stack[0], users])
    )
