"""Produces `Step` events, for an optimizer, an engine or a hand-written update alike."""

import sys
from types import FrameType
from typing import Any

from gradlab._capture import hooks
from gradlab._capture.context import Context
from gradlab._capture.patches import Around
from gradlab._capture.sampling.thinning import drop_unused_nodes
from gradlab._capture.state.graph import Generation
from gradlab._capture.state.registry import Held
from gradlab._capture.torch_internals import STEP_WRAPPER
from gradlab._capture.training import gradients
from gradlab._trace.events import Step


def record_update(
    context: Context, optimizer: Any, held: Held, event: Step, has_closure: bool = False
) -> Around:
    """Complete and emit the event, around the step that it stands for."""
    loop = context.thread.loop
    context.update_names()
    event.site, event.optimizer, event.params = context.sites.here(), held.key, held.ids
    loop.counter.stop_before(event)
    if loop.sampling.traced:
        context.registry.settle_modes()
    update = hooks.Update(
        event, optimizer, held.params, held.key not in loop.optimizers, has_closure
    )
    loop.optimizers[held.key] = held.ids
    begun = hooks.begin(context.hooks.on_step[loop.sampling.traced], update)
    yield
    event.grads = gradients.measure(context, held.params)
    count_update(context, event)
    hooks.finish(begun)


def count_update(context: Context, event: Step) -> None:
    context.emit(event)
    if event.effective:
        context.thread.loop.counter.count(event)


def after_update(context: Context, by_hand: bool = False) -> None:
    """If the update ended an iteration, choose the next one's depth, and report progress."""
    loop = context.thread.loop
    steps, was_traced = loop.counter.steps, loop.sampling.traced
    if loop.generation.step != steps:
        loop.generation = Generation(context, steps)
    # An iteration that fewer optimizers joined is seen to be over only when the next begins.
    if not (loop.counter.step_is_complete() or steps > loop.sampled_steps + 1):
        return
    # With several loops, some nodes may be another's that it has yet to use.
    if was_traced and len(context.loops.all) == 1:
        drop_unused_nodes(context.record, loop.step_began)
    loop.sampled_steps, loop.step_began = steps, context.registry.clock.now
    loop.sampling.after_step(steps, by_hand)
    if len(context.loops.all) == 1:
        context.folder.after_step(loop.sampling, steps)
    context.mode.follow_depth()
    if context.options.on_progress is not None:
        context.options.on_progress(context.record, was_traced and not loop.sampling.traced)


def steps_on_the_stack() -> int:
    """How many calls of an optimizer's `step` this thread is inside."""
    count = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        count += frame.f_code is STEP_WRAPPER
        frame = frame.f_back
    return count
