"""Completes a backward pass whose hooks have applied or removed its gradients."""

from gradlab._capture.context import Context
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.loops import OpenPass
from gradlab._capture.state.graph import leaves_behind
from gradlab._capture.torch_internals import accumulation_hooks_of
from gradlab._capture.training.gradients import grad_of
from gradlab._capture.training.user_changes import catch_up


def record_what_hooks_did(context: Context, inside: OpenPass) -> None:
    loop = context.thread.loop
    loop.is_plain = False
    _include_idle_optimizers(context, inside)
    loop.counter.in_pass = True
    try:
        for action in inside.waiting:
            action()
    finally:
        loop.counter.in_pass = False
    catch_up(context, [live for live in context.loops.params(loop) if live[1] in inside.fed])


def _include_idle_optimizers(context: Context, inside: OpenPass) -> None:
    """Those that one line built, one for each parameter, stand for a single optimizer.

    That would have been asked to step also the parameters which the pass did not reach.
    """
    known = context.record.optimizers
    steps = {step.optimizer: step for step in inside.steps if step.optimizer is not None}
    last = {known[key].created: step for key, step in steps.items()}
    with_gradient = {tracked.id for _, tracked in context.loops.holders(context.thread.loop)}
    for _, key in context.registry.optimizers.items():
        info = known[key]
        step = None if info.created is None or key in steps else last.get(info.created)
        if step is not None and with_gradient.isdisjoint(info.params):
            step.params += info.params


def note_removed_gradients(context: Context, backward: BackwardPass) -> None:
    """A hook that applies a gradient by hand and then removes it leaves nothing to see."""
    event, registry = backward.event, context.registry
    reached, params = set(event.reached), context.loops.params(context.thread.loop)
    hooked = {
        tracked.id
        for weight, tracked in params
        if tracked.id not in reached and not tracked.sharded
        if accumulation_hooks_of(weight) and grad_of(weight) is None
    }
    if not hooked:
        return
    behind = (registry.find(leaf.variable) for leaf in leaves_behind(backward.tops))
    if removed := hooked.intersection(t.id for t in behind if t is not None):
        event.reached += tuple(sorted(removed))
        for evidence in ("gradients", "order"):
            context.miss(evidence, "gradients that a hook removes inside backward", event.site)
