"""One call of a torch function, and what its name says about it."""

import functools
from types import FrameType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor

from gradlab._capture.torch_internals import BASE

ESCAPES = {
    "item": "item",
    "__float__": "item",
    "__int__": "item",
    "tolist": "item",
    "numpy": "numpy",
    "__array__": "numpy",
}
LOOKS = ("__format__", "__repr__", "__bool__")  # these read a value, and give no number
# These fill their first argument from every rank's second.
GATHERS = {"all_gather", "all_gather_single", "all_gather_into_tensor", "all_to_all_single"}
LOSSES = frozenset(
    name
    for name in (*vars(F), *vars(torch))
    if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
)
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "Parameter", "Variable"}
_TAKES_ONLY_SHAPE = {"new_zeros", "new_ones", "new_full", "new_empty", "new", BASE, "grad"}
_TAKES_ONLY_FIRST = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
_TARGET_THIRD = ("cosine_embedding_loss", "margin_ranking_loss")
_OPERANDS = ("input", "tensors", "other")
_KEEPS_VALUES = {"requires_grad_", "detach_", "share_memory_", "unsqueeze_", "squeeze_"}
_NO_TENSORS = frozenset({int, float, bool, str, slice, type(None)})
_IN_PLACE_OPERATORS = {"__setitem__", "__iand__", "__ior__", "__ipow__", "__imod__", "__idiv__"}


class Call(Struct):
    """A call of a torch function, or an access to a tensor's attribute, with its result."""

    name: str  # the function's, or the attribute's for a getter or a setter
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    access: str = ""  # "__get__" or "__set__" for an attribute
    caller: FrameType | None = None  # the frame that made it, if the mode saw it

    def inputs(self) -> list[Tensor]:
        """The tensors whose values go into the result."""
        count = _arguments_read(self.name, self.access)
        return tensors_in(self.arguments() if count is None else self.args[:count])

    @property
    def is_over_lists(self) -> bool:
        """Whether it does one thing for each position in its lists, as `_foreach_add` does."""
        return "_foreach_" in self.name or self.name.startswith("_fused_")

    def inputs_at(self, position: int) -> list[Tensor]:
        """The tensors whose values go into one result of a call over lists."""
        here = slice(position, position + 1)
        return tensors_in(a[here] if isinstance(a, list | tuple) else a for a in self.arguments())

    def arguments(self) -> tuple[Any, ...]:
        args = self.args[1:] if self.name == "new_tensor" else self.args
        return (*args, *self.kwargs.values()) if self.kwargs else args

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def is_loss(self) -> bool:
        """Whether it is one of the losses of `torch.nn.functional`."""
        return self.name in LOSSES

    @property
    def gathers_in_place(self) -> bool:
        """As `dist.all_gather(out, own)` does. DTensors use operators with the same names."""
        return self.name in GATHERS and len(self.args) > 1 and isinstance(self.args[1], Tensor)

    def compares_labels(self) -> bool:
        """Whether it tests two tensors for equality, as for an accuracy."""
        tensors = tensors_in(self.args) if self.name in ("eq", "__eq__") else []
        return len({*map(id, tensors)}) == 2 and not all(t.is_floating_point() for t in tensors)

    def loss_arguments(self) -> tuple[Any, Any]:
        """A loss's predictions and its targets."""
        first = self.argument(0, "input", next(iter(self.inputs()), None))
        return first, self.argument(2 if self.name in _TARGET_THIRD else 1, "target")

    def operands(self) -> tuple[Any, ...]:
        """Its positional arguments, with those operands that were passed by keyword."""
        return (*self.args, *(self.kwargs[key] for key in _OPERANDS if key in self.kwargs))

    def written(self) -> list[Tensor]:
        """The tensors that it changed in place."""
        kwargs = self.kwargs
        if kwargs and kwargs.get("out") is not None:
            return tensors_in((kwargs["out"],))
        if works_in_place(self.name) or (kwargs and kwargs.get("inplace")):
            if self.args:
                return tensors_in(self.args[:1])  # a list, for the _foreach_ functions
            return tensors_in(kwargs.values())[:1]  # as in nn.init.uniform_(tensor=weight)
        return []

    def reduction(self) -> Literal["mean", "sum"] | None:
        how = self.kwargs.get("reduction", self.name)
        return "mean" if how in ("mean", "batchmean") else "sum" if how == "sum" else None

    def cut_kind(self, output: Tensor) -> str:
        """Why the output has no graph, when grad is enabled and an input had one."""
        if self.name in ("detach", "detach_", "data", "grad"):
            return self.name.rstrip("_")
        if self.name in _CONSTRUCTORS:
            return "constructor"
        return "opaque" if output.is_floating_point() or output.is_complex() else "integer"


@functools.cache
def _arguments_read(name: str, access: str) -> int | None:
    """How many of a call's first arguments give their values to its result. None for all."""
    if name in _TAKES_ONLY_FIRST or (name == "grad" and not access):  # `torch.autograd.grad`
        return 1
    return 0 if name in _TAKES_ONLY_SHAPE or name.endswith("_like") else None


@functools.cache
def works_in_place(name: str) -> bool:
    by_name = name[-1] == "_" and name[-2:] != "__" and name not in _KEEPS_VALUES
    return by_name or name in _IN_PLACE_OPERATORS


def tensors_in(values: Any, depth: int = 2) -> list[Tensor]:
    """The tensors among the values, also inside lists and tuples."""
    found = []
    for value in values:
        if (kind := type(value)) in _NO_TENSORS:  # it is slow to say no of a tensor's class
            continue
        if issubclass(kind, Tensor):
            found.append(value)
        elif depth and issubclass(kind, (list, tuple)):
            found += tensors_in(value[:4096], depth - 1)
    return found
