"""Notes what a run restored from a checkpoint, and the state that its optimizer then began with."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradlab._capture.context import Evidence
from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.hooks import COMPILED_STEP, Update
from gradlab._capture.measure.tensors import has_values, number
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.attributes import groups_of, stored
from gradlab._capture.state.registry import held_by
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import storage_of
from gradlab._trace.events import Resume
from gradlab._trace.model import ParamId, SiteId

# The names that Accelerate and transformers' Trainer save an optimizer under.
_OPTIMIZER_FILES = ("optimizer.bin", "optimizer.pt")


@dataclass
class _Loaded:
    """One read of a file, or one restoring of weights from it."""

    site: SiteId | None
    # Where optimizer state was saved with it, and for how many parameters, if that is known.
    saved_state: dict[str, int | None] = field(default_factory=dict)


@dataclass
class _OptimizerHistory:
    """What happened to one optimizer before its first step."""

    restored: SiteId | None = None
    rate: float | None = None  # the highest that was restored
    schedulers: WeakTable[SiteId | None] = field(default_factory=WeakTable)


class Resumes(Evidence):
    """Emits a `Resume` event at an optimizer's first step on weights that came from a file.

    That step is kept.
    """

    name = "resumes"
    events = (Resume,)
    dormant = may_be_skipped = True

    def install(self, module: Any) -> None:
        self._read: WeakTable[_Loaded] = WeakTable()  # by tensor read from a file
        self._filled: WeakTable[_Loaded] = WeakTable()  # by storage that was read into, in place
        self._restored: dict[ParamId, _Loaded] = {}
        self._state_loaded: dict[ParamId, SiteId | None] = {}  # by any optimizer, since a step
        self._optimizers: WeakTable[_OptimizerHistory] = WeakTable()
        patches = self.context.patches
        patches.around(torch.serialization, "load", self._load_file)
        patches.around(nn.Module, "load_state_dict", self._load_weights)
        patches.around(Optimizer, "load_state_dict", self._load_optimizer)
        patches.around(LRScheduler, "__init__", self._schedule)
        patches.on_undo(self._read.clear)
        self.context.when_imported(
            "safetensors.torch", lambda found: patches.around(found, "load_file", self._load_file)
        )
        self.context.when_imported(
            "torch.distributed.checkpoint",
            lambda found: patches.around(found.DefaultLoadPlanner, "set_up_planner", self._fill),
        )

    def on_event(self, event: Resume) -> Iterator[Hashable]:
        yield Resume, event.site, event.had_state, event.schedule_position > 0

    def _load_file(self, call: PatchedCall) -> Around:
        with self.context.mode.absent():
            yield
        file, content = next(iter((*call.args, *call.kwargs.values()))), call.result
        loaded = _Loaded(self.context.sites.here())
        if isinstance(file, str | os.PathLike):
            beside = (Path(file).with_name(name) for name in _OPTIMIZER_FILES)
            loaded.saved_state = {path.name: None for path in beside if os.path.isfile(path)}
        pending = [("", content)]
        for name, value in pending:
            if isinstance(value, dict) and "param_groups" in value and "state" in value:
                if value["state"]:
                    count = sum(len(group["params"]) for group in value["param_groups"])
                    loaded.saved_state[f"checkpoint{name}"] = count
            elif isinstance(value, dict | list) and name.count("[") < 3:
                items = value.items() if isinstance(value, dict) else enumerate(value[:16])
                pending += [(f"{name}[{key!r}]", item) for key, item in items]
            elif isinstance(value, Tensor):
                self._read.set(value, loaded)

    def _fill(self, call: PatchedCall) -> Around:
        """`distributed.checkpoint` reads into the tensors that it is given, in place."""
        yield
        planner, loaded = call.args[0], _Loaded(self.context.sites.here())
        for key in getattr(planner.metadata, "state_dict_metadata", ()):
            owner, is_a_group, _ = key.partition(".param_groups.")
            if is_a_group:
                loaded.saved_state[f"checkpoint[{owner!r}]"] = None
        for tensor in planner.state_dict.values():
            if (memory := _memory_of(tensor)) is not None:
                self.wake()
                self._filled.set(memory, loaded)

    def _load_weights(self, call: PatchedCall) -> None:
        module, state = call.args[0], call.argument(1, "state_dict")
        if not isinstance(state, dict):
            return
        for name, param in nn.Module.named_parameters(module):
            entry = state.get(name)
            if loaded := self._read.get(entry) or self._filled.pop(_memory_of(entry)):
                self.wake()
                restored = _Loaded(self.context.sites.here(), loaded.saved_state)
                self._restored[self.context.registry.track(param).id] = restored

    def _history(self, optimizer: Any) -> _OptimizerHistory:
        while "param_groups" not in vars(optimizer) and (inner := stored(optimizer, "optimizer")):
            optimizer = inner
        return self._optimizers.get(optimizer) or self._optimizers.set(
            optimizer, _OptimizerHistory()
        )

    def _load_optimizer(self, call: PatchedCall) -> Around:
        yield
        optimizer = call.args[0]
        history = self._history(optimizer)
        # Accelerate's `prepare` loads an optimizer's own state back, which is no resume.
        if history.restored is None and _has_state(optimizer):
            history.restored = self.context.sites.here()
            history.rate = max(number(group.get("lr")) or 0.0 for group in groups_of(optimizer))
            held = self.context.registry.own(held_by(optimizer))
            self._state_loaded |= {tracked.id: history.restored for tracked in held}

    def _schedule(self, call: PatchedCall) -> Around:
        yield
        scheduler = call.args[0]
        if (optimizer := stored(scheduler, "optimizer")) is not None:
            self._history(optimizer).schedulers.set(scheduler, self.context.sites.here())

    def on_step(self, update: Update) -> Around:
        if not update.first:
            return
        history = self._history(update.optimizer)
        # An engine restores state in a way of its own.
        own = {tracked.id for _, tracked in update.params if not tracked.engine_holds_grad}
        for weight, tracked in update.params if len(self._filled) else ():
            if loaded := self._filled.pop(_memory_of(weight)):
                self._restored.setdefault(tracked.id, loaded)
        restored = sorted(self._restored.keys() & own)
        if not restored:
            return
        if update.is_over:
            self.context.miss(self.name, COMPILED_STEP)
            return
        loaded, state_loaded = self._restored[restored[0]], self._state_loaded.get(restored[0])
        for param in restored:  # once they have trained, a new optimizer begins a new phase
            del self._restored[param]
            self._state_loaded.pop(param, None)
        event = Resume(
            site=loaded.site,
            optimizer=update.event.optimizer,
            params=tuple(restored),
            saved_state=loaded.saved_state,
            state_restored_at=state_loaded if history.restored is None else history.restored,
            restored_rate=history.rate,
            had_state=_has_state(update.optimizer),
        )
        if schedulers := [*history.schedulers.items()]:
            scheduler, event.scheduler_site = max(schedulers, key=lambda s: _position(s[0]))
            event.scheduler = type(scheduler).__name__
            event.schedule_position = _position(scheduler)
        self.context.emit(event)
        yield
        event.keeps_state = _has_state(update.optimizer)


def _has_state(optimizer: Any) -> bool:
    """Moments that are all zero are none: `distributed.checkpoint` makes those to load into."""
    states = [state for state in stored(optimizer, "state", {}).values() if state]
    values = (value for state in states if isinstance(state, dict) for value in state.values())
    moments = [local_part(value) for value in values if isinstance(value, Tensor) and value.dim()]
    moments = [*filter(has_values, moments)]
    return any(map(Tensor.any, moments)) if moments else bool(states)


def _memory_of(entry: object) -> object:
    """The storage of a tensor, or of this rank's part of it."""
    tensor = local_part(entry) if isinstance(entry, Tensor) else None
    return None if tensor is None or storage_of(tensor) is None else tensor.untyped_storage()


def _position(scheduler: Any) -> int:
    return stored(scheduler, "last_epoch", 0)
