"""The moments at which evidence is taken and adapters have their say, and what each is shown."""

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct
from torch import Tensor, nn

from gradlab._capture.patches import Around
from gradlab._capture.state.calls import Call
from gradlab._capture.state.feeds import Fetched
from gradlab._capture.state.graph import AutogradNode, live_nodes
from gradlab._capture.state.marks import Marks, Operand
from gradlab._capture.state.registry import Live
from gradlab._trace.events import Backward, Event, Step
from gradlab._trace.model import Node, SiteId
from gradlab._trace.stages import Targets

COMPILED_STEP = "the weights before a compiled optimizer step"  # what is missed if it `is_over`


class BackwardPass(Struct, dict=True):
    """A backward pass in progress. Hooks complete `event`.

    Its numbers (`value`, `scale` and `grads`) are in by the yield, except in a steady step on a
    device. There, an action given to `readings.then` finds them.
    """

    event: Backward
    roots: Sequence[Any]  # tensors, or gradient edges
    seeds: Sequence[Any]
    tops: list[AutogradNode]  # the roots' nodes; None for a root that has no graph
    checks_edges: bool = False  # it could tell where a gradient became zero or not finite

    @functools.cached_property
    def nodes(self) -> list[AutogradNode]:
        """Every operation behind the roots. The graph is walked once, if a hook asks."""
        return [*live_nodes(self.tops)]


class Update(Struct):
    """An optimizer step in progress. Hooks complete `event`; it has its number by the yield."""

    event: Step
    optimizer: Any
    params: list[Live]
    first: bool  # the optimizer has not stepped before
    has_closure: bool = False  # so the gradients are yet to come
    is_over: bool = False  # it ran compiled, and the weights and the state are already new


class Output(Struct):
    """A tensor that a traced torch call has just made or written.

    When the same call comes again with like operands, the node and the marks are copied, and the
    hooks are not asked. A hook that needs to see each such call turns `repeatable` off.
    """

    tensor: Tensor
    marks: Marks  # after an in-place call, still as they were before it
    node: Node | None  # None if it has no graph
    call: Call
    operands: list[Operand]
    site: SiteId | None
    in_place: bool
    repeatable: bool = True


class ModelCall(Struct):
    """A call of a model that has just begun, traced or in a glance."""

    module: nn.Module
    form: int  # its copies have the same
    frame: FrameType  # to read its arguments from
    site: SiteId | None


class Peak(Struct, frozen=True):
    """A key whose step is worth keeping whenever `value` is the highest so far."""

    key: Hashable
    value: float


class KeepOnly(NamedTuple):
    """A key whose first steps are kept like any other's, but have no steps traced after them."""

    key: Hashable


class Individual(tuple[Hashable, ...]):
    """A key that names a part of a model or an optimizer, and says only what its event shows.

    Its step is kept like any other's, until those are gone and prove to have been like others.
    """

    __slots__ = ()


class Hooks:
    """The methods that an observer may override. All of them run under the guard."""

    traced_only: ClassVar[bool] = False  # skip `on_backward` and `on_step` in steady steps
    # The step log may leave those two out: they would do as for the last such call, or nothing.
    may_be_skipped: ClassVar[bool] = False
    calls: ClassVar[Container[str] | None] = None  # for `after_call` and `on_glance`; None: all
    events: ClassVar[tuple[type[Event], ...]] = ()  # the kinds that `on_event` is shown

    def before_call(self, call: Call) -> None:
        """A call is about to change the grad mode or erase a graph, traced or in a glance."""

    def after_call(self, call: Call) -> None:
        """A traced torch call has returned."""

    def on_glance(self, call: Call) -> None:
        """A torch call has returned in a steady step, during a glance."""

    def on_model_call(self, call: ModelCall) -> None:
        """The first layer of a model has returned. No other hook has been shown that call yet."""

    def on_target(self, target: Tensor, found: Targets) -> None:
        """A replay has found the targets of a loss that is written out by hand."""

    def on_write(self, call: Call, tensor: Tensor, site: SiteId | None) -> None:
        """A traced call changed the tensor in place."""

    def on_output(self, output: Output) -> None:
        """A traced call that is no repeat made a tensor."""

    def on_values(self, output: Output) -> None:
        """The same for repeats too, but only in steps whose values are checked."""

    def on_backward(self, backward: BackwardPass) -> Around | None:
        """Runs before each backward pass, and if it yields, after it too, even if that failed."""
        return None

    def before_logged_pass(self, top: AutogradNode) -> Hashable:
        """Stands in for a skipped `on_backward`. A pass is known only with the same answer."""
        return None

    def after_backward(self, event: Backward, given: list[Fetched], late: bool) -> None:
        """A pass has its numbers. If they come `late`, the batches `given` are gone or reused."""

    def on_step(self, update: Update) -> Around | None:
        """Runs before each optimizer step, and if it yields, after it too."""
        return None

    def on_event(self, event: Any) -> Iterable[Hashable] | None:
        """The event is complete, perhaps some steps after it happened, and is not yet thinned.

        It may give keys: coarse facts about the event. The first few steps with each are kept.
        """
        return None

    def before_stop(self) -> None:
        """The last chance to emit an event."""


class HookTable:
    """For each moment, the methods of the installed observers that override it, in order."""

    def __init__(self) -> None:
        self._observers: list[Hooks] = []
        self.on_event: dict[type[Event], list[Callable[[Any], Iterable[Hashable] | None]]] = {}
        self._collect()

    def add(self, hooks: Hooks, first: bool = False) -> None:
        self._observers.insert(0 if first else len(self._observers), hooks)
        for kind in hooks.events:
            self.on_event.setdefault(kind, []).append(hooks.on_event)
        self._collect()

    def _collect(self) -> None:
        self.before_call = self._of("before_call")
        self.on_write, self.on_output = self._of("on_write"), self._of("on_output")
        self.on_values, self.before_stop = self._of("on_values"), self._of("before_stop")
        # These two by the call's name.
        self.after_call = functools.cache(functools.partial(self._for_call, "after_call"))
        self.on_glance = functools.cache(functools.partial(self._for_call, "on_glance"))
        self.before_logged_pass = self._of("before_logged_pass")
        self.after_backward = self._of("after_backward")
        self.on_model_call, self.on_target = self._of("on_model_call"), self._of("on_target")
        # These two by whether the step is traced.
        self.on_backward = self._of("on_backward", steady=True), self._of("on_backward")
        self.on_step = self._of("on_step", steady=True), self._of("on_step")
        steady = (*self.on_backward[False], *self.on_step[False])
        self.may_be_skipped = all(hook.__self__.may_be_skipped for hook in steady)

    def _for_call(self, moment: str, name: str) -> list[Callable[[Call], None]]:
        hooks = self._of(moment)
        return [h for h in hooks if h.__self__.calls is None or name in h.__self__.calls]

    def _of(self, moment: str, steady: bool = False) -> list[Any]:
        return [
            getattr(observer, moment)
            for observer in self._observers
            if getattr(type(observer), moment) is not getattr(Hooks, moment)
            if not (steady and observer.traced_only)
        ]


def begin(hooks: Iterable[Callable[[Any], Around | None]], shown: object) -> list[Around]:
    """Run each hook up to its yield, and return those that have more to do."""
    return [rest for hook in hooks if (rest := hook(shown)) and next(rest, True) is None]


def finish(begun: list[Around]) -> None:
    for rest in begun:
        next(rest, None)
