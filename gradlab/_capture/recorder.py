"""Puts the observers in place for the length of one watch."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradlab._capture.backward import Backwards, Listener
from gradlab._capture.gradients import Gradients
from gradlab._capture.mode import TracingMode
from gradlab._capture.probe import Probe
from gradlab._capture.retention import RetentionWatch
from gradlab._capture.steps import StepCounter
from gradlab._capture.updates import Updates
from gradlab._trace.events import Step

_running: weakref.WeakSet["Recorder"] = weakref.WeakSet()


class Recorder:
    def __init__(
        self,
        unnamed: Iterable[Any] = (),
        names: Mapping[str, Any] | None = None,
        *,
        tensors: bool = False,
        step_limit: int | None = None,
        user_roots: Iterable[Path] = (),
        on_backward: Listener | None = None,
    ) -> None:
        self._probe = probe = Probe(names or {}, user_roots)
        self.record = probe.record
        self._given = [*unnamed, *probe.names.values()]
        self._mode = TracingMode(probe)
        self._counter = StepCounter(probe, step_limit)
        self._retention = RetentionWatch(probe)
        self._gradients = Gradients(probe, tensors, self._count_step)
        self._updates = Updates(probe, self._mode, self._gradients, self._count_step, self._counter)
        self._backwards = Backwards(
            probe, self._mode, self._gradients, self._retention, self._before_backward, on_backward
        )

    def start(self) -> None:
        probe = self._probe
        try:
            probe.patches.around(torch.utils, "swap_tensors", self._swap_tensors)
            self._updates.install()
            self._backwards.install()
            self._mode.install()
        except BaseException:
            probe.patches.undo()
            raise
        _running.add(self)
        probe.safely(self._register_given)

    def flush(self) -> None:
        """Record what the user's own code has done since the last event."""
        self._probe.safely(self._flush)

    def stop(self) -> None:
        probe = self._probe
        try:
            self.flush()
        finally:
            probe.patches.undo()
            _running.discard(self)
            probe.registry.forget_tensors()
            probe.names.clear()

    def _register_given(self) -> None:
        registry = self._probe.registry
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
        self._probe.update_names()
        self._gradients.reconcile()

    def _before_backward(self) -> None:
        self._probe.safely(self._updates.forget_failed_step)
        self._probe.safely(self._note_ranks)
        steps = self.record.steps
        self._probe.safely(self._gradients.reconcile)
        if self.record.steps > steps:  # a hand-written update shows only now
            self._counter.stop_if_done()

    def _note_ranks(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.record.rank = torch.distributed.get_rank()
            self.record.world_size = torch.distributed.get_world_size()

    def _count_step(self, update: Step) -> None:
        self._counter.count(update)
        self._retention.next_step()

    def _swap_tensors(self, swap: Any, t1: Tensor, t2: Tensor) -> None:
        registry = self._probe.registry
        with registry.marks.released(t1, t2), registry.params.released(t1, t2):
            swap(t1, t2)


def _stand_down_in_child() -> None:
    """A forked DataLoader worker inherits the hooks, but its work is not the training."""
    for recorder in list(_running):
        recorder._probe.patches.enabled = False
        recorder._mode.muted = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stand_down_in_child)
