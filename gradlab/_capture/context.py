"""All that an observer is given, and the two kinds of observer that extend capture."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from gradlab._capture.distributed.exchange import Exchange
from gradlab._capture.guard import Guard
from gradlab._capture.hooks import Hooks, HookTable
from gradlab._capture.loops import Loop, Loops
from gradlab._capture.measure.readings import Readings
from gradlab._capture.mode import TracingMode
from gradlab._capture.patches import Patches
from gradlab._capture.sampling.folding import Folder
from gradlab._capture.sampling.novelty import Novelty
from gradlab._capture.sampling.policy import EVERY_STEP, SamplingPolicy
from gradlab._capture.source.escaped_values import EscapedValues
from gradlab._capture.source.sites import Sites
from gradlab._capture.state.feeds import Feeds
from gradlab._capture.state.graph import Generation, Graph
from gradlab._capture.state.naming import assign_names
from gradlab._capture.state.registry import Registry
from gradlab._capture.state.steps import StepCounter
from gradlab._capture.state.user_edits import UserEdits
from gradlab._capture.step_log import StepLog
from gradlab._capture.torch_internals import (
    compiles_backward,
    in_fx_trace,
    in_jit_trace,
    in_transform,
    is_capturing,
    running_backward_id,
)
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record

Progress = Callable[[Record, bool], None]  # the flag: a stretch of traced steps has just ended


@dataclass
class Options:
    """What the caller asked of one watch."""

    tensors: bool = False  # keep whole gradients
    deep: range = range(0)
    traces_measured: bool = False  # trace every step that is measured, for further observers
    step_limit: int | None = None
    resumable: bool = False
    dump: Path | None = None  # the folder for the first bad steps
    user_roots: Iterable[Path] = ()
    on_progress: Progress | None = None
    at_limit: Callable[[], object] = bool  # called before `StepLimitReached` is raised
    on_training: Callable[[int], None] | None = None  # called once, with this process's rank
    children_followed: Callable[[], bool] = bool  # whether they have watches of their own


running: weakref.WeakSet["Context"] = weakref.WeakSet()


class Context:
    """The state of one watch, which observers share. It knows none of them.

    The record's tables and the registry are common to all threads, and the guard's lock protects
    them. What belongs to one training loop or to one thread is in `loops`.
    """

    def __init__(self, options: Options, names: Mapping[str, Any] | None = None) -> None:
        self.options = options
        # Each step's numbers are needed before the next.
        self.at_once = options.dump is not None or options.traces_measured
        self.record = Record()
        self.guard = Guard(self.record)
        self.patches = Patches(self.guard, self.attending)
        self.hooks = HookTable()
        self.sites = Sites(self.record, options.user_roots, self.miss)
        self.registry = Registry(self.record, self.sites)
        for name, value in (names or {}).items():
            self.registry.given.set(value, self.registry.given.get(value) or name)
        self.readings = Readings(lambda: self.registry.clock.now)
        self.graph: Graph = Graph(self.registry, self.readings, lambda: self.thread.loop.generation)
        self.log = StepLog(self.registry, self.guard.stand_down)
        self.loops = Loops(self.registry, self.log, self._new_loop, self._note_overlap)
        self.thread, self.emit = self.loops.thread, self.loops.emit
        self.mode = TracingMode(self.guard, self.attending, self.hooks, self.thread)
        self.exchange = Exchange()
        self.folder = Folder(self.registry)
        self.feeds = Feeds()
        self._awaited: list[tuple[str, Callable[[Any], None]]] = []
        self._module_count = 0
        # Since the last call: None where a compiled step began, and its optimizer where it ended.
        self.overdue: list[Any] = []
        self.on_overdue: Callable[[], object] = self.overdue.clear

    @property
    def traced(self) -> bool:
        """The depth of this thread's loop."""
        return self.thread.loop.sampling.traced

    @property
    def needs_numbers(self) -> bool:
        """Whether what is measured on a device must be fetched now, and not some steps later."""
        loop = self.thread.loop
        return (
            loop.sampling.traced or self.at_once or self.registry.any_sharded or loop.edits.by_hand
        )

    def attending(self, keep_log: bool = False) -> bool:
        """Whether to observe what this thread does now.

        First it catches up with new imports, with compiled steps and, unless told to `keep_log`,
        with the step log.
        """
        thread = self.thread
        if not keep_log and self.log.is_open:
            self.log.close()
        if thread.hidden or (torch.cuda.is_initialized() and self.stands_down_for_capture()):
            return False
        if not thread.inside and any(other.thread.inside for other in list(running)):
            return False  # it works for another watch
        if in_transform() or in_jit_trace():
            self.miss("calls", "torch.func or torch.jit.trace")
            return False
        if in_fx_trace():
            self.miss("calls", "make_fx or torch.export")
            return False
        if len(sys.modules) != self._module_count:
            self._notice_imports()
        if self.overdue:
            self.on_overdue()
        return True

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Observe nothing that this thread does in the block."""
        was_hidden, self.thread.hidden = self.thread.hidden, True
        try:
            with self.mode.absent():
                yield
        finally:
            self.thread.hidden = was_hidden

    def is_between_steady_steps(self) -> bool:
        self.log.close()
        loop = self.thread.loop
        return not loop.sampling.traced and loop.open_step is None and running_backward_id() == -1

    def glance(self, again: bool = False) -> None:
        """Have the coming calls shown to `on_glance`, if they are not traced. Fewer, `again`."""
        if self.is_between_steady_steps():
            self.thread.loop.sampling.glance(again)
            self.mode.follow_depth()

    def stands_down_for_capture(self) -> bool:
        """A host sync would make the capture of a CUDA graph fail.

        If the graph can hold training, the watch ends: its replays will change gradients and
        weights unseen, and what is still seen between them would look like faults.
        """
        if not is_capturing():
            return False
        if torch.is_grad_enabled():
            self.guard.stand_down("the capture of a CUDA graph")
        else:
            self.miss("calls", "a CUDA graph")
        return True

    def can_hook_nodes(self, evidence: str) -> bool:
        """Not under compiled autograd, where a hook would change the graph or break it."""
        if compiled := compiles_backward():
            self.miss(evidence, "a compiled backward pass", self.sites.here())
        return not compiled

    def miss(self, evidence: str, what: str, site: SiteId | None = None) -> None:
        """Record that some of one kind of evidence was out of sight."""
        self.log.ignore_call()
        self.record.unseen.setdefault(what, site)
        if what not in (missed := self.record.missed.setdefault(evidence, [])):
            missed.append(what)

    def when_imported(self, library: str, action: Callable[[Any], None]) -> None:
        """Call the action with the module once the user's code has imported it."""
        self._awaited.append((library, action))
        self._module_count = 0

    def update_names(self, and_later: bool = False) -> None:
        """Name what was discovered since the last time, from this thread's variables."""
        if self.thread.named_discoveries != self.registry.discoveries:
            assign_names(self.registry, self.sites)
            self.thread.named_discoveries = -1 if and_later else self.registry.discoveries

    def _notice_imports(self) -> None:
        self._module_count = len(sys.modules)
        awaited, still_awaited = self._awaited, []
        for library, action in awaited:  # to which an action may add
            module = sys.modules.get(library)
            # `gradlab check` starts the watch as the last act of importing torch.
            loading = library != "torch" and getattr(
                getattr(module, "__spec__", None), "_initializing", False
            )
            if module is not None and not loading:
                action(module)
                continue
            still_awaited.append((library, action))
            if loading:  # look again next time
                self._module_count = 0
        self._awaited = still_awaited

    def _note_overlap(self) -> None:
        """No event can then be pinned on one thread, so no rule may judge by them."""
        for kind in {"order", "gradients", "weight_changes"}.intersection(self.record.evidence):
            self.record.evidence.remove(kind)
            self.miss(kind, "threads that work in one training loop at once", self.sites.here())

    def _new_loop(self, number: int) -> Loop:
        options = self.options
        asked = EVERY_STEP if options.tensors else options.deep
        novelty = Novelty(self.hooks, self.readings)
        return Loop(
            number,
            novelty,
            StepCounter(self.registry, options.step_limit, options.resumable, options.at_limit),
            SamplingPolicy(self.record, number, novelty, asked, options.traces_measured),
            UserEdits(self.registry, self.sites),
            EscapedValues(self.record, self.sites, self.graph.has_history),
            Generation(self, 0),
        )


class Observer(Hooks):
    """Hooks together with the patches that they need. One of each lasts as long as the watch."""

    library: ClassVar[str] = "torch"  # gradlab never imports this module; the user's code does
    feature: ClassVar[str] = ""  # of `torch_internals`, without which it is not installed
    name: ClassVar[str] = ""  # the kind of evidence that it takes, or that is missed without it
    dormant: ClassVar[bool] = False  # its hooks cost nothing until one of its patches calls `wake`

    def __init__(self, context: Context) -> None:
        self.context, self._awake = context, False

    def install(self, module: Any) -> None:
        """Set up its state, and patch the library."""

    def wake(self) -> None:
        """Start calling its hooks. Adapters' go first, so that evidence sees completed events."""
        if not self._awake:
            self._awake = True
            self.context.hooks.add(self, first=isinstance(self, Adapter))


class Adapter(Observer):
    """Keeps the events true under a library that changes what happens to `.grad`."""


class Evidence(Observer):
    """One kind of evidence, which rules ask for by its `name`.

    The hooks that it overrides say when it is taken. It stores plain facts and no verdict, in a
    field of the schema or under its name in the `evidence` of an event or a node. `on_event` says
    what makes a step worth keeping.
    """
