"""The watch of a checked run, which tells of findings and saves its trace as it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from gradlab._check.autosave import Autosave
from gradlab._check.eager import uncompiled
from gradlab._check.live import LiveChecker
from gradlab._check.request import Request
from gradlab._launch.task import Announce
from gradlab._trace.record import Record

if TYPE_CHECKING:
    from gradlab._api.trace import Trace
    from gradlab._check.stops import Stops


@contextmanager
def checking(
    request: Request,
    announce: Announce,
    warn: Callable[[str], None],
    rank: int | None = None,
    stops: "Stops | None" = None,
    **options: Any,
) -> Iterator["Trace"]:
    """Watch the block as `request` asks. torch is imported on entering, and not before."""
    from gradlab._api.watching import watching

    autosave = Autosave(request.save, warn) if request.save and not rank else None
    checker = LiveChecker(request, announce, rank)

    def progress(record: Record, settled: bool) -> None:
        if autosave:
            autosave(record, settled)
        if stops and not stops.done:
            stops.after_step(record)
        elif request.format == "full":  # a program that reads the lines could not take one back
            checker(record, settled)

    if stops:
        options["observers"] = [*options.get("observers", ()), stops.observer()]

    with (
        uncompiled() if request.eager else nullcontext(),
        watching(
            attribute=request.attribute,
            deep=range(*request.deep),
            step_limit=request.steps,
            dump=request.dump,
            on_progress=progress,
            **options,
        ) as trace,
    ):
        trace._data.command, trace._data.eager = request.command, request.eager
        yield trace
