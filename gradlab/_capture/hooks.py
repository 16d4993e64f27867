"""The moments at which evidence is taken and adapters have their say, and what each is shown."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from gradlab._capture.patches import Around
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import AutogradNode, live_nodes
from gradlab._capture.state.marks import Marks, Operand
from gradlab._capture.state.registry import Live
from gradlab._trace.events import Backward, Event, Step
from gradlab._trace.model import Node, SiteId


@dataclass
class BackwardPass:
    """A backward pass in progress. Hooks complete `event`.

    Its gradients are in by the yield, and on a device so are its `value` and `scale`.
    """

    event: Backward
    roots: Sequence[Any]  # tensors, or gradient edges
    seeds: Sequence[Any]
    tops: list[AutogradNode]  # the roots' nodes; None for a root that has no graph

    @functools.cached_property
    def nodes(self) -> list[AutogradNode]:
        """Every operation behind the roots. The graph is walked once, if a hook asks."""
        return [*live_nodes(self.tops)]


@dataclass(slots=True)
class Update:
    """An optimizer step in progress. Hooks complete `event`; it has its number by the yield."""

    event: Step
    optimizer: Any
    params: list[Live]
    first: bool  # the optimizer has not stepped before
    has_closure: bool = False  # so the gradients are yet to come


@dataclass(slots=True)
class Output:
    """A tensor that a traced torch call has just made or written."""

    tensor: Tensor
    marks: Marks  # after an in-place call, still as they were before it
    node: Node | None  # None if it has no graph
    call: Call
    operands: list[Operand]
    site: SiteId | None
    in_place: bool


@dataclass(slots=True)
class Peak:
    """A key whose step is worth keeping whenever `value` is the highest so far."""

    key: Hashable
    value: float


class Detail(NamedTuple):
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
    keys_from: ClassVar[tuple[type[Event], ...]] = ()  # the events that `keys` is shown

    def before_call(self, call: Call) -> None:
        """A call is about to change the grad mode or erase a graph, traced or in a glance."""

    def skim(self, call: Call, caller: FrameType) -> bool:
        """A traced torch call has returned. True sends it to `on_glance`, not `after_call`."""
        return False

    def after_call(self, call: Call) -> None:
        """A traced torch call has returned."""

    def on_glance(self, call: Call) -> None:
        """A torch call has returned that was skimmed, or in a steady step during a glance."""

    def on_write(self, call: Call, tensor: Tensor, site: SiteId | None) -> None:
        """A traced call changed the tensor in place."""

    def on_output(self, output: Output) -> None:
        """A traced call made a tensor."""

    def on_backward(self, backward: BackwardPass) -> Around | None:
        """Runs before each backward pass, and if it yields, after it too, even if that failed."""
        return None

    def on_step(self, update: Update) -> Around | None:
        """Runs before each optimizer step, and if it yields, after it too."""
        return None

    def before_stop(self) -> None:
        """The last chance to emit an event."""

    def keys(self, event: Any) -> Iterable[Hashable | Peak]:
        """Coarse facts about the event. The first few steps that show each one are kept."""
        return ()


class HookTable:
    """For each moment, the methods of the installed observers that override it, in order."""

    def __init__(self) -> None:
        self.before_call: list[Callable[[Call], None]] = []
        self.skim: list[Callable[[Call, FrameType], bool]] = []
        self.after_call: list[Callable[[Call], None]] = []
        self.on_glance: list[Callable[[Call], None]] = []
        self.on_write: list[Callable[[Call, Tensor, SiteId | None], None]] = []
        self.on_output: list[Callable[[Output], None]] = []
        self.before_stop: list[Callable[[], None]] = []
        # These two by depth: steady, then traced.
        self.on_backward: tuple[list[Callable[[BackwardPass], Around | None]], ...] = ([], [])
        self.on_step: tuple[list[Callable[[Update], Around | None]], ...] = ([], [])
        self.keys: dict[type[Event], list[Callable[[Any], Iterable[Hashable | Peak]]]] = {}

    def add(self, hooks: Hooks, first: bool = False) -> None:
        for moment, table in vars(self).items():
            if getattr(type(hooks), moment) is getattr(Hooks, moment):
                continue
            if isinstance(table, dict):
                lists = [table.setdefault(kind, []) for kind in hooks.keys_from]
            else:
                lists = [*table[hooks.traced_only :]] if isinstance(table, tuple) else [table]
            for methods in lists:
                methods.insert(0 if first else len(methods), getattr(hooks, moment))


def begin(hooks: Iterable[Callable[[Any], Around | None]], shown: object) -> list[Around]:
    """Run each hook up to its yield, and return those that have more to do."""
    return [rest for hook in hooks if (rest := hook(shown)) and next(rest, True) is None]


def finish(begun: list[Around]) -> None:
    for rest in begun:
        next(rest, None)
