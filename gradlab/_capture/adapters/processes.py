"""A watch sees one process. This tells that it trains, or that a child did so unwatched."""

import mmap
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from gradlab._capture.context import Adapter
from gradlab._capture.distributed.exchange import world
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.namespace import is_a
from gradlab._capture.torch_internals import never_compile
from gradlab._trace.record import CHILD_PROCESSES

_installed: weakref.WeakSet["ChildProcesses"] = weakref.WeakSet()


class ChildProcesses(Adapter):
    """Says that training in a child process was not seen, unless `gradlab check` followed it.

    A forked child tells of its optimizer's first step, through one shared byte. Any other runs
    nothing of gradlab's, so it counts only if `mp.spawn` started it or it was given a model.
    """

    library = "multiprocessing.process"  # so that it is in place before the first torch call
    name = CHILD_PROCESSES

    def install(self, module: Any) -> None:
        self.stepped = mmap.mmap(-1, 1)
        self.context.patches.around(module.BaseProcess, "start", self._start)
        self.context.patches.on_undo(lambda: _installed.discard(self))
        _installed.add(self)

    def before_stop(self) -> None:
        if self.stepped[0] and not self.context.options.children_followed():
            self.context.miss(self.name, "training in a child process")

    def _start(self, call: PatchedCall) -> Around:
        state = vars(call.args[0])
        home = getattr(state.get("_target"), "__module__", None)
        given = (*state.values(), *state.get("_args", ()), *state.get("_kwargs", {}).values())
        suspect = home == "torch.multiprocessing.spawn" or any(map(_is_trainable, given))
        if suspect and not str(home).startswith("torch.utils.data"):
            yield
            forked = getattr(state.get("_popen"), "method", None) == "fork"
            if not forked and not self.context.options.children_followed():
                what = "a spawned process, which may have trained"
                self.context.miss(self.name, what, self.context.sites.here())


class FirstTraining(Adapter):
    """Tells a followed child's owner of the first backward pass or update."""

    dormant = may_be_skipped = True

    def install(self, module: Any) -> None:
        self._tell = self.context.options.on_training
        if self._tell is not None:
            self.wake()

    def on_backward(self, backward: BackwardPass) -> None:
        self._trains()

    def on_step(self, update: Update) -> None:
        self._trains()

    def _trains(self) -> None:
        if (tell := self._tell) is not None:
            self._tell = None
            tell(world()[0])


def _is_trainable(value: Any) -> bool:
    if is_a(value, nn.Module):
        return any(param.requires_grad for param in nn.Module.parameters(value))
    return is_a(value, Optimizer) or (is_a(value, Tensor) and value.requires_grad)


def _listen_in_child() -> None:
    flags = [
        adapter.stepped for adapter in _installed if not adapter.context.options.children_followed()
    ]

    def note_step(*arguments: Any) -> None:
        if not torch.compiler.is_compiling() and torch.utils.data.get_worker_info() is None:
            for flag in flags:
                flag[0] = 1

    if flags:
        never_compile(note_step)
        register_optimizer_step_pre_hook(note_step)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listen_in_child)
