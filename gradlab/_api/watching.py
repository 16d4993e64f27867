"""A watch with every option, for `gradlab.watch` and for gradlab's own commands.

It is apart from `watch.py`, which under `gradlab check` may be the one that is importing torch.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradlab._api.trace import Trace
from gradlab._capture.context import Observer, Options
from gradlab._capture.recorder import Recorder
from gradlab._experiments.attribution.watched import Attributor
from gradlab._experiments.replay.observer import Replayer


@contextmanager
def watching(
    unnamed: Iterable[Any] = (),
    names: Mapping[str, Any] | None = None,
    attribute: bool = False,
    replay: bool = False,
    observers: Iterable[type[Observer]] = (),
    **options: Any,
) -> Iterator[Trace]:
    """`watch`, with the further observers and `Options` that only gradlab's own commands use."""
    names = names or {}
    observers = [*observers, Attributor] if attribute else [*observers]
    settled = Options(**{"traces_measured": bool(observers), **options})
    recorder = Recorder(settled, names, [*observers, Replayer] if replay else observers)
    recorder.start([*unnamed, *names.values()])
    del unnamed, names  # the block may want to free them
    try:
        yield Trace(recorder.record, recorder.flush, recorder.registry)
    except BaseException as error:
        recorder.record.stopped_early = True
        recorder.record.note_error(error)
        raise
    finally:
        recorder.stop()
