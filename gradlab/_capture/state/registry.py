"""The parameters, modules and optimizers that have been discovered."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import torch
from msgspec import Struct
from torch import Tensor, nn

from gradlab._capture.distributed.dtensors import is_dtensor
from gradlab._capture.measure.tensors import dtype_name
from gradlab._capture.measure.weight_samples import WeightSample
from gradlab._capture.source.attributes import groups_of, is_training
from gradlab._capture.source.sites import Sites, calling_modules
from gradlab._capture.source.wrappers import unwrapped
from gradlab._capture.state.marks import Marks
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import children_of, parameters_of
from gradlab._trace.model import (
    Grads,
    Module,
    ModuleId,
    NodeId,
    Optimizer,
    OptimizerId,
    Parameter,
    ParamId,
    SiteId,
    Stats,
)
from gradlab._trace.record import Record

_MOST_GROUPS = 256  # besides one for each parameter
_LASTING_PASSES = 3  # a tensor that nothing owns and that dies after fewer was an input


class Clock:
    """Gives nodes and events their ids, which therefore also say what came first."""

    now = 0

    def tick(self) -> Any:
        self.now += 1
        return self.now


@dataclass(slots=True, eq=False)
class Tracked:
    """A parameter's state as last seen."""

    id: ParamId
    info: Parameter
    loop: int | None = None  # the training loop that it belongs to
    stats: Stats | None = None
    grad_token: tuple[int, int] | None = None
    leaf: NodeId | None = None
    weights: WeightSample | None = None  # kept while no optimizer steps it
    passes: int = 0  # backward passes that reached it
    owned: bool = False  # by a module that ran, by an optimizer, or named by the user
    stepped: bool = False
    by_hand: bool = False  # the user's own code applies its gradient
    named: bool = False
    applied_passes: int = 0  # `passes`, at its last update by hand
    scale: float = 1.0  # the loss scale that `.grad` carries
    sharded: bool = False
    engine_holds_grad: bool = False  # `.grad` says nothing; an adapter reports it
    read_shards: Callable[[set[ParamId]], Grads] | None = None  # if it can at any call


Live = tuple[Tensor, Tracked]


class Held(Struct):
    """An optimizer's parameters. `ids` is one object for as long as it holds the same ones."""

    key: OptimizerId
    params: list[Live]
    ids: tuple[ParamId, ...]


class Registry:
    """Pairs live tensors, modules and optimizers with their entries in the record.

    It alone adds such entries. Its references are weak.
    """

    def __init__(self, record: Record, sites: Sites) -> None:
        self.record, self._sites = record, sites
        self.clock = Clock()
        self.marks: WeakTable[Marks] = WeakTable()
        self.params: WeakTable[Tracked] = WeakTable(on_death=self._note_death)
        self.twins: WeakTable[Tracked] = WeakTable()  # stand-ins that the forward pass uses
        self.modules: WeakTable[ModuleId] = WeakTable()
        self.optimizers: WeakTable[OptimizerId] = WeakTable()
        # The sets of tensors that calls were given, by the tensors' addresses.
        self._groups: dict[tuple[int, ...], tuple[list[Tracked], tuple[ParamId, ...]]] = {}
        self._copies: WeakTable[tuple[SiteId | None, int]] = WeakTable()  # where and when made
        self._first_made_at: dict[SiteId, Parameter] = {}
        self._strays: WeakTable[bool] = WeakTable()  # modules that ran, and belong to no model
        self._modes: dict[ModuleId, bool] = {}  # `training`, as each module last ran
        # By table. Folding takes entries out, and their ids are not given again.
        self._ids: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.given: WeakTable[str] = WeakTable()  # the names that the user chose
        self.other_tables: WeakTable[bool] = WeakTable()  # those of observers, by tensor
        self.freed: list[Tracked] = []  # those that may have been updated by hand just before
        self.discoveries = 0  # grows whenever there is something new to name
        self.regroupings = 0  # grows whenever a call is given another set of tensors
        self.any_sharded = False  # spares most runs the search for such a parameter
        self.any_replicated = False  # by `nn.DataParallel`

    def forget_tensors(self) -> None:
        """Leave no weak reference behind on the user's tensors."""
        for table in self.tables_by_tensor():
            table.clear()
        self._groups.clear()

    def tables_by_tensor(self) -> list[WeakTable[Any]]:
        others = (table for table, _ in self.other_tables.items())
        return [self.marks, self.params, self.twins, self.given, *others]

    def marks_of(self, tensor: Tensor) -> Marks:
        return self.marks.get(tensor) or self.marks.set(tensor, Marks())

    def find(self, tensor: Tensor) -> Tracked | None:
        return self.params.get(tensor) or self.twins.get(tensor)

    def live(self, tensors: list[Tensor]) -> list[Live]:
        return self.group(tensors)[0]

    def group(self, tensors: list[Tensor]) -> tuple[list[Live], tuple[ParamId, ...]]:
        """The tensors with their states, and their ids. It is a lookup from the second time on."""
        self.params.report_deaths()  # a new tensor may have a dead one's address
        if (known := self._groups.get(addresses := tuple(map(id, tensors)))) is None:
            if len(self._groups) > _MOST_GROUPS + len(self.params):
                self._groups.clear()
            self.regroupings += 1
            owned = self.own(tensors)
            known = self._groups[addresses] = owned, tuple(tracked.id for tracked in owned)
        return [*zip(tensors, known[0], strict=True)], known[1]

    def track(self, tensor: Tensor) -> Tracked:
        """The state of a tensor that can collect `.grad`, which is registered if it is new."""
        tracked = self.find(tensor)
        if tracked is None:
            self.params.report_deaths()
            marks = self.marks.get(tensor) or Marks()
            param = ParamId(next(self._ids["params"]))
            info = self.record.params[param] = Parameter(
                name=self._target(marks.site) or f"tensor#{param}",
                shape=(),
                dtype="",
                seen=self.clock.now,
                plain=not isinstance(tensor, nn.Parameter),
                trainable=False,
                created=marks.site,
                created_at=marks.time,
                initialized=marks.initialized,
                from_frozen=marks.from_frozen,
                transient=True,
            )
            tracked = self.params.set(tensor, Tracked(param, info, sharded=is_dtensor(tensor)))
            describe(tensor, info)
            # An input that needs a gradient is new in each step, and its name is sought once.
            earlier = self._first_made_at.setdefault(marks.site, info) if marks.site else info
            if info.plain and earlier.transient and earlier is not info:
                info.name = earlier.name
            else:
                self.discoveries += 1
            self.any_sharded |= tracked.sharded
        return tracked

    def _target(self, site: SiteId | None) -> str | None:
        """The name that a new tensor was assigned to, also where a helper returned it."""
        target = None
        for info in map(self.record.sites.__getitem__, self.record.stack(site)):
            target = info.target or target
            if not info.returned:
                break
        return target

    def own(self, tensors: Iterable[Tensor]) -> list[Tracked]:
        """Track tensors that are known to be part of a model, and no mere inputs."""
        owned = [self.track(tensor) for tensor in tensors]
        for tracked in owned:
            tracked.owned = tracked.info.owned = True
            tracked.info.transient = False
        return owned

    def is_parameter(self, held: Tensor | None) -> bool:
        """For what a module holds as one. A meta-learner's clone holds computed tensors."""
        return held is not None and (held.is_leaf or self.find(held) is not None)

    def adopt(self, root: nn.Module) -> None:
        """Register a module tree and its parameters.

        They are named for the root's class, since a layer may be gone before names are sought.
        """
        pending: list[tuple[nn.Module, str, ModuleId | None]] = [(root, "", None)]
        visited = set()
        while pending:
            module, name, parent = pending.pop()
            if id(module) in visited:
                continue
            visited.add(id(module))
            key = self.modules.get(module)
            if key is None:
                key = self.modules.set(module, ModuleId(next(self._ids["modules"])))
                bundles = isinstance(module, nn.ModuleList | nn.ModuleDict)
                name = name or type(unwrapped(module)).__name__
                info = Module(name, type(module).__name__, parent, collection=bundles)
                info.written_by = self._author_of(module)
                self.record.modules[key] = info
                self.discoveries += 1
            if parent is not None and key not in self.record.lineage(parent, built=True):
                self.record.modules[key].holder = parent
            name = self.record.modules[key].name
            params = {a: p for a, p in parameters_of(module).items() if self.is_parameter(p)}
            for attribute, tracked in zip(params, self.own(params.values()), strict=True):
                if tracked.info.module is None:
                    tracked.info.module = key
                    if not tracked.named:
                        tracked.info.name = f"{name}.{attribute}"
            for attribute, child in reversed(children_of(module).items()):
                if child is not None:
                    pending.append((child, f"{name}.{attribute}", key))

    def _author_of(self, module: nn.Module) -> Literal["user", "library"] | None:
        author = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
        if author in (nn.Module, nn.Sequential):
            return None
        return "library" if author.__name__ in self._sites.library_classes(module) else "user"

    def current_module(self, frame: FrameType | None = None) -> ModuleId | None:
        """The innermost running module that belongs to a tree with parameters."""
        for module in calling_modules(frame):
            key = self.modules.get(module)
            if key is None and not self._strays.get(module):
                self._adopt_running()
                if (key := self.modules.get(module)) is None:
                    self._strays.set(module, True)
            if key is not None:
                self._modes[key] = is_training(module)
                return key
        return None

    def _adopt_running(self) -> None:
        """Register the running modules that are new, if they or their parent have parameters."""
        outer = None  # the last that is known
        for module in reversed([*calling_modules()]):
            if self.modules.get(module) is None:
                has_params = has_weights(module)
                siblings = children_of(outer).values() if outer is not None else ()
                if outer is not None and (has_params or any(module is s for s in siblings)):
                    self.adopt(outer)  # it may have been added since
                if has_params and self.modules.get(module) is None:
                    self.adopt(module)
            if self.modules.get(module) is not None:
                outer = module

    def settle_modes(self) -> None:
        """Called at a backward pass or a step, so that an evaluation alone changes no mode."""
        for key, training in self._modes.items():
            if key in self.record.modules:  # or it has since been folded
                self.record.modules[key].training = training
        self._modes.clear()

    def note_copy(self, optimizer: torch.optim.Optimizer, site: SiteId | None) -> None:
        """An unpickled or copied optimizer may be a mere snapshot, so it counts only once used."""
        self._copies.set(optimizer, (site, self.clock.tick()))

    def optimizer(
        self, optimizer: Any, created: SiteId | None = None, tensors: list[Tensor] | None = None
    ) -> Held:
        """Register the optimizer with the parameters that it now holds, or else with `tensors`."""
        key = self.optimizers.get(optimizer)
        if key is None:
            key = self.optimizers.set(optimizer, OptimizerId(next(self._ids["optimizers"])))
            kind, bases = type(optimizer).__name__, self._sites.library_classes(optimizer)
            born = 0 if created is None else self.clock.tick()
            created, born = self._copies.get(optimizer) or (created, born)
            self.record.optimizers[key] = Optimizer(kind, kind, (), created, born, bases=bases)
            self.discoveries += 1
        params, ids = self.group(held_by(optimizer) if tensors is None else tensors)
        self.record.optimizers[key].params = ids
        return Held(key, params, ids)

    def _note_death(self, tracked: Tracked) -> None:
        if tracked.passes > tracked.applied_passes and not tracked.stepped:
            self.freed.append(tracked)
        if tracked.owned:
            self._groups.clear()
        elif not tracked.by_hand and tracked.passes < _LASTING_PASSES:
            tracked.info.transient = True


def held_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    tensors: list[Tensor] = []
    for group in groups_of(optimizer):
        tensors += group["params"]
    return tensors


def has_weights(module: nn.Module) -> bool:
    return next(nn.Module.parameters(module), None) is not None


def form_of(module: nn.Module) -> int:
    """A number that is the same for models of one class whose parameters have the same shapes."""
    named = nn.Module.named_parameters(module)
    shapes = (name if nn.parameter.is_lazy(param) else (name, param.shape) for name, param in named)
    return hash((type(module), *shapes))


def describe(tensor: Tensor, info: Parameter) -> None:
    """Refresh what `.to()` and lazy modules can change after discovery."""
    if not nn.parameter.is_lazy(tensor) and not tensor.is_nested:
        info.shape = tuple(vars(tensor).get("ds_shape", tensor.shape))  # ZeRO-3 empties it
    info.dtype = dtype_name(tensor)
