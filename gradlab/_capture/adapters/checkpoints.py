"""Notes what a run restored from a checkpoint, and the state that its optimizer then began with."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradlab._capture.adapters.base import Adapter
from gradlab._capture.registry import Live, held_by
from gradlab._capture.weak import WeakTable
from gradlab._trace.events import Resume, Step
from gradlab._trace.model import ParamId, SiteId

# The names that Accelerate and transformers' Trainer save an optimizer under.
_OPTIMIZER_FILES = ("optimizer.bin", "optimizer.pt")


@dataclass
class _Loaded:
    site: SiteId | None
    # Where optimizer state was saved with it, and for how many parameters, if that is known.
    saved_state: dict[str, int | None] = field(default_factory=dict)


@dataclass
class _OptimizerHistory:
    restored: SiteId | None = None
    schedulers: WeakTable[SiteId | None] = field(default_factory=WeakTable)
    stepped: bool = False


class Checkpoints(Adapter):
    def install(self, module: Any) -> None:
        self._read: WeakTable[_Loaded] = WeakTable()  # by tensor read from a file
        self._restored: dict[ParamId, _Loaded] = {}
        self._state_loaded: dict[ParamId, SiteId | None] = {}  # by any optimizer, since a step
        self._optimizers: WeakTable[_OptimizerHistory] = WeakTable()
        self._opened: Resume | None = None
        patches = self.probe.patches
        patches.around(torch, "load", self.load_file)
        patches.around(nn.Module, "load_state_dict", self._load_weights)
        patches.around(Optimizer, "load_state_dict", self._load_optimizer)
        patches.around(LRScheduler, "__init__", self._schedule)
        patches.on_undo(self._read.clear)

    def load_file(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self.recorder.mode.absent():
            content = original(*args, **kwargs)
        self.probe.safely(self._note_file, args[0] if args else None, content)
        return content

    def _note_file(self, file: Any, content: Any) -> None:
        loaded = _Loaded(self.probe.sites.here())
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

    def _load_weights(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.probe.safely(self._note_weights, module, args[0] if args else kwargs.get("state_dict"))
        return original(module, *args, **kwargs)

    def _note_weights(self, module: nn.Module, state: Any) -> None:
        if not isinstance(state, dict):
            return
        for name, param in module.named_parameters():
            if (loaded := self._read.get(state.get(name))) is not None:
                restored = _Loaded(self.probe.sites.here(), loaded.saved_state)
                self._restored[self.probe.registry.track(param).id] = restored

    def _history(self, optimizer: Any) -> _OptimizerHistory:
        while "param_groups" not in vars(optimizer) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return self._optimizers.get(optimizer) or self._optimizers.set(
            optimizer, _OptimizerHistory()
        )

    def _load_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        self.probe.safely(self._note_optimizer, optimizer)
        return result

    def _note_optimizer(self, optimizer: Any) -> None:
        history = self._history(optimizer)
        # Accelerate's `prepare` loads an optimizer's own state back, which is no resume.
        if history.restored is None and any(optimizer.state.values()):
            history.restored = self.probe.sites.here()
            held = self.probe.registry.own(held_by(optimizer))
            self._state_loaded |= {tracked.id: history.restored for tracked in held}

    def _schedule(self, original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self.probe.safely(self._note_scheduler, scheduler)

    def _note_scheduler(self, scheduler: Any) -> None:
        self._history(scheduler.optimizer).schedulers.set(scheduler, self.probe.sites.here())

    def before_step(self, optimizer: Any, params: list[Live], fields: dict[str, Any]) -> None:
        history = self._history(optimizer)
        if history.stepped:
            return
        history.stepped = True
        restored = sorted(self._restored.keys() & {tracked.id for _, tracked in params})
        if not restored:
            return
        loaded, state_loaded = self._restored[restored[0]], self._state_loaded.get(restored[0])
        for param in restored:  # once they have trained, a new optimizer begins a new phase
            del self._restored[param]
            self._state_loaded.pop(param, None)
        self._opened = event = self.probe.emit(
            Resume,
            loaded.site,
            optimizer=self.probe.registry.optimizers.get(optimizer),
            params=tuple(restored),
            saved_state=loaded.saved_state,
            state_restored_at=state_loaded if history.restored is None else history.restored,
            had_state=any(optimizer.state.values()),
        )
        if schedulers := history.schedulers.items():
            scheduler, event.scheduler_site = max(schedulers, key=lambda s: s[0].last_epoch)
            event.scheduler, event.schedule_position = (
                type(scheduler).__name__,
                scheduler.last_epoch,
            )

    def after_step(self, optimizer: Any, params: list[Live], event: Step) -> None:
        if self._opened is not None:
            self._opened.keeps_state = any(optimizer.state.values())
            self._opened = None


class SafeTensors(Adapter):
    needs = "safetensors.torch"

    def install(self, module: Any) -> None:
        checkpoints = next(a for a in self.recorder.adapters.active if isinstance(a, Checkpoints))
        self.probe.patches.around(module, "load_file", checkpoints.load_file)
