"""Gives modules, parameters and optimizers the names that the user's code has for them."""

import ast
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import executing
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlab._capture import torch_internals as internals
from gradlab._capture.source.namespace import Variable, is_a, variables
from gradlab._capture.source.running import RunningSource
from gradlab._capture.state.registry import Registry
from gradlab._trace.model import ModuleId

_SEARCH_DEPTH = 3
_MAX_ITEMS = 64
_NUMBER = re.compile(r"#\d+$")  # that an earlier round gave to a namesake
_OWN_TABLES = (internals.BUFFERS, internals.PARAMETERS, internals.CHILDREN)
_INSIDE_ACCELERATE = re.compile(r"\._(models|optimizers)\[")
_MODULE_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}


def assign_names(registry: Registry, given: Mapping[str, Any], frames: list[FrameType]) -> None:
    """Names in `given` win. Anything that no variable leads to keeps the name that it has."""
    found = [v for v in variables(frames, _SEARCH_DEPTH) if not _INSIDE_ACCELERATE.search(v.path)]
    namer = _Namer(registry)
    for name, value in given.items():
        namer.name(value, name)
    for variable in _outermost_modules(registry, found):
        namer.name(variable.value, _short(variable))
    for module, key in registry.modules.items():
        info = registry.record.modules[key]
        if info.parent is None:
            namer.name(module, info.name or type(_unwrapped(module)).__name__)
    namer.name_held_tensors()
    for variable in sorted(found, key=_is_alias):
        if is_a(variable.value, Optimizer):
            namer.name(variable.value, _short(variable))
        elif is_a(variable.value, Tensor):
            tracked = registry.params.get(variable.value)
            if tracked is not None and not tracked.named:
                namer.name(variable.value, _short(variable))
    for tensor, tracked in registry.params.items():  # such as those of another thread's loop
        if tracked.owned and tracked.named and tracked.info.module is None:
            namer.name(tensor, tracked.info.name)
    for optimizer, optimizer_key in registry.optimizers.items():
        namer.name(optimizer, registry.record.optimizers[optimizer_key].name)


class _Namer:
    """One round of naming, in which the first name offered for an object stands."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._done: set[int] = set()
        self._taken: set[str] = set()

    def name(self, value: Any, name: str) -> None:
        while is_a(value, Optimizer) and (inner := _inner_optimizer(value)) is not None:
            value = inner
        if is_a(value, nn.Module):
            if id(value) not in self._done:
                fresh = id(_unwrapped(value)) not in self._done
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
        for module, key in registry.modules.items() if nameless else ():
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
                if param is not None:
                    self._name_param(param, f"{name}.{attribute}", key)
            for attribute, value in [*vars(module).items()]:
                if is_a(value, Tensor) and self._registry.params.get(value) is not None:
                    self._name_param(value, f"{name}.{attribute}", key)
            for attribute, child in reversed(list(internals.children_of(module).items())):
                if child is not None and _wraps(module, attribute):
                    pending.append((child, name, parent))
                elif child is not None:
                    pending.append((child, f"{name}.{attribute}", key))

    def _name_param(self, tensor: Tensor, name: str, module: ModuleId | None) -> None:
        if self._first(tensor):
            tracked = self._registry.track(tensor)
            tracked.info.name, tracked.info.module = self._unique(name), module
            tracked.named = True

    def _first(self, value: object) -> bool:
        new = id(value) not in self._done
        self._done.add(id(value))
        return new

    def _unique(self, name: str) -> str:
        name = _NUMBER.sub("", name)
        unique, count = name, 1
        while unique in self._taken:
            count += 1
            unique = f"{name}#{count}"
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


def _outermost_modules(registry: Registry, found: list[Variable]) -> list[Variable]:
    """Variables that hold a module in use, best name first."""
    children = {
        f"{variable.path}.{attribute}"
        for variable in found
        if is_a(variable.value, nn.Module)
        for attribute in vars(variable.value).get(internals.CHILDREN, {}).keys()  # noqa: SIM118
    }
    ranked = []
    for variable in found:
        module = variable.value
        built = is_a(module, nn.Module) and internals.CHILDREN in vars(module)
        if built and variable.path not in children:
            params = list(nn.Module.parameters(module))
            if any(registry.find(param) is not None for param in params):
                # A bare container only bundles models that may have better names of their own.
                bundle = is_a(module, nn.ModuleList | nn.ModuleDict)
                wrapper = _unwrapped(module) is not module
                vague = variable.path == "self" or wrapper
                rank = (_is_loop_variable(variable), bundle, -len(params), variable.depth, vague)
                ranked.append((rank, variable))
    return [variable for _, variable in sorted(ranked, key=lambda pair: pair[0])]


def _is_alias(variable: Variable) -> bool:
    """A loop variable or a helper's argument says less than the name that it stands in for."""
    code = variable.frame.f_code
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return variable.path in arguments or _is_loop_variable(variable)


def _is_loop_variable(variable: Variable) -> bool:
    return variable.path in _loop_variables(RunningSource.for_frame(variable.frame))


@functools.lru_cache(maxsize=64)
def _loop_variables(source: executing.Source) -> set[str]:
    nodes = ast.walk(source.tree) if source.tree is not None else ()
    targets = (node.target for node in nodes if isinstance(node, ast.For))
    return {
        name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)
    }


def _short(variable: Variable) -> str:
    if variable.path == "self":
        return type(variable.value).__name__
    return variable.path.removeprefix("self.")


def _wraps(module: nn.Module, attribute: str) -> bool:
    if attribute == "module":
        return any(kind.__name__ in _MODULE_WRAPPERS for kind in type(module).__mro__)
    return attribute in internals.WRAPPED_AS


def _unwrapped(module: nn.Module) -> nn.Module:
    for attribute, child in internals.children_of(module).items():
        if child is not None and _wraps(module, attribute):
            return _unwrapped(child)
    return module


def _inner_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """The real optimizer in a wrapper that has no parameter groups of its own."""
    attributes = vars(optimizer)
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    if "param_groups" in attributes:
        return None
    if type(inner).__name__.startswith("DeepSpeedZero"):
        inner = vars(inner).get("optimizer")
    return inner if is_a(inner, Optimizer) else None
