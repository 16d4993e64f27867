"""Has the start of each evaluation looked at, also between steady steps."""

import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradlab._capture.context import Observer
from gradlab._capture.patches import PatchedCall
from gradlab._capture.torch_internals import CLIPPING_FILE, FOLDER, running_backward_id

_NOT_CALLERS = (FOLDER, os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)


class Glances(Observer):
    """Begins a glance the first time that a line calls `eval()`, or turns grad off.

    `Module.train` is left alone: it calls itself for every child, and trainers call it every step.
    """

    def install(self, module: Any) -> None:
        self._places: dict[tuple[int, int], CodeType] = {}  # the code keeps its id taken
        patches = self.context.patches
        patches.around(nn.Module, "eval", self._begin, keeps_log=True)
        for block in (torch.no_grad, torch.inference_mode):
            patches.around(block, "__enter__", self._begin, shortcut=self._is_known)

    def _is_known(self, args: Any, kwargs: Any) -> bool:
        return self._new_caller() is None

    def _new_caller(self) -> Any:
        """The frame outside torch that makes this call, if its line has not done so before."""
        frame: FrameType | None = sys._getframe(5)
        while frame is not None and (file := frame.f_code.co_filename).startswith(_NOT_CALLERS):
            frame = None if file == CLIPPING_FILE else frame.f_back
        is_new = frame is not None and (id(frame.f_code), frame.f_lasti) not in self._places
        return frame if is_new else None

    def _begin(self, call: PatchedCall) -> None:
        if (frame := self._new_caller()) is None:
            return
        self._places[id(frame.f_code), frame.f_lasti] = frame.f_code
        self.context.log.close()
        loop = self.context.thread.loop
        if not loop.sampling.traced and loop.open_step is None and running_backward_id() == -1:
            loop.sampling.glance()
            self.context.mode.follow_depth()
