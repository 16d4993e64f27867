"""Produces `Step` events, for an optimizer, an engine or a hand-written update alike."""

import sys
from functools import partial
from types import FrameType
from typing import Any

from gradlab._capture import hooks
from gradlab._capture.context import Context
from gradlab._capture.distributed.exchange import world
from gradlab._capture.loops import Loop
from gradlab._capture.patches import Around
from gradlab._capture.sampling.thinning import drop_unused_nodes
from gradlab._capture.state.graph import Generation
from gradlab._capture.state.registry import Held
from gradlab._capture.torch_internals import STEP_WRAPPER
from gradlab._capture.training import gradients
from gradlab._trace.events import Step

_MOST_CALLS = 24


def record_update(
    context: Context,
    optimizer: Any,
    held: Held,
    event: Step,
    has_closure: bool = False,
    is_over: bool = False,
) -> Around:
    """Complete and emit the event, around the step that it stands for."""
    loop = context.thread.loop
    context.update_names()
    event.site = context.sites.here() if event.site is None else event.site
    event.optimizer, event.params = held.key, held.ids
    loop.counter.stop_before(event)
    if loop.sampling.traced:
        context.registry.settle_modes()
    update = hooks.Update(
        event, optimizer, held.params, held.key not in loop.optimizers, has_closure, is_over
    )
    loop.optimizers[held.key] = held.ids
    begun = hooks.begin(context.hooks.on_step[loop.sampling.traced], update)
    yield
    # Few optimizers change a gradient. If one begins to late, the next event finds an edit.
    may_edit = has_closure or held.key in loop.editing_optimizers
    if not is_over and (may_edit or loop.sampling.measured or context.needs_numbers):
        event.grads = gradients.measure(context, held.params)
        if event.grads and held.key not in loop.editing_optimizers:
            loop.editing_optimizers.add(held.key)
            context.log.forget()
    loop.after_pass(partial(count_update, context, event))
    loop.after_pass(partial(hooks.finish, begun))


def note_held(loop: Loop, held: Held) -> None:
    """Its parameters are now stepped by an optimizer of this loop."""
    if loop.optimizers.get(held.key) is not held.ids:
        for _, tracked in held.params:
            tracked.stepped, tracked.by_hand, tracked.weights = True, False, None
            tracked.loop = loop.number


def count_update(context: Context, event: Step) -> None:
    context.emit(event)
    if event.effective:
        context.thread.loop.counter.count(event)


def count_logged_update(context: Context, event: Step) -> None:
    loop = context.thread.loop
    context.emit(event, logged=True)
    loop.counter.count(event)
    if _ends_step(loop):
        loop.sampled_steps, loop.calls = loop.counter.steps, 0
        loop.sampling.after_logged_step(loop.counter.steps)


def _ends_step(loop: Loop) -> bool:
    """An iteration that fewer optimizers joined is seen to be over only when the next begins."""
    return loop.counter.step_is_complete() or loop.counter.steps > loop.sampled_steps + 1


def after_update(context: Context, by_hand: bool = False) -> None:
    """If the update ended an iteration, choose the next one's depth, and report progress."""
    loop = context.thread.loop
    steps, was_traced = loop.counter.steps, loop.sampling.traced
    if loop.generation.step != steps:
        loop.generation = Generation(context, steps)
    if not _ends_step(loop):
        return
    # With several loops, some nodes may be another's that it has yet to use.
    if was_traced and len(context.loops.all) == 1:
        drop_unused_nodes(context.record, loop.step_began)
    loop.sampled_steps, loop.step_began = steps, context.registry.clock.now
    at_once = context.needs_numbers or not context.readings.waiting  # so it costs no sync
    up_to_date = loop.sampling.after_step(steps, by_hand, at_once)
    context.mode.follow_depth()
    if up_to_date and len(context.loops.all) == 1:
        context.folder.after_step(loop.sampling, steps)
    if up_to_date and context.options.on_progress is not None:
        context.options.on_progress(context.record, was_traced and not loop.sampling.traced)
    context.log.open(_updates_that_may_wait(context, loop))
    loop.calls, loop.is_plain = 0, True


def _updates_that_may_wait(context: Context, loop: Loop) -> int:
    """The step log looks at every parameter in each call, so it is for steps of a few calls."""
    alone = len(context.loops.all) == 1 and world()[1] == 1
    plain = loop.is_plain and loop.calls <= _MOST_CALLS and context.hooks.may_be_skipped
    if not (alone and plain) or context.needs_numbers:
        return 0
    counter, limit = loop.counter, context.options.step_limit
    return loop.sampling.updates_that_may_wait(counter.steps, counter.updates_in_step, limit)


def steps_on_the_stack() -> int:
    """How many calls of an optimizer's `step` this thread is inside."""
    count = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        count += frame.f_code is STEP_WRAPPER
        frame = frame.f_back
    return count
