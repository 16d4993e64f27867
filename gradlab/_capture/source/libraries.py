"""Decides which of an installed library's frames stand beside the user's own.

A library is closed, as torch is, until a call of the user's is seen to hand it the training. That
has to be known before the first forward pass ends, so it cannot wait for the first backward pass.
"""

from collections.abc import Sequence
from inspect import currentframe
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlab._capture.source.namespace import arguments, is_a, variables
from gradlab._capture.source.replicas import frames_from
from gradlab._capture.torch_internals import MODULE_CALL, no_function_modes

_MAX_ITEMS = 16
_SEARCH_DEPTH = 3


class _Call(NamedTuple):
    """A frame of a library's."""

    frame: FrameType
    package: str
    calls_a_module: bool


class TrainingLibraries:
    """The user's calls under which a library trains, and the packages that do that training."""

    def __init__(self) -> None:
        self._calls: set[tuple[CodeType, int, CodeType]] = set()
        self._packages: set[str] = set()
        self._with_optimizer: dict[CodeType, bool] = {}

    @property
    def known(self) -> int:
        """Grows whenever an earlier answer may have become wrong."""
        return len(self._calls) + len(self._packages)

    def shown(
        self, caller: FrameType, frames: Sequence[FrameType], callback: FrameType | None
    ) -> int:
        """How many of the library's `frames`, outermost first, show under the user's `caller`.

        `callback` is the user's function that they lead to, if they do not lead to gradlab.
        """
        inner = [*frames[1:], callback]
        calls = [
            _Call(frame, _package(frame), _calls_a_module(frame, below))
            for frame, below in zip(frames, inner, strict=True)
        ]
        key = (caller.f_code, caller.f_lasti, frames[0].f_code)
        if key not in self._calls:
            trains = any(map(_calls_backward, frames)) or self._runs_a_model(calls, callback)
            if not trains or _was_given_a_loss(frames[0]):  # which it would only pass on
                return 0
            self._calls.add(key)
            self._packages.add(calls[0].package)
        shown = self._without_wrappers(calls, callback)
        return len(calls) if callback else shown

    def is_training(self, frame: FrameType) -> bool:
        return _package(frame) in self._packages

    def _runs_a_model(self, calls: list[_Call], callback: FrameType | None) -> bool:
        """Whether it calls a model, or a method of one of the user's, from outside any model.

        A model's own method, such as `generate`, counts only if it has an optimizer at hand.
        """
        if any(frame.f_code is MODULE_CALL for frame in _above(calls[0].frame)):
            return False
        calls_back = callback and callback.f_code.co_name != "__init__" and _is_a_models(callback)
        first = next((index for index, call in enumerate(calls) if call.calls_a_module), None)
        if first is None and not calls_back:
            return False
        outside = calls if first is None else calls[: first + 1]
        return not _is_a_models(calls[0].frame) or any(map(self._has_an_optimizer, outside))

    def _has_an_optimizer(self, call: _Call) -> bool:
        """Each function's variables are searched once, as the search is slow."""
        code = call.frame.f_code
        if code not in self._with_optimizer:
            found = variables([call.frame], _SEARCH_DEPTH)
            self._with_optimizer[code] = any(is_a(v.value, Optimizer) for v in found)
        return self._with_optimizer[code]

    def _without_wrappers(self, calls: list[_Call], callback: FrameType | None) -> int:
        """The count up to the last frame that is in a model, or in a package that trains."""
        if _calls_backward(calls[-1].frame) and callback is None:
            while calls[1:] and _was_given_a_loss(calls[-1].frame):
                calls = calls[:-1]
        shown, in_model = 1, False
        for count, call in enumerate(calls, 1):
            trains = _calls_backward(call.frame) and not _was_given_a_loss(call.frame)
            if trains or (call.calls_a_module and not in_model):
                self._packages.add(call.package)
            if in_model or call.package in self._packages:
                shown = count
            in_model = call.calls_a_module or (in_model and not trains)
        return shown


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _calls_backward(frame: FrameType) -> bool:
    return "backward" in frame.f_code.co_names


def _calls_a_module(frame: FrameType, below: FrameType | None) -> bool:
    """Whether `Module.__call__` lies between the frame and the next one that is not torch's."""
    for between in _above(below or currentframe()):
        if between is frame:
            break
        if between.f_code is MODULE_CALL:
            return True
    return False


def _above(frame: FrameType | None) -> list[FrameType]:
    return frames_from(frame)[1:]


def _is_a_models(frame: FrameType) -> bool:
    first = next(iter(arguments(frame)), None)
    first = first[0] if type(first) is tuple and first else first  # a decorator's `*args`
    return is_a(first, nn.Module)


def _was_given_a_loss(frame: FrameType) -> bool:
    """Whether an argument, or an item of one, has a graph or is one real number in a tensor."""
    values = arguments(frame)
    for _ in range(2):  # as in `*args` that holds a list of losses
        for value in [*values]:
            if type(value) in (list, tuple, dict):
                items = value.values() if type(value) is dict else value
                values += islice(items, _MAX_ITEMS)
    with no_function_modes():
        return any(
            v.grad_fn is not None or (v.dim() == 0 and v.is_floating_point())
            for v in values
            if is_a(v, Tensor)
        )
