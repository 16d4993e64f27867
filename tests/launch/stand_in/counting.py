"""A checked script whose watch only counts the calls of `torch.step`."""

import os
from functools import partial

from gradlab._check.script import CheckedScript
from gradlab._launch.inheritance import AfterImport
from gradlab._trace import storage
from gradlab._trace.events import Backward
from gradlab._trace.record import Record


class LimitReached(BaseException):
    pass


class Watch:
    limit = (LimitReached,)

    def __init__(self, steps, at_limit, on_training=bool, **options):
        self.record = Record()
        self._steps, self._at_limit, self._on_training = steps, at_limit, on_training

    def arm(self):
        AfterImport("torch", partial(self._start, os.getpid()))

    def _start(self, pid, torch):
        if pid == os.getpid():  # a fork has a watch of its own
            torch.step = self._step

    def stop(self):
        pass

    def _step(self):
        if not self.record.steps:
            self.record.events.append(Backward())
            self._on_training(0)
        self.record.steps += 1
        if self.record.steps == self._steps:
            self._at_limit()
            raise LimitReached


class CountedScript(CheckedScript):
    def _checking(self, request, announce, rank, **options):
        return Watch(request.steps, **options)

    def result(self, ending):
        return storage.dumps(self.record(ending)).encode()
