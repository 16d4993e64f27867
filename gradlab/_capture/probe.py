"""The state that all the observers of one watch share, and the guard that they run under."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from gradlab._capture.exchange import Exchange
from gradlab._capture.graph import Graph
from gradlab._capture.naming import assign_names
from gradlab._capture.patches import Patches, never_compile
from gradlab._capture.registry import Clock, Registry
from gradlab._capture.sites import Sites
from gradlab._capture.tracer import Tracer
from gradlab._trace.events import BaseEvent
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record

Result = TypeVar("Result")
AnyEvent = TypeVar("AnyEvent", bound=BaseEvent)


class Probe:
    def __init__(self, names: Mapping[str, Any], user_roots: Iterable[Path] = ()) -> None:
        self.record = Record()
        self.clock = Clock()
        self.patches = Patches()
        self.sites = Sites(self.record, user_roots)
        self.registry = Registry(self.record, self.clock)
        self.graph = Graph(self.registry, self)
        self.tracer = Tracer(self.registry, self.sites, self.graph)
        self.names = dict(names)
        self.in_closure = False
        self.deep = True  # whether this step is traced in full
        self.exchange = Exchange()
        self.before_observing: Callable[[], None] = lambda: None
        self.interrupt: Callable[[], None] | None = None  # ends a routine that is being followed
        self._looking = True
        self._lock = threading.RLock()

    def safely(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """Run gradlab's own code unseen by other modes. If it fails, training goes on unwatched."""
        if not (self.patches.enabled and self._looking):
            return None
        if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
            self.record.unseen.setdefault("torch.func or torch.jit.trace", None)
            return None
        try:
            with self._lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                if self.interrupt is not None:
                    self.interrupt()
                self.before_observing()
                return action(*args)
        except Exception as error:
            self._give_up(error)
            return None

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """For an engine's inner workings, which its adapter describes instead."""
        was_looking, self._looking = self._looking, False
        try:
            yield
        finally:
            self._looking = was_looking

    def emit(self, kind: type[AnyEvent], site: SiteId | None, **fields: Any) -> AnyEvent:
        step = self.record.steps
        event = kind(
            id=self.clock.tick(), step=step, site=site, in_closure=self.in_closure, **fields
        )
        self.record.events.append(event)  # type: ignore[arg-type]
        return event

    def update_names(self) -> None:
        if self.registry.needs_names:
            assign_names(self.registry, self.names, self.sites.user_frames())

    def _give_up(self, error: Exception) -> None:
        self.patches.enabled = False
        place = traceback.extract_tb(error.__traceback__)[-1]
        self.record.failure = (
            f"{type(error).__name__}: {error} ({Path(place.filename).name}:{place.lineno})"
        )
        print(
            f"gradlab stopped watching after a fault of its own: {self.record.failure}."
            " Training goes on; nothing after this point is checked.",
            file=sys.stderr,
        )


never_compile(Probe.safely, nor_its_calls=True)
