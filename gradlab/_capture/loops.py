"""The state of each training loop, and which loop the current thread works for."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType

from msgspec import Struct

from gradlab._capture.patches import Around
from gradlab._capture.sampling.novelty import Novelty
from gradlab._capture.sampling.policy import SamplingPolicy
from gradlab._capture.source.escaped_values import EscapedValues
from gradlab._capture.state.graph import Generation
from gradlab._capture.state.registry import Live, Registry, Tracked
from gradlab._capture.state.steps import StepCounter
from gradlab._capture.state.user_edits import UserEdits
from gradlab._capture.step_log import Known, StepLog
from gradlab._capture.torch_internals import STEP_WRAPPER, running_backward_id
from gradlab._trace.events import Backward, Clip, Edit, Event, Step, ZeroGrad
from gradlab._trace.model import Grads, OptimizerId, ParamId

_GRAD_TOKEN = operator.attrgetter("grad_token")
_LOGGED = (ZeroGrad, Backward, Clip, Step)
# A thread that begins the second of these after another thread's first is not taking its turn.
_NOT_IN_TURN = {(ZeroGrad, ZeroGrad), (Backward, ZeroGrad), (Backward, Backward), (Step, Step)}


class OpenStep(Struct):
    """An optimizer step that has begun, and has not been seen to end."""

    rest: Around | None  # None if it has an `entry`
    closures: frozenset[CodeType | None]  # of its callable arguments
    nested: bool = False  # it has called another optimizer's step
    entry: tuple[Known, list[bool], list[float]] | None = None  # for the step log, if it is known

    def caller(self) -> FrameType | None:
        """torch's wrapper around `step`, if this call is that step's own work and no closure's."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code not in self.closures:
            if frame.f_code is STEP_WRAPPER:
                return frame
            frame = frame.f_back
        return None


class OpenPass(Struct):
    """A backward pass that is running. Its hooks may clip, step and clear each gradient at once.

    Their events wait until the pass has made its own, so that they read as a plain loop's do.
    """

    fed: set[Tracked] = set()  # whose gradients were measured before a hook could apply them
    grads: list[Grads] = []
    steps: list[Step] = []
    waiting: list[Callable[[], object]] = []


@dataclass(slots=True)
class Loop:
    """One training loop: its step count, its depth, and what its code did since the last event.

    Most runs have one. Threads that train different parameters at once have one each, so that none
    takes another's gradients for its own.
    """

    number: int
    novelty: Novelty
    counter: StepCounter
    sampling: SamplingPolicy
    edits: UserEdits
    escapes: EscapedValues
    generation: Generation
    trainer: threading.Thread | None = None  # the last to make one of its events
    doing: type[Event] | None = None  # the kind of that event
    open_step: OpenStep | None = None  # events that come meanwhile are a closure's
    open_pass: OpenPass | None = None
    steps_in_passes: bool = False  # an optimizer has stepped inside a backward pass
    # Those that have stepped, each with the parameters that it held then.
    optimizers: dict[OptimizerId, tuple[ParamId, ...]] = field(default_factory=dict)
    # The optimizers that were seen to change gradients in their step.
    editing_optimizers: set[OptimizerId] = field(default_factory=set)
    calls: int = 0  # the events besides passes that were made at once since the last step
    is_plain: bool = True  # and whether the step log could have taken them all
    sampled_steps: int = 0  # how many the policy has been told of
    step_began: int = 0  # by the clock
    node_count: int = 0  # autograd's running count, at the last backward pass

    def abandon_step(self) -> None:
        """Forget an optimizer step that raised, and so never ran its closing hook."""
        step, self.open_step = self.open_step, None
        if step is not None and step.rest is not None:
            step.rest.close()

    def around_this_call(self) -> OpenPass | None:
        """The backward pass that has called the hook which is now running."""
        return self.open_pass if self.open_pass and running_backward_id() != -1 else None

    def after_pass(self, action: Callable[[], object]) -> None:
        """Run it now or, from a hook, once the pass is in the record."""
        if (open_pass := self.around_this_call()) is None:
            action()
        else:
            open_pass.waiting.append(action)

    def runs_elsewhere(self) -> bool:
        """Whether a live thread other than this one trained it last."""
        trainer = self.trainer or threading.current_thread()
        return trainer is not threading.current_thread() and trainer.is_alive()


class ThreadState(threading.local):
    """What each thread has to itself."""

    inside = False  # it began the watch, or does work that such a thread handed over
    hidden = False  # inside an engine whose adapter describes its work instead
    named_discoveries = -1  # how many of the registry's this thread has looked for names for

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    @functools.cached_property
    def thread(self) -> threading.Thread:
        """Not looked up at once, as that would make `threading` list autograd's own threads."""
        return threading.current_thread()


class Loops:
    """All the training loops of one watch. A parameter belongs to the loop that trained it last.

    Threads may take turns in one loop. If they work in it at once, `on_overlap` is called.
    """

    def __init__(
        self,
        registry: Registry,
        log: StepLog,
        new_loop: Callable[[int], Loop],
        on_overlap: Callable[[], None],
    ) -> None:
        self._registry, self._new_loop, self._on_overlap = registry, new_loop, on_overlap
        self._log = log
        self.all = [new_loop(0)]
        self.thread = ThreadState(self.all[0])

    def join(self, find_params: Callable[[], Iterable[Live]], doing: type[Event] | None) -> Loop:
        """Make this thread work for the loop that trains these parameters, which may be new.

        `doing` is the event that it is about to cause, if any.
        """
        self._log.close()
        loop, me = self.thread.loop, self.thread.thread
        if loop.trainer is not me or len(self.all) > 1:
            params = [tracked for tensor, tracked in find_params() if tensor.requires_grad]
            owners = {tracked.loop for tracked in params if tracked.loop is not None}
            if owners:
                loop = loop if loop.number in owners else self.all[min(owners)]
            elif loop.runs_elsewhere() and running_backward_id() == -1:
                self.all.append(loop := self._new_loop(len(self.all)))
                loop.trainer = me
            self.thread.loop = loop
            for tracked in params:
                tracked.loop = loop.number
            if not params or running_backward_id() != -1:  # a hook, perhaps on autograd's thread
                return loop
            for owner in map(self.all.__getitem__, owners):
                overlaps = owner.open_step or (owner.doing, doing) in _NOT_IN_TURN
                if overlaps and owner.runs_elsewhere():
                    self._on_overlap()
        loop.trainer, loop.doing = me, doing
        return loop

    def params(self, loop: Loop) -> Iterator[Live]:
        """Every live parameter that is not another loop's."""
        params = self._registry.params.items()
        if len(self.all) == 1:
            return params
        return (live for live in params if live[1].loop in (None, loop.number))

    def holders(self, loop: Loop) -> list[Live]:
        """Those of them that had a gradient when they were last looked at."""
        params = self._registry.params.items_where(_GRAD_TOKEN)
        if len(self.all) == 1:
            return params
        return [live for live in params if live[1].loop in (None, loop.number)]

    def emit(self, event: Event, logged: bool = False) -> None:
        """Give the event its time, step and loop, and append it to the record."""
        loop = self.thread.loop
        if loop.open_pass is not None and loop.around_this_call():
            loop.after_pass(functools.partial(self.emit, event, logged))
            return
        if not logged:
            self._log.close()
            self._log.ignore_call()
            event.in_closure = loop.open_step is not None
            loop.calls += type(event) is not Backward
            loop.is_plain &= type(event) in _LOGGED and not event.in_closure
        elif type(event) is not Clip:  # as `join` would have noted
            loop.doing = type(event)
        event.id, event.step, event.loop = (
            self._registry.clock.tick(),
            loop.counter.steps,
            loop.number,
        )
        self._registry.record.events.append(event)
        loop.novelty.events.append(event)
        if type(event) is Backward or type(event) is Edit:
            loop.counter.note_change(event)
