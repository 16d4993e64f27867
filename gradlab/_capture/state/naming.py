"""Gives modules, parameters and optimizers the names that the user's code has for them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradlab._capture import torch_internals as internals
from gradlab._capture.source.names import Names
from gradlab._capture.source.namespace import is_a
from gradlab._capture.source.sites import Sites
from gradlab._capture.source.wrappers import inner_optimizer, unwrapped, wraps
from gradlab._capture.state.registry import Registry
from gradlab._trace.model import ModuleId

_MAX_ITEMS = 64
_NUMBER = re.compile(r"#\d+$")  # that an earlier round gave to a namesake
_ANY_NUMBER = re.compile(r"#\d+")
_KEYED = re.compile(r"\.(\w+)\[")  # an attribute that is indexed
_OWN_TABLES = (internals.BUFFERS, internals.PARAMETERS, internals.CHILDREN)


def assign_names(registry: Registry, sites: Sites) -> None:
    """The user's own choices win. Anything that no variable leads to keeps the name that it has."""
    names, namer = Names(sites), _Namer(registry)
    for value, name in registry.given.items():
        namer.name(value, name)
    for module, name in names.of_models(lambda param: registry.find(param) is not None):
        namer.name(module, name)
    for module, key in registry.modules.items():
        info = registry.record.modules[key]
        if info.parent is None:
            namer.name(module, info.name)
    namer.name_held_tensors()
    for optimizer, name in names.of_optimizers():
        namer.name(optimizer, name)
    for tensor, name in names.of_tensors():
        if (known := registry.params.get(tensor)) is not None and not known.named:
            namer.name(tensor, name)
    for tensor, tracked in registry.params.items():  # such as those of another thread's loop
        if tracked.owned and tracked.named and tracked.info.module is None:
            namer.name(tensor, tracked.info.name)
    for optimizer, optimizer_key in registry.optimizers.items():
        namer.name(optimizer, registry.record.optimizers[optimizer_key].name)
    _note_containers(registry, sites)


def _note_containers(registry: Registry, sites: Sites) -> None:
    """A name such as `model.layers[0].bias` says which attribute of which module hides it."""
    record = registry.record
    modules = {record.modules[key].name: module for module, key in registry.modules.items()}
    for _, tracked in registry.params.items():
        info = tracked.info
        for key in () if info.plain or tracked.stepped else _KEYED.finditer(info.name):
            if (holder := modules.get(info.name[: key.start()])) is not None:
                info.container = sites.of_attribute(type(holder), key[1], info.created)


def without_number(name: str) -> str:
    """`model.fc.bias`, also for a namesake's `model#2.fc.bias`."""
    return _ANY_NUMBER.sub("", name)


class _Namer:
    """One round of naming, in which the first name offered for an object stands."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._done: set[int] = set()
        self._taken: set[str] = set()
        self._namesakes: Counter[str] = Counter()

    def name(self, value: Any, name: str) -> None:
        while is_a(value, Optimizer) and (inner := inner_optimizer(value)) is not None:
            value = inner
        if is_a(value, nn.Module):
            if id(value) not in self._done:
                fresh = id(unwrapped(value)) not in self._done
                self._name_tree(value, self._unique(name) if fresh else name)
        elif is_a(value, Tensor):
            self._name_param(value, name, None)
        elif (key := self._registry.optimizers.get(value)) is not None and self._first(value):
            self._registry.record.optimizers[key].name = self._unique(name)

    def name_held_tensors(self) -> None:
        """Plain tensors that a module keeps as buffers, on its class or in a container."""
        registry = self._registry
        nameless = {
            id(tensor)
            for tensor, tracked in registry.params.items()
            # An input is new at each step, and is not worth a search.
            if tracked.info.plain and id(tensor) not in self._done
            if tracked.owned or tracked.passes or not registry.record.steps
        }
        if not nameless:
            return
        for module, key in registry.modules.items():
            for path, value in _holdings(module):
                if id(value) in nameless:
                    self._name_param(value, f"{registry.record.modules[key].name}.{path}", None)

    def _name_tree(self, root: nn.Module, root_name: str) -> None:
        self._registry.adopt(root)
        pending: list[tuple[nn.Module, str, ModuleId | None]] = [(root, root_name, None)]
        while pending:
            module, name, parent = pending.pop()
            key = self._registry.modules.get(module)
            if key is None or not self._first(module):
                continue
            info = self._registry.record.modules[key]
            info.name, info.parent = name, parent
            self._taken.add(name)
            for attribute, param in internals.parameters_of(module).items():
                if self._registry.is_parameter(param):
                    self._name_param(param, f"{name}.{attribute}", key)
            for attribute, value in [*vars(module).items()]:
                if is_a(value, Tensor) and self._registry.params.get(value) is not None:
                    self._name_param(value, f"{name}.{attribute}", key)
            for attribute, child in reversed(list(internals.children_of(module).items())):
                if child is not None and wraps(module, attribute):
                    pending.append((child, name, parent))
                elif child is not None:
                    pending.append((child, f"{name}.{attribute}", key))

    def _name_param(self, tensor: Tensor, name: str, module: ModuleId | None) -> None:
        if self._first(tensor):
            tracked = self._registry.track(tensor)
            tracked.info.name, tracked.info.module = self._unique(name), module
            tracked.info.aliases, tracked.named = (), True
        elif module is not None and name != (info := self._registry.track(tensor).info).name:
            info.aliases += (name,)

    def _first(self, value: object) -> bool:
        new = id(value) not in self._done
        self._done.add(id(value))
        return new

    def _unique(self, name: str) -> str:
        unique = name = _NUMBER.sub("", name)
        while unique in self._taken:
            self._namesakes[name] += 1
            unique = f"{name}#{self._namesakes[name] + 1}"
        self._taken.add(unique)
        return unique


def _holdings(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its buffers, its class's attributes, and the items of its lists and dicts."""
    yield from internals.buffers_of(module).items()
    yield from vars(type(module)).items()
    for name, value in [*vars(module).items()]:
        if type(value) in (list, tuple):
            yield from ((f"{name}[{i}]", item) for i, item in enumerate(value[:_MAX_ITEMS]))
        elif type(value) is dict and name not in _OWN_TABLES:
            items = [*itertools.islice(value.items(), _MAX_ITEMS)]
            yield from ((f"{name}[{k!r}]", item) for k, item in items if type(k) in (str, int))
