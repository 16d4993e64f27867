"""The object that makes an update by hand, such as the optimizer of fastai or Keras."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlab._capture.context import Observer
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import number
from gradlab._capture.source.attributes import stored
from gradlab._capture.source.namespace import arguments, is_a
from gradlab._capture.state.calls import Call, works_in_place
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.events import Step
from gradlab._trace.model import ParamId
from gradlab._trace.progress import UPDATERS

_RATES = ("lr", "learning_rate", "_lr", "_learning_rate")


@dataclass(eq=False)
class _Updater:
    """An object whose method wrote the weights."""

    name: str  # of its class
    rates: list[float] | None = None  # for the update that is under way
    sets_late: bool = False  # its rate was seen to change between the pass and the update


class _Writes:
    """The names of the calls that can write weights."""

    def __contains__(self, name: object) -> bool:
        return name == "data" or works_in_place(name)


class Updaters(Observer):
    """Stores the rates of each such class in the `evidence` of an update by hand, by its name.

    The object is found on the stack when a traced call writes weights. A steady step's update is
    noticed only when the next step has begun, so its rate is read at its backward pass.

    It is no `Adapter`, since its `after_call` has to follow the tracer's, which notes the write.
    """

    may_be_skipped = True  # the step log takes no update by hand
    calls = _Writes()
    events = (Step,)

    def install(self, module: Any) -> None:
        self._known: WeakTable[_Updater] = WeakTable()
        self._of: dict[ParamId, _Updater] = {}
        self._loop_objects: set[int] | None = None  # their methods led to the last traced pass
        self._writes = 0  # how many of the loop's have been looked at

    def on_backward(self, backward: BackwardPass) -> None:
        context = self.context
        if context.traced:
            self._loop_objects = {*map(id, self._owners(sys._getframe()))}
            self._writes = len(context.thread.loop.edits.weights_written)
        for owner, updater in self._known.items() if self._known else ():
            updater.rates = None if updater.sets_late else self._rates(owner)

    def after_call(self, call: Call) -> None:
        edits = self.context.thread.loop.edits
        if not edits.grads_read:  # so it is no update, or not yet
            return
        written = edits.weights_written
        new, self._writes = len(written) - self._writes, len(written)
        if new <= 0 or self._loop_objects is None:
            return
        if (owner := self._writer(call.caller or sys._getframe())) is None:
            for param in islice(reversed(written), new):
                self._of.pop(param, None)
            return
        rates, updater = self._rates(owner), self._known.get(owner)
        if updater is None:
            updater = self._known.set(owner, _Updater(type(owner).__name__, rates))
        updater.sets_late |= rates != updater.rates
        updater.rates = rates
        self._of |= dict.fromkeys(islice(reversed(written), new), updater)

    def on_event(self, event: Step) -> None:
        """An update by hand comes here as soon as its step has ended."""
        if event.optimizer is not None:
            return
        updaters = {self._of.get(param) for param in event.params}
        if None in updaters:
            return
        found = event.evidence[UPDATERS] = {}
        for owner, updater in self._known.items():
            if updater in updaters and updater.rates is None:
                updater.rates = self._rates(owner)
        for updater in sorted(filter(None, updaters), key=lambda updater: updater.name):
            found.setdefault(updater.name, []).extend(updater.rates or ())

    def _writer(self, frame: FrameType | None) -> object:
        """The innermost object with a rate, or else the outermost. The loop's own do not count."""
        outermost = None
        for owner in self._owners(frame):
            if id(owner) in (self._loop_objects or ()) or is_a(owner, Optimizer):
                break
            if type(owner).__weakrefoffset__ and not is_a(owner, (nn.Module, Tensor)):
                if self._rates(owner):
                    return owner
                outermost = owner
        return outermost

    def _owners(self, frame: FrameType | None) -> Iterator[object]:
        """The `self` of each running method of the user's or a library's, innermost first."""
        sites = self.context.sites
        while frame is not None:
            code = frame.f_code
            if code.co_argcount and (sites.is_users(code) or sites.in_library(frame)):
                owner = next(iter(arguments(frame)), None)
                if any(code.co_name in vars(kind) for kind in type(owner).__mro__):
                    yield owner
            frame = frame.f_back

    def _rates(self, owner: object) -> list[float]:
        """Empty unless all of them can be read without running the user's code, or a new sync."""
        groups = stored(owner, "param_groups")
        if type(groups) is list and all(type(group) is dict for group in groups):
            held = [group.get("lr") for group in groups]
        else:
            own = _attributes(owner)
            held = [own[name] for name in _RATES if name in own][:1]
        rates = [self._number(value) for value in held]
        return [] if None in rates else [rate for rate in rates if rate is not None]

    def _number(self, value: object) -> float | None:
        """Of a number, a tensor, or a variable that wraps one tensor."""
        if not is_a(value, (int, float, Tensor)):
            tensors = [part for part in _attributes(value).values() if is_a(part, Tensor)]
            if len(tensors) != 1 or callable(value):  # such as a schedule
                return None
            value = tensors[0]
        waits = isinstance(value, Tensor) and not value.is_cpu
        return None if waits and not self.context.thread.loop.sampling.measured else number(value)


def _attributes(value: object) -> dict[str, Any]:
    return vars(value) if type(value).__dictoffset__ else {}
