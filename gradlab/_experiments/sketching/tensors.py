"""Sketches the tensors that outlast a step: parameters and buffers."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradlab._capture.context import Context
from gradlab._capture.distributed.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import PatchedCall
from gradlab._capture.state.registry import Live
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import (
    CHILDREN,
    buffers_of,
    children_of,
    unsaved_buffers_of,
    version_of,
)
from gradlab._capture.training.gradients import grad_of
from gradlab._experiments.sketching.projection import Pack, real_values
from gradlab._trace.record import UNREADABLE
from gradlab._trace.sketches import (
    AFTER,
    BUCKETS,
    GRAD,
    PARTS,
    PRODUCT,
    PRODUCT_AFTER,
    WEIGHTS,
    Buffer,
    TensorSketch,
)

PARAM, BUFFER, COPY = "param", "buffer", "copy"
Key = tuple[str, int]  # one of those, and a number


class Piece(NamedTuple):
    """What this rank holds of one tensor."""

    key: Key
    values: Tensor
    start: int = 0
    shards: int = 1  # that the whole is split into
    grad: Tensor | None = None
    scale: float = 1.0  # the loss scale that the gradient carries


@dataclass(slots=True)
class Entry:
    """A `TensorSketch` that is still being filled in."""

    start: int
    shards: int
    unit: float
    bits: list[int]
    sums: np.ndarray
    size: int  # in elements
    turn: int = 0

    def finished(self) -> TensorSketch:
        return TensorSketch(self.start, self.unit, tuple(self.bits), self.sums.tobytes(), self.turn)


class Tensors:
    """Finds them, and remembers the last sketch of each."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._last: dict[Key, tuple[int, np.ndarray]] = {}
        self._buffer_numbers: dict[Hashable, int] = {}
        self._unsaved: dict[Hashable, Hashable] = {}  # each such buffer's identity and version
        self.new_buffers: dict[int, Buffer] = {}
        self._new_modules: WeakTable[bool] = WeakTable()
        for method in ("__init__", "__setstate__"):  # a deep copy comes through the second
            context.patches.around(nn.Module, method, self._note_module)

    def _note_module(self, call: PatchedCall) -> None:
        self._new_modules.set(call.args[0], True)

    def idle_models(self) -> list[nn.Module]:
        """Register the new models that never ran, such as an average of the weights."""
        if not len(self._new_modules):
            return []
        new = [module for module, _ in self._new_modules.items() if CHILDREN in vars(module)]
        self._new_modules.clear()
        inner = {id(child) for module in new for child in children_of(module).values()}
        models = [module for module in new if id(module) not in inner and _has_values(module)]
        for model in models:
            self._context.registry.adopt(model)
        self._context.update_names()
        return models

    def params(self, params: Iterable[Live]) -> list[Piece]:
        """What can be read of them."""
        pieces = []
        for weight, tracked in params:
            if nn.parameter.is_lazy(weight):
                continue
            is_split = is_dtensor(weight)
            piece = piece_of(weight) if is_split else (0, weight)
            if piece is None or tracked.engine_holds_grad:
                self._context.miss("sketches", "parameters that an engine holds in its own layout")
                continue
            (start, values), grad = piece, grad_of(weight)
            grad = local_part(grad) if is_split and grad is not None else grad
            if not readable(values) or not (grad is None or readable(grad)):
                self._context.miss("sketches" if weight.requires_grad else "state", UNREADABLE)
            elif values.numel():
                start, shards = (
                    start * (1 + values.is_complex()),
                    _shards(weight) if is_split else 1,
                )
                key, grad = (PARAM, tracked.id), grad if grad is None else real_values(grad)
                pieces.append(Piece(key, real_values(values), start, shards, grad, tracked.scale))
        return pieces

    def buffers(self) -> list[Piece]:
        """Those that are not saved are caches, which may differ with the length of a batch."""
        pieces = []
        for module, module_id in self._context.registry.modules.items():
            for name, held in buffers_of(module).items():
                if held is None or nn.parameter.is_lazy(held):
                    continue
                if name in unsaved_buffers_of(module):
                    now = id(held), held.is_inference() or version_of(held)
                    if self._unsaved.setdefault((module_id, name), now) != now:
                        self._context.miss("state", "changing buffers that no `state_dict` has")
                    continue
                if not readable(values := local_part(held)):
                    self._context.miss("state", UNREADABLE)
                    continue
                place, count = (module_id, name, values.shape), len(self._buffer_numbers)
                if (number := self._buffer_numbers.setdefault(place, count)) == count:
                    self.new_buffers[number] = Buffer(module_id, name, tuple(values.shape))
                pieces.append(Piece((BUFFER, number), real_values(values)))
        return pieces

    def knows(self, param: int) -> bool:
        return (PARAM, param) in self._last

    def begin(self, pieces: list[Piece]) -> "Taken":
        """Take the values as they are now."""
        return Taken(pieces, self._last)


class Taken:
    """The entries of some pieces, which get their parts one by one."""

    def __init__(self, pieces: list[Piece], last: dict[Key, tuple[int, np.ndarray]]) -> None:
        self._pieces, self._last = pieces, last
        self._sums = np.zeros((len(pieces), len(PARTS), BUCKETS))
        self._list = [
            Entry(
                p.start, p.shards, _unit(p.values.dtype), [0] * len(PARTS), sums, p.values.numel()
            )
            for p, sums in zip(pieces, self._sums, strict=True)
        ]
        self.entries = {piece.key: own for piece, own in zip(pieces, self._list, strict=True)}
        self._values = self._add_values(WEIGHTS)
        self._with_products: tuple[list[int], Pack] | None = None

    def add_grads(self, pieces: list[Piece], products: bool = False) -> None:
        """`pieces` are the same tensors, perhaps with other gradients by now.

        Adam turns a gradient of pure rounding noise into a full update, which counts for nothing
        in the `products` of the weights and the gradient.
        """
        now = {piece.key: piece for piece in pieces}
        self._pieces = [now.get(piece.key, piece) for piece in self._pieces]
        found = [(i, p.grad) for i, p in enumerate(self._pieces) if p.grad is not None]
        if not (places := [place for place, _ in found]):
            return
        grads = Pack([grad for _, grad in found], [self._pieces[i].start for i in places])
        scales = np.array([self._pieces[i].scale for i in places])
        self._sums[places, GRAD] = grads.sketches() / scales[:, None]
        for place, bits in zip(places, grads.checksums(), strict=True):
            self._list[place].bits[GRAD] = bits
        alike = all(self._pieces[i].values.dtype is grad.dtype for i, grad in found)
        if products and alike and (scales == 1).all():
            self._with_products = places, grads
            self._add_products(self._values, PRODUCT)

    def add_update(self, pieces: list[Piece]) -> None:
        now = {piece.key: piece for piece in pieces}
        self._pieces = [now.get(piece.key, piece) for piece in self._pieces]
        self._add_products(self._add_values(AFTER), PRODUCT_AFTER)

    def _pack(self, places: Sequence[int]) -> Pack:
        return Pack(
            [self._pieces[i].values for i in places], [self._pieces[i].start for i in places]
        )

    def _add_values(self, part: int) -> Pack:
        """A tensor whose checksum is as before keeps its last sketch."""
        last, keys = self._last, [piece.key for piece in self._pieces]
        all_bits = (pack := self._pack(range(len(keys)))).checksums()
        new = [i for i, key in enumerate(keys) if key not in last or last[key][0] != all_bits[i]]
        if new:
            found = (pack if len(new) == len(keys) else self._pack(new)).sketches()
            last.update((keys[i], (all_bits[i], sums)) for i, sums in zip(new, found, strict=True))
        for key, entry in zip(keys, self._list, strict=True):
            entry.bits[part], entry.sums[part] = last[key]
        return pack

    def _add_products(self, values: Pack, part: int) -> None:
        if self._with_products is None:
            return
        places, grads = self._with_products
        values = values if len(places) == len(self._pieces) else self._pack(places)
        self._sums[places, part] = values.sketches(times=grads)
        # Some optimizers overwrite the gradient.
        now = grads.checksums() if part == PRODUCT_AFTER else [0] * len(places)
        for place, bits in zip(places, now, strict=True):
            self._list[place].bits[part] = int(bits in (0, self._list[place].bits[GRAD]))


def total(entries: list[Entry], ranks: int) -> TensorSketch:
    """This rank's share of the sum of the tensors. A part counts only if all of them have it."""
    if not entries:
        return TensorSketch(0, 0.0, (0,) * len(PARTS), bytes(8 * len(PARTS) * BUCKETS))
    shares = np.array([entry.shards / ranks for entry in entries])
    bits = np.array([entry.bits for entry in entries])
    with np.errstate(all="ignore"):
        sums = (shares[:, None, None] * np.array([entry.sums for entry in entries])).sum(0)
    has_products = bool(bits[bits[:, GRAD] > 0, PRODUCT_AFTER].all())
    whole = [True, True, bool(bits[:, AFTER].all()), has_products, has_products]
    unit = max(entry.unit for entry in entries)
    return TensorSketch(0, unit, tuple((bits.sum(0) * whole).tolist()), sums.tobytes())


def _shards(tensor: Any) -> int:
    placed = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, place in placed if place.is_shard())


def _has_values(module: nn.Module) -> bool:
    held = itertools.chain(nn.Module.parameters(module), nn.Module.buffers(module))
    return any(not tensor.is_meta for tensor in held)


@functools.cache
def _unit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
