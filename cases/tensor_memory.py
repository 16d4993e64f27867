"""Counts the bytes of tensors: those given, those alive in a block, and those that a graph saved.

It counts the same way on any device, and for meta or fake tensors.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode


def tensor_bytes(*values: object) -> int:
    """The bytes behind tensors, or nests of them. Views and tied weights count once."""
    return sum(storage.nbytes() for storage in storages(values).values())


def storages(values: Iterable[object]) -> dict[int, UntypedStorage]:
    """By identity, since meta and fake storages have no address."""
    found = {}
    with torch._C.DisableTorchFunction():  # a watch must not take this for the user's code
        for tensor in _tensors(values):
            storage = tensor.untyped_storage()
            found[id(storage)] = storage
    return found


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if value.layout == torch.strided:
                yield value
            elif value.is_sparse:
                with torch._C._DisableTorchDispatch():
                    parts = value._indices(), value._values()
                yield from parts
        elif isinstance(value, dict):
            yield from _tensors(value.values())
        elif isinstance(value, list | tuple | Iterator):
            yield from _tensors(value)


@dataclass(eq=False)
class _Block:
    """One storage that a meter follows, with the size that it last had."""

    on_host: bool
    alive: weakref.ref[UntypedStorage]
    size: int = 0


class Meter(TorchDispatchMode):
    """Follows every tensor that an operation makes in a `with` block, until it is freed.

    `held` are tensors that exist already and should count too. The meter keeps no tensor alive.
    It does not see scratch space inside one operation, nor what an allocator rounds up or caches.
    """

    def __init__(self, *held: object) -> None:
        super().__init__()
        self._blocks: dict[int, _Block] = {}
        self._changes: list[tuple[_Block, int]] = []
        self._on_host = False
        self.hold(*held)

    @property
    def live(self) -> int:
        return self.timeline()[-1]

    @property
    def peak(self) -> int:
        return max(self.timeline())

    @property
    def host_peak(self) -> int:
        return max(self.timeline(host=True))

    @property
    def now(self) -> int:
        """The present moment, as an index into any timeline."""
        return len(self._changes)

    def timeline(self, without: object = (), host: bool = False) -> list[int]:
        """Live bytes after each allocation or release, leaving out these live tensors."""
        left_out = {self._blocks.get(key) for key in storages([without])}
        changes = (n * (b.on_host == host and b not in left_out) for b, n in self._changes)
        return [*itertools.accumulate(changes, initial=0)]

    def hold(self, *values: object) -> None:
        for key, storage in storages(values).items():
            self._count(key, storage)

    @contextmanager
    def host(self) -> Iterator[None]:
        """Count what is made here apart, so that offloading shows where the device is a CPU too."""
        before, self._on_host = self._on_host, True
        try:
            yield
        finally:
            self._on_host = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        # `torch.tensor` allocates before it dispatches, and passes the result through lift_fresh.
        given = {} if func is torch.ops.aten.lift_fresh.default else storages((args, kwargs))
        for key, storage in storages([result]).items():
            if key in self._blocks or key not in given:  # not a view of something older
                self._count(key, storage)
        return result

    def _count(self, key: int, storage: UntypedStorage) -> None:
        if key not in self._blocks:
            alive = weakref.ref(storage, lambda _: self._resize(self._blocks.pop(key), 0))
            self._blocks[key] = _Block(self._on_host, alive)
        self._resize(self._blocks[key], storage.nbytes())

    def _resize(self, block: _Block, size: int) -> None:
        if size != block.size:
            self._changes.append((block, size - block.size))
            block.size = size


def saved_bytes(losses: Iterable[Tensor], parameters: Iterable[Tensor]) -> dict[Node, int]:
    """The bytes of each node that still holds saved tensors, in the order of the forward pass.

    A storage counts once, and a parameter's not at all: it would be in memory anyway.
    """
    counted = storages(parameters)
    held: dict[Node, int] = {}
    for node in _nodes(losses):
        if saved := storages(_saved_by(node)):
            held[node] = sum(saved[key].nbytes() for key in saved.keys() - counted.keys())
            counted |= saved
    return held


def label(node: Node, **owners: nn.Module | Tensor) -> str:
    """The node's name, with the layer or the loss that it computes."""
    leaves = {id(getattr(source, "variable", None)) for source, _ in node.next_functions}
    for name, owner in owners.items():
        if isinstance(owner, nn.Module):
            for path, parameter in owner.named_parameters(name):
                if id(parameter) in leaves:
                    return f"{node.name()} ({path.rpartition('.')[0]})"
        elif owner.grad_fn is node:
            return f"{node.name()} ({name})"
    return node.name()


def _nodes(losses: Iterable[Tensor]) -> list[Node]:
    pending = [loss.grad_fn for loss in losses]
    found = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [source for source, _ in node.next_functions]
    return sorted(found, key=lambda node: node._sequence_nr())


def _saved_by(node: Node) -> list[Tensor]:
    try:
        values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
    except RuntimeError:  # reading a freed tensor raises, just as a second backward does
        return []
    return [value for value in values if isinstance(value, Tensor)]
