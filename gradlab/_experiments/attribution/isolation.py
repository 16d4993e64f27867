"""Copies a Python function with all that it can reach, so that running the copy changes nothing.

The copy has its own globals and closure. Tensors and containers are copied as well, and any other
object is replaced by a stand-in that gives out copies of its attributes. The only real functions
within its reach compute a value from their arguments. This guards against side effects in ordinary
code, and is no security boundary.
"""

import builtins
import dis
import enum
import functools
import inspect
import numbers
import types
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import grad as convolution_gradients

from gradlab._capture.measure.tensors import readable

_IMMUTABLE = (
    *(type(None), type(...), numbers.Number, np.bool_, np.ufunc, str, bytes, slice, range),
    *(enum.Enum, enum.EnumType, torch.Size, torch.dtype, torch.device, torch.layout),
    *(torch.memory_format, torch.finfo, torch.iinfo),
)
_PURE_BUILTINS = (
    *(abs, all, any, bool, complex, dict, divmod, enumerate, filter, float, getattr, hasattr, int),
    *(isinstance, iter, len, list, map, max, min, next, pow, range, reversed, round, set, setattr),
    *(slice, sorted, str, sum, tuple, zip),
)
# torch's list of its operations leaves out these, which take no tensor or compute none.
_OTHER_OPERATIONS = (
    *(torch.arange, torch.as_tensor, torch.empty, torch.eye, torch.full, torch.linspace),
    *(torch.ones, torch.tensor, torch.zeros, torch.normal, torch.rand, torch.randint, torch.randn),
    *(torch.rand_like, torch.randint_like, torch.randn_like, torch.randperm),
    *(torch.enable_grad, torch.no_grad, torch.is_grad_enabled, torch.is_tensor),
    *(Tensor, torch.Size, torch.device, torch.finfo, torch.iinfo),
    *(
        function
        for name, function in vars(convolution_gradients).items()
        if name.startswith("conv")
    ),
)
_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_ABSENT = object()


class Refused(Exception):
    """The copy needs something that cannot be copied. The text completes "it ..."."""


class Isolation:
    """One set of copies. An object that is reached twice has one copy."""

    def __init__(self) -> None:
        self.refusal: Refused | None = None  # kept, in case the copy catches it
        self.tensors: list[Tensor] = []
        self._copies: dict[int, tuple[object, Any]] = {}  # with the original, to hold its id
        self._globals: dict[int, dict[str, Any]] = {}  # by the id of the original
        self.attributes: dict[tuple[int, str], Any] = {}  # of stand-ins, by the original's id

    def copy(self, value: Any, label: str) -> Any:
        """The value's copy. `label` is what the function's code calls it, for messages."""
        if issubclass(type(value), _IMMUTABLE) or _is_pure(value):
            return value
        if id(value) not in self._copies:
            self._remember(value, self._new_copy(value, label))
        return self._copies[id(value)][1]

    def close(self) -> None:
        """Free the copies now. They refer to one another, and may hold a device's memory."""
        for scope in self._globals.values():
            scope.clear()
        self._copies.clear()
        self.attributes.clear()
        self.tensors.clear()

    def refuse(self, problem: str) -> NoReturn:
        self.refusal = Refused(problem)
        raise self.refusal

    def _remember(self, value: object, copy: Any) -> Any:
        self._copies[id(value)] = (value, copy)
        return copy

    def _new_copy(self, value: Any, label: str) -> Any:
        kind = type(value)
        if value is print:
            return lambda *_, **__: None
        if issubclass(kind, Tensor):
            return self._tensor(value, label)
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if kind in (tuple, set, frozenset):
            return kind(self.copy(item, label) for item in value)
        if kind is list:
            items = self._remember(value, [])
            items += [self.copy(item, label) for item in value]
            return items
        if kind is dict:
            table = self._remember(value, {})
            table |= {self.copy(k, label): self.copy(v, label) for k, v in list(value.items())}
            return table
        if kind is types.MethodType:
            function, owner = self.copy(value.__func__, label), self.copy(value.__self__, label)
            return functools.partial(function, owner)
        if kind is types.FunctionType and not f"{value.__module__}.".startswith("torch."):
            return self.function(value, label)
        return _StandIn(self, value, label)

    def _tensor(self, tensor: Tensor, label: str) -> Tensor:
        if not readable(tensor):
            self.refuse(f"uses `{label}`, which is no plain tensor")
        copy = self._remember(tensor, tensor.detach().clone().requires_grad_(tensor.requires_grad))
        vars(copy).update(self.copy(vars(tensor), label))
        self.tensors.append(copy)
        return copy

    def function(self, function: Any, label: str) -> Any:
        """The copy of a Python function, even if it is one of torch's own."""
        names, problem = _needs(function.__code__)
        if problem:
            return lambda *_, **__: self.refuse(problem)
        # torch's C++ code imports through the builtins of the frame that calls it.
        scope = self._globals.setdefault(id(function.__globals__), {"__builtins__": builtins})
        cells = function.__closure__ or ()
        new = {id(cell): cell for cell in cells if id(cell) not in self._copies}
        for cell in new.values():
            self._remember(cell, types.CellType())
        closure = tuple(self._copies[id(cell)][1] for cell in cells)
        copy = types.FunctionType(function.__code__, scope, closure=closure)
        self._remember(function, copy)
        for name, cell, own in zip(function.__code__.co_freevars, cells, closure, strict=True):
            if id(cell) in new and cell != types.CellType():  # an empty cell has no contents
                own.cell_contents = self.copy(cell.cell_contents, name)
        for name in names - scope.keys():
            value = function.__globals__.get(name, vars(builtins).get(name, _ABSENT))
            if value is not _ABSENT:
                scope[name] = self.copy(value, name)
        copy.__defaults__ = self.copy(function.__defaults__, label)
        copy.__kwdefaults__ = self.copy(function.__kwdefaults__, label)
        vars(copy).update(self.copy(vars(function), label))
        return copy

    def attribute(self, owner: Any, name: str, label: str) -> Any:
        """The copy of an attribute, found without running any of the owner's own code."""
        if name.startswith("__"):
            self.refuse(f"uses `{label}`")
        value = inspect.getattr_static(owner, name, _ABSENT)
        is_class = issubclass(type(owner), type)
        if value is _ABSENT:
            if inspect.getattr_static(owner, "__getattr__", None) is not None:
                self.refuse(f"uses `{label}`")
            return _ABSENT
        if not is_class and value is not inspect.getattr_static(type(owner), name, _ABSENT):
            return self.copy(value, label)
        if type(value) in _FIELDS and not is_class:
            return self.copy(value.__get__(owner), label)
        if type(value) in (types.FunctionType, staticmethod, classmethod):
            bound = value.__get__(None, owner) if is_class else value.__get__(owner, type(owner))
            return self.copy(bound, label)
        if type(value) is property and not is_class:
            return self.copy(value.fget, label)(self.copy(owner, label))
        if hasattr(type(value), "__get__"):
            self.refuse(f"uses `{label}`")
        return self.copy(value, label)


class _StandIn:
    """An object whose attributes can be read and set, and that refuses every other use."""

    def __init__(self, isolation: Isolation, original: object, label: str) -> None:
        object.__setattr__(self, "fields", (isolation, original, label))

    def __getattribute__(self, name: str) -> Any:
        isolation, original, label = _fields(self)
        key = (id(original), name)
        if key not in isolation.attributes:
            isolation.attributes[key] = isolation.attribute(original, name, f"{label}.{name}")
        if isolation.attributes[key] is _ABSENT:
            raise AttributeError(f"`{label}` has no attribute {name!r}")
        return isolation.attributes[key]

    def __setattr__(self, name: str, value: object) -> None:
        isolation, original, _ = _fields(self)
        isolation.attributes[id(original), name] = value

    def __delattr__(self, name: str) -> None:
        setattr(self, name, _ABSENT)

    def __bool__(self) -> bool:
        isolation, original, label = _fields(self)
        if hasattr(type(original), "__bool__") or hasattr(type(original), "__len__"):
            isolation.refuse(f"uses `{label}`")
        return True

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        isolation, _, label = _fields(self)
        isolation.refuse(f"calls `{label}`")

    def _refuse(self, *args: object) -> Any:
        isolation, _, label = _fields(self)
        isolation.refuse(f"uses `{label}`")

    __eq__ = __getitem__ = __setitem__ = __iter__ = __len__ = __enter__ = __exit__ = _refuse
    __hash__ = object.__hash__


def _fields(stand_in: _StandIn) -> tuple[Isolation, object, str]:
    """The stand-in's own data. Its attributes are all the original's."""
    return object.__getattribute__(stand_in, "fields")


@functools.cache
def _pure_functions() -> dict[int, object]:
    operations = [
        f for group in torch.overrides.get_overridable_functions().values() for f in group
    ]
    errors = [kind for kind in vars(builtins).values() if _is_error_class(kind)]
    return {id(f): f for f in (*operations, *_OTHER_OPERATIONS, *_PURE_BUILTINS, *errors)}


def _is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _is_pure(value: Any) -> bool:
    in_math = type(value) is types.BuiltinFunctionType and value.__module__ == "math"
    return in_math or id(value) in _pure_functions()


@functools.lru_cache(maxsize=256)
def _needs(code: types.CodeType) -> tuple[frozenset[str], str | None]:
    """The globals that the code reads, and what it does that no copy can contain."""
    names, problem = set(), None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            problem = f"imports `{step.argval}`"
        elif step.opname == "LOAD_BUILD_CLASS":
            problem = "defines a class"
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "backward":
            problem = "calls `backward` itself"
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_names, inner_problem = _needs(inner)
            names, problem = names | inner_names, problem or inner_problem
    return frozenset(names), problem
