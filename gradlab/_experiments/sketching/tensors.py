"""Sketches the tensors that outlast a step: parameters and buffers."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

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
from gradlab._experiments.sketching.projection import checksums, real_values, sketches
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
    is_shard: bool = False
    grad: Tensor | None = None
    scale: float = 1.0  # the loss scale that the gradient carries


@dataclass(slots=True)
class Entry:
    """A `TensorSketch` that is still being filled in."""

    start: int
    is_shard: bool
    unit: float
    bits: list[int]
    sums: np.ndarray
    turn: int = 0

    def finished(self) -> TensorSketch:
        return TensorSketch(self.start, self.unit, tuple(self.bits), self.sums.tobytes(), self.turn)


class Tensors:
    """Finds them and sketches them. One whose checksum is as before keeps its last sketch."""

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
                start, is_shard = start * (1 + values.is_complex()), values.numel() < weight.numel()
                key, grad = (PARAM, tracked.id), grad if grad is None else real_values(grad)
                pieces.append(Piece(key, real_values(values), start, is_shard, grad, tracked.scale))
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

    def begin(self, pieces: list[Piece]) -> dict[Key, Entry]:
        """Entries with the values as they are now."""
        sums = np.zeros((len(pieces), len(PARTS), BUCKETS))
        entries = {
            p.key: Entry(p.start, p.is_shard, _unit(p.values.dtype), [0] * len(PARTS), own)
            for p, own in zip(pieces, sums, strict=True)
        }
        self._add_values(entries, pieces, WEIGHTS)
        return entries

    def add_grads(self, entries: dict[Key, Entry], pieces: list[Piece], products: bool) -> None:
        pieces, grads = _with_grads(entries, pieces)
        found = sketches(grads, [piece.start for piece in pieces])
        for piece, bits, sums in zip(pieces, checksums(grads), found, strict=True):
            entry = entries[piece.key]
            entry.bits[GRAD], entry.sums[GRAD] = bits, sums / piece.scale
        if products:
            _add_products(entries, [piece for piece in pieces if piece.scale == 1], PRODUCT)

    def add_update(self, entries: dict[Key, Entry], pieces: list[Piece]) -> None:
        pieces = [piece for piece in pieces if piece.key in entries]
        self._add_values(entries, pieces, AFTER)
        pieces, grads = _with_grads(entries, [p for p in pieces if entries[p.key].bits[PRODUCT]])
        # Some optimizers overwrite the gradient.
        pairs = zip(pieces, checksums(grads), strict=True)
        intact = [piece for piece, bits in pairs if bits == entries[piece.key].bits[GRAD]]
        _add_products(entries, intact, PRODUCT_AFTER)

    def _add_values(self, entries: dict[Key, Entry], pieces: list[Piece], part: int) -> None:
        last, all_bits = self._last, checksums([piece.values for piece in pieces])
        pairs = zip(pieces, all_bits, strict=True)
        new = [(p, bits) for p, bits in pairs if p.key not in last or last[p.key][0] != bits]
        found = sketches([piece.values for piece, _ in new], [piece.start for piece, _ in new])
        for (piece, bits), sums in zip(new, found, strict=True):
            last[piece.key] = bits, sums
        for piece in pieces:
            entry = entries[piece.key]
            entry.bits[part], entry.sums[part] = last[piece.key]


def total(entries: list[Entry], ranks: int) -> TensorSketch:
    """This rank's share of the sum of the tensors. A part counts only if all of them have it."""
    if not entries:
        return TensorSketch(0, 0.0, (0,) * len(PARTS), bytes(8 * len(PARTS) * BUCKETS))
    shares = np.array([1.0 if entry.is_shard else 1 / ranks for entry in entries])
    bits = np.array([entry.bits for entry in entries])
    with np.errstate(all="ignore"):
        sums = (shares[:, None, None] * np.array([entry.sums for entry in entries])).sum(0)
    has_products = bool(bits[bits[:, GRAD] > 0, PRODUCT_AFTER].all())
    whole = [True, True, bool(bits[:, AFTER].all()), has_products, has_products]
    unit = max(entry.unit for entry in entries)
    return TensorSketch(0, unit, tuple((bits.sum(0) * whole).tolist()), sums.tobytes())


def _has_values(module: nn.Module) -> bool:
    held = itertools.chain(nn.Module.parameters(module), nn.Module.buffers(module))
    return any(not tensor.is_meta for tensor in held)


def _with_grads(entries: dict[Key, Entry], pieces: list[Piece]) -> tuple[list[Piece], list[Tensor]]:
    pieces = [piece for piece in pieces if piece.grad is not None and piece.key in entries]
    return pieces, [piece.grad for piece in pieces if piece.grad is not None]


def _add_products(entries: dict[Key, Entry], pieces: list[Piece], part: int) -> None:
    """Adam turns a gradient of pure rounding noise into a full update, which counts for 0 here."""
    pieces, grads = _with_grads(entries, pieces)
    found = sketches([p.values for p in pieces], [p.start for p in pieces], grads)
    for piece, sums in zip(pieces, found, strict=True):
        entries[piece.key].bits[part], entries[piece.key].sums[part] = 1, sums


@functools.cache
def _unit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
