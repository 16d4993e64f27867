"""Brings small results from a device to the host in batches, since each transfer is a sync."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.tensors import Condition, condition, is_summable, number

Store = Callable[[list[float]], object]
AwaitedCondition = Callable[[], Condition]

_MOST_WAITING = 8192
_FORM = attrgetter("is_cpu", "dtype", "layout", "ndim")
_USUAL = True, torch.float32, torch.strided, 0


class Readings:
    """The tensors whose values are awaited, and what is to be done with them, in order.

    On a CPU nothing waits: each action runs at once.
    """

    def __init__(self, clock: Callable[[], int] = int) -> None:
        self._clock = clock
        self.waiting_since = 0  # by the clock
        self._actions: list[tuple[Tensor | None, Callable[..., object]]] = []
        self._waiting: dict[tuple[torch.device, Any], list[Tensor]] = defaultdict(list)

    @property
    def waiting(self) -> bool:
        return bool(self._actions)

    def later(self, small: Tensor, store: Store) -> None:
        """Give `store` the values by the next `fetch`. The tensor must not change meanwhile."""
        if small.is_cpu:
            self.then(store, small.tolist() if small.dim() else [small.item()])
            return
        # Only the stream that computes a value is sure to find it ready.
        stream = torch.cuda.current_stream(small.device) if small.is_cuda else None
        self._waiting[small.device, stream].append(small)
        if not self._actions:
            self.waiting_since = self._clock()
        self._actions.append((small, store))
        if len(self._actions) > _MOST_WAITING:
            self.fetch()

    def array(self, small: Tensor, store: Callable[[Any], object]) -> None:
        """As `later`, for a vector of float32 that `store` is given as an array."""
        small = small.clone()  # NumPy would stop the user from resizing their own tensor
        if small.is_cpu and not self._actions:
            store(small.numpy())
        else:
            self.later(small, lambda values: store(np.array(values, np.float32)))

    def then(self, action: Callable[..., object], *arguments: object) -> None:
        """Run it once all that was asked for until now has arrived."""
        if self._actions:
            self._actions.append((None, partial(action, *arguments)))
        else:
            action(*arguments)

    def number(self, operand: object, store: Callable[[float | None], object]) -> None:
        """Give `store` the operand's value if that is one real number, and otherwise None."""
        on_device = isinstance(operand, Tensor) and not operand.is_cpu
        if on_device and is_summable(tensor := cast(Tensor, operand)) and tensor.numel() == 1:
            self.later(tensor.detach().clone(), lambda values: store(values[0]))
        else:
            store(number(operand))

    def awaited(self, operand: Any) -> list[float | None]:
        """A list that holds the operand's `number`, now or by the next `fetch`."""
        # The quick way, for the usual loss. A tensor whose memory was freed has no address.
        usual = type(operand) is Tensor and _FORM(operand) == _USUAL
        if usual and operand.data_ptr() and not operand.storage_offset():
            return [operand.item()]
        found: list[float | None] = []
        self.number(operand, found.append)
        return found

    def is_immediate(self, tensors: Sequence[Tensor | None]) -> bool:
        return not self._actions and all(tensor is None or tensor.is_cpu for tensor in tensors)

    def conditions(self, tensors: Sequence[Tensor | None]) -> list[AwaitedCondition]:
        """Each tensor's condition, to be asked for by the action of the next `then`."""
        if self.is_immediate(tensors):
            return [partial(condition, tensor) for tensor in tensors]  # most are never asked for
        return [*map(self._awaited_condition, tensors)]

    def _awaited_condition(self, tensor: Tensor | None) -> AwaitedCondition:
        if tensor is None or tensor.is_cpu or not (is_summable(tensor) and tensor.numel()):
            known = condition(tensor)
            return lambda: known
        largest: list[float] = []
        self.later(torch.linalg.vector_norm(tensor.detach(), math.inf), largest.extend)
        return lambda: _by_largest(largest[0])

    def read(self, tensors: Sequence[Tensor]) -> list[list[float]]:
        """Their values now, along with all else that is awaited."""
        found: list[list[float]] = []
        for tensor in tensors:
            self.later(tensor, found.append)
        self.fetch()
        return found

    def fetch(self) -> None:
        """One transfer from each device and stream."""
        if not self._actions:
            return
        actions, waiting = self._actions, self._waiting
        self._actions, self._waiting = [], defaultdict(list)
        values: dict[int, list[float]] = {}
        for (_, stream), tensors in waiting.items():
            with _on_stream(stream) if stream is not None else nullcontext():
                wide = any(tensor.dtype is torch.float64 for tensor in tensors)
                dtype = torch.float64 if wide else torch.float32
                joined = torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors]).tolist()
            end = 0
            for tensor in tensors:
                values[id(tensor)] = joined[end : (end := end + tensor.numel())]
        for small, action in actions:
            action() if small is None else action(values[id(small)])


@contextmanager
def _on_stream(stream: Any) -> Iterator[None]:
    """Its device comes first. Leaving a stream sets the earlier one, which on a GPU that the
    script never uses would create a context there.
    """
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _by_largest(magnitude: float) -> Condition:
    if math.isfinite(magnitude):
        return "ordinary" if magnitude else "zero"
    return "NaN" if math.isnan(magnitude) else "Inf"
