"""The watch of a checked run, which starts when the script has imported torch.

Importing torch first would be simpler, but then variables that the script sets ahead of its own
import, such as OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES, would come too late.
"""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gradlab._check.live import Autosave, LiveChecker
from gradlab._check.request import Request
from gradlab._launch.inheritance import AfterImport
from gradlab._launch.task import Announce
from gradlab._support.secrets import masked
from gradlab._trace.record import Record

if TYPE_CHECKING:
    from gradlab._api.trace import Trace
    from gradlab._check.debugger import DebuggerStops


class WatchOnImport:
    """Enters a watch once torch is imported, and owns it until `stop`."""

    def __init__(self, watch: AbstractContextManager[Any]) -> None:
        self.record = Record()  # stays empty if the script never imports torch
        self.limit: tuple[type[BaseException], ...] = ()  # what the watch raises at its step limit
        self._watch, self._pid = watch, os.getpid()
        self._watching = ExitStack()

    def arm(self) -> None:
        self._watching.callback(AfterImport("torch", self._start).cancel)

    def stop(self) -> None:
        self._watching.close()

    def _start(self, torch: object) -> None:
        if os.getpid() != self._pid:
            return  # a fork has a watch of its own
        try:
            from gradlab._capture.state.steps import StepLimitReached

            self.limit = (StepLimitReached,)
            self.record = self._watching.enter_context(self._watch)._data
        except Exception as error:  # the script's import must succeed all the same
            self.record.failure = masked(f"{type(error).__name__}: {error}")


@contextmanager
def checking(
    request: Request,
    announce: Announce,
    warn: Callable[[str], None],
    rank: int | None = None,
    stops: "DebuggerStops | None" = None,
    judges: bool = True,
    **options: Any,
) -> Iterator["Trace"]:
    """Watch the block as `request` asks. torch is imported on entering, and not before.

    Unless it `judges`, no rule runs as the training goes.
    """
    from gradlab._api.watching import watching

    autosave = Autosave(request.save, warn) if request.save and not rank else None
    checker = LiveChecker(request, announce, rank)

    def progress(record: Record, settled: bool) -> None:
        if autosave:
            autosave(record, settled)
        if stops and not stops.done:
            stops.after_step(record)
        elif (
            judges and request.format == "full"
        ):  # a program that reads the lines could not take one back
            checker(record, settled)

    if stops:
        options["observers"] = [*options.get("observers", ()), stops.observer()]

    with (
        _uncompiled() if request.eager else nullcontext(),
        watching(
            attribute=request.attribute,
            replay=request.replay,
            deep=range(*request.deep),
            step_limit=request.steps,
            dump=request.dump,
            on_progress=progress,
            **options,
        ) as trace,
    ):
        trace._data.command, trace._data.eager = request.command, request.eager
        yield trace


class _EagerStance:
    """torch's `force_eager`, except for `torch.cond` and its like, which compile or else fail."""

    backend = None
    skip_guard_eval_unsafe = False

    def __init__(self, compiling_files: tuple[str, ...]) -> None:
        self._compiling_files = compiling_files

    @property
    def stance(self) -> str:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        must_compile = any(file.startswith(self._compiling_files) for file in files)
        return "default" if must_compile else "force_eager"


@contextmanager
def _uncompiled() -> Iterator[None]:
    """`--eager`: run what the script gives to `torch.compile` as it is written.

    It sets a stance, so `torch.compile` still returns its wrapper, with the same state_dict keys.
    The script's own stances are ignored: `fail_on_recompile` would fail, with nothing compiled.
    It waits for the script to import the compiler, which takes seconds.
    """
    from gradlab._capture import torch_internals as internals

    with ExitStack() as stack:

        def take_stance(compiler: Any) -> None:
            stance = _EagerStance(internals.ALWAYS_COMPILING_FILES)
            if (set_stance := getattr(compiler.decorators, internals.SET_STANCE, None)) is None:
                return  # the report then says that compiled regions were not seen
            stack.callback(set_stance, set_stance(stance))
            stack.callback(setattr, compiler.decorators, internals.SET_STANCE, set_stance)
            setattr(compiler.decorators, internals.SET_STANCE, lambda wanted: stance)

        stack.callback(AfterImport(internals.COMPILER, take_stance).cancel)
        yield
