"""Has the start of each evaluation looked at, also between steady steps."""

import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from gradlab._capture.context import Observer
from gradlab._capture.patches import PatchedCall
from gradlab._capture.torch_internals import FOLDER, running_backward_id

_NOT_CALLERS = (FOLDER, os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)


class Glances(Observer):
    """Begins a glance the first time that a line calls `eval()`, or turns grad off.

    `Module.train` is left alone: it calls itself for every child, and trainers call it every step.
    """

    def install(self, module: Any) -> None:
        self._places: dict[tuple[int, int], CodeType] = {}  # the code keeps its id taken
        self.context.patches.around(nn.Module, "eval", self._begin)
        for block in (torch.no_grad, torch.inference_mode):
            self.context.patches.around(block, "__enter__", self._begin)

    def _begin(self, call: PatchedCall) -> None:
        frame: FrameType | None = sys._getframe(4)
        while frame is not None and frame.f_code.co_filename.startswith(_NOT_CALLERS):
            frame = frame.f_back
        if frame is None or (place := (id(frame.f_code), frame.f_lasti)) in self._places:
            return
        self._places[place] = frame.f_code
        loop = self.context.thread.loop
        if not loop.sampling.traced and loop.open_step is None and running_backward_id() == -1:
            loop.sampling.glance()
            self.context.mode.follow_depth()
