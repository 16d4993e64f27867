"""Puts the observers in place for the length of one watch."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradlab._capture.adapters.accelerate import Accelerate
from gradlab._capture.adapters.base import Adapter, Adapters
from gradlab._capture.adapters.checkpoints import Checkpoints, SafeTensors
from gradlab._capture.adapters.compiler import Compiler
from gradlab._capture.adapters.ddp import DataParallel
from gradlab._capture.adapters.deepspeed import DeepSpeed
from gradlab._capture.adapters.fsdp import FullySharded
from gradlab._capture.adapters.scaler import Scaler
from gradlab._capture.backward import Backwards, Listener
from gradlab._capture.clipping import Clipping
from gradlab._capture.depth import EVERY_STEP, Depth, Progress
from gradlab._capture.exchange import world
from gradlab._capture.gradients import Gradients
from gradlab._capture.mode import TracingMode
from gradlab._capture.probe import Probe
from gradlab._capture.retention import RetentionWatch
from gradlab._capture.routine import Routine
from gradlab._capture.steps import StepCounter
from gradlab._capture.updates import Updates
from gradlab._trace.events import Step

_ADAPTERS = (
    Scaler,
    Checkpoints,
    SafeTensors,
    DataParallel,
    Accelerate,
    Compiler,
    FullySharded,
    DeepSpeed,
)
_running: weakref.WeakSet["Recorder"] = weakref.WeakSet()


class Recorder:
    def __init__(
        self,
        unnamed: Iterable[Any] = (),
        names: Mapping[str, Any] | None = None,
        *,
        tensors: bool = False,
        deep: range = range(0),
        on_progress: Progress | None = None,
        step_limit: int | None = None,
        resumable: bool = False,
        user_roots: Iterable[Path] = (),
        on_backward: Listener | None = None,
        adapters: tuple[type[Adapter], ...] = (),
    ) -> None:
        self.probe = probe = Probe(names or {}, user_roots)
        self.record = probe.record
        self.mode = TracingMode(probe)
        self.counter = StepCounter(probe, step_limit, resumable)
        self.routine = Routine(probe, self.counter)
        self.depth = Depth(
            probe, self.mode, self.routine, step_limit, EVERY_STEP if tensors else deep, on_progress
        )
        self.retention = RetentionWatch(probe, self.depth)
        self._completed = 0
        self.gradients = Gradients(probe, tensors, self.count_step)
        self.adapters = Adapters(self, (*_ADAPTERS, *adapters))
        self._given = [*unnamed, *probe.names.values()]
        self._updates = Updates(self)
        self._clipping = Clipping(self, self._updates.catch_up)
        self._backwards = Backwards(self, on_backward)

    def start(self) -> None:
        probe = self.probe
        try:
            probe.patches.around(torch.utils, "swap_tensors", self._swap_tensors)
            self._updates.install()
            self._clipping.install()
            self._backwards.install()
            self.mode.install()
        except BaseException:
            probe.patches.undo()
            raise
        _running.add(self)
        probe.before_observing = self.adapters.install_new
        probe.safely(self._register_given)

    def flush(self) -> None:
        """Record what the user's own code has done since the last event."""
        self.probe.safely(self._flush)

    def stop(self) -> None:
        probe = self.probe
        try:
            self.flush()
            probe.safely(self.routine.end)
            for adapter in self.adapters.active:
                probe.safely(adapter.before_stop)
        finally:
            probe.patches.undo()
            _running.discard(self)
            probe.registry.forget_tensors()
            probe.names.clear()

    def catch_up(self) -> None:
        """Before a backward pass: a hand-written update shows only now, and may be the last."""
        steps = self.record.steps
        self.probe.safely(self._flush)
        self.counter.stop_before_backward(just_stepped=self.record.steps > steps)

    def count_step(self, update: Step) -> None:
        self.counter.count(update)
        self.after_step(update)

    def after_step(self, update: Step) -> None:
        self.retention.next_step()
        # An iteration that fewer optimizers joined is seen to be over only when the next begins.
        if self.counter.step_is_complete() or self.record.steps > self._completed + 1:
            self._completed = self.record.steps
            self.depth.after_step(by_hand=update.optimizer is None)

    def _register_given(self) -> None:
        registry = self.probe.registry
        for given in self._given:
            if isinstance(given, nn.Module):
                registry.adopt(given)
            elif isinstance(given, Tensor):
                registry.own([given])
            else:
                registry.optimizer(getattr(given, "optimizer", given))
        self._given.clear()
        self._flush()

    def _flush(self) -> None:
        self._updates.forget_failed_step()
        if self.probe.deep and (ranks := world())[1] > 1:
            self.record.rank, self.record.world_size = ranks
        self.probe.update_names()
        self.gradients.reconcile(thorough=True)

    def _swap_tensors(self, swap: Any, t1: Tensor, t2: Tensor) -> None:
        registry = self.probe.registry
        self.probe.safely(self.routine.end)
        with registry.marks.released(t1, t2), registry.params.released(t1, t2):
            swap(t1, t2)


def _stand_down_in_child() -> None:
    """A forked DataLoader worker inherits the hooks, but its work is not the training."""
    for recorder in list(_running):
        recorder.probe.patches.enabled = False
        recorder.probe.deep = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stand_down_in_child)
