"""Reads the stack of an `nn.DataParallel` replica as that of the model which it stands for.

A replica is a new module in each forward pass, and runs in a thread whose own stack holds none of
the calls that led to the model.
"""

import threading
from types import FrameType

from torch import nn

_ORIGINAL = "gradlab: original"  # a key among a replica's attributes


class _PerThread(threading.local):
    frame: FrameType | None = None


waiting = _PerThread()  # the frame of another thread that waits for this thread's replica


def note_original(replica: nn.Module, original: nn.Module) -> None:
    vars(replica)[_ORIGINAL] = original


def module_in(frame: FrameType) -> nn.Module:
    """The module that a frame of `Module.__call__` runs, or the original of that replica."""
    module = frame.f_locals["self"]
    return module if waiting.frame is None else vars(module).get(_ORIGINAL, module)


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """The frame and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    if (frame := waiting.frame) is not None and frame not in frames:
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames
