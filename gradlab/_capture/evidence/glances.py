"""Has the start of each evaluation looked at, also between steady steps."""

import os
import sys
import weakref
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradlab._capture.context import Observer
from gradlab._capture.patches import PatchedCall
from gradlab._capture.state.graph import Generation
from gradlab._capture.torch_internals import CLIPPING_FILE, FOLDER, running_backward_id

_NOT_CALLERS = (FOLDER, os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)
_ENOUGH_TO_PILE_UP = 6
_Place = tuple[int, int]


class Glances(Observer):
    """Begins a glance the first time that a line calls `eval()`, or turns grad off.

    While the graphs of all its earlier evaluations stay alive, a line's next few are traced.
    `Module.train` is left alone: it calls itself for every child, and trainers call it every step.
    """

    def install(self, module: Any) -> None:
        self._places: dict[_Place, CodeType] = {}  # the code keeps its id taken
        self._evaluations: dict[_Place, list[weakref.ref[Generation]]] = defaultdict(list)
        patches = self.context.patches
        patches.around(nn.Module, "eval", self._evaluate, keeps_log=True)
        for block in (torch.no_grad, torch.inference_mode):
            patches.around(block, "__enter__", self._begin, shortcut=self._is_known)

    def _is_known(self, args: Any, kwargs: Any) -> bool:
        frame = _caller()
        return frame is None or _place(frame) in self._places

    def _begin(self, call: PatchedCall) -> None:
        if (frame := _caller()) is not None and _place(frame) not in self._places:
            self._glance(frame)

    def _evaluate(self, call: PatchedCall) -> None:
        if (frame := _caller()) is None:
            return
        loop, earlier = self.context.thread.loop, self._evaluations[_place(frame)]
        if len(earlier) == _ENOUGH_TO_PILE_UP or any(graphs() is None for graphs in earlier):
            return
        if not earlier:
            self._glance(frame)
        elif earlier[-1]() is loop.generation:
            return
        elif self._is_between_steady_steps():
            loop.sampling.trace_now(loop.counter.steps, 1)
            self.context.mode.follow_depth()
        earlier.append(weakref.ref(loop.generation))

    def _glance(self, frame: FrameType) -> None:
        self._places[_place(frame)] = frame.f_code
        if self._is_between_steady_steps():
            self.context.thread.loop.sampling.glance()
            self.context.mode.follow_depth()

    def _is_between_steady_steps(self) -> bool:
        self.context.log.close()
        loop = self.context.thread.loop
        return not loop.sampling.traced and loop.open_step is None and running_backward_id() == -1


def _caller() -> FrameType | None:
    """The frame outside torch that makes the observed call."""
    frame: FrameType | None = sys._getframe(5)
    while frame is not None and (file := frame.f_code.co_filename).startswith(_NOT_CALLERS):
        frame = None if file == CLIPPING_FILE else frame.f_back
    return frame


def _place(frame: FrameType) -> _Place:
    return id(frame.f_code), frame.f_lasti
