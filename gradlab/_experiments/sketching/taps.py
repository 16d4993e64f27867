"""Sketches what goes into and out of each module, what each torch call in it gives, and the
gradient that comes back. Each such tensor gives one `Tap`.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradlab._capture.context import Context
from gradlab._capture.measure.batches import parts_of
from gradlab._capture.measure.tensors import dtype_name, readable
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.namespace import is_a
from gradlab._capture.source.wrappers import unwrapped
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import grad_fn
from gradlab._capture.state.registry import has_weights
from gradlab._capture.torch_internals import running_backward_id, version_of
from gradlab._experiments.sketching.projection import (
    Pack,
    real_values,
    row_sketches,
    sum_of_bits,
    token_sketches,
    width_of,
)
from gradlab._trace.model import ModuleId
from gradlab._trace.sketches import Flow, Tap, coarsest

_MOST_CALLS = 8  # of one module within one call of the model
_MOST_TENSORS = 8  # on each side of a call
_MOST_RESULTS = 64  # of the torch calls in one call of a module
_MOST_TAPS = 50_000  # with no update in between
_MOST_ROWS = 1 << 14  # that are told apart
_MOST_WIDTH = 1 << 19
Side = Literal["in", "op", "out"]


class _Calls(threading.local):
    """The modules that are running in this thread, and how often each has."""

    def __init__(self) -> None:
        self.stack: list[ModuleId] = []
        self.results: list[int] = []  # how many each of those has had tapped
        self.counts: Counter[ModuleId] = Counter()
        self.given: set[int] = set()  # the ids of the model's inputs, which its caller holds
        self.ignoring = False


class _Sketched(NamedTuple):
    """A tensor's rows, with the version that they were sketched at."""

    tensor: weakref.ref[Tensor]
    version: int
    rows: np.ndarray


class Taps:
    """Holds the taps until their step ends. A model run under `no_grad` is left out.

    A checkpoint's second forward pass adds no value, but its tensors may be the ones that get the
    gradient, which then goes to the first pass's taps.

    A row of a batch is live if gradient comes to it at any tap. So padding is known without a
    mask, and runs that pad or pack differently have the same live rows.
    """

    def __init__(
        self, context: Context, on_model: Callable[[nn.Module], bool | None], notes_precision: bool
    ) -> None:
        self._context, self._on_model, self._notes_precision = context, on_model, notes_precision
        self._calls = _Calls()
        self._taps: list[Tap] = []
        self._data: list[tuple[int, int]] = []  # two checksums of each input of a model
        self._used = 0, 0  # how many of those came before the last backward pass
        # Those of a reentrant checkpoint's first forward pass, which wait for its second.
        self._ungraphed: dict[tuple[ModuleId, str, str], list[tuple[Tap, int]]] = {}
        self._model_calls = 0
        self._rows: list[tuple[Tap, int, np.ndarray, int]] = []  # with the model's call and a width
        # By that call and the number of rows: those that got gradient anywhere, and at first.
        self._live: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        self.arrivals = 0  # how many different gradients have been received
        self._last_arrival = (0, 0)  # the id of the last one, and the hash of its sketch
        self._last: _Sketched | None = None  # until a torch call, which may write through `.data`
        self._scale: float | None = None  # of the running pass, if it writes `.grad`

    @contextmanager
    def receiving(self, scale: float) -> Iterator[None]:
        """A backward pass runs, so the taps so far belong to the present step."""
        self._used, self._scale = (len(self._taps), len(self._data)), scale
        try:
            yield
        finally:
            self._scale = None

    def take(self) -> tuple[list[Tap], int, int]:
        """The taps that came before a backward pass, added up, and two digests of their data."""
        taps, data = self._used
        used, self._taps, self._used = self._taps[:taps], self._taps[taps:], (0, 0)
        inputs, self._data = self._data[:data], self._data[data:]
        for tap, model_call, rows, width in self._rows:
            if masks := self._live.get((model_call, len(rows))):
                bent, counts = _bent(rows), [int(mask.sum()) for mask in masks]
                tap.live = tap.scored = _flow(bent[masks[0]], counts[0] * width)
                if counts[1] != counts[0]:
                    tap.scored = _flow(bent[masks[1]], counts[1] * width)
        waiting = {*map(id, self._taps)}
        self._rows = [entry for entry in self._rows if id(entry[0]) in waiting]
        self._live.clear()
        self._ungraphed.clear()
        merged: dict[tuple[Any, ...], Tap] = {}
        for tap in used:
            first = merged.setdefault((tap.module, tap.call, tap.side, tap.position), tap)
            if first is not tap:
                first.value, first.calls = first.value + tap.value, first.calls + 1
                first.live = first.live and tap.live and first.live + tap.live
                first.scored = first.scored and tap.scored and first.scored + tap.scored
                first.grad = (
                    first.grad + tap.grad if first.grad and tap.grad else first.grad or tap.grad
                )
                first.arrival = first.arrival or tap.arrival
                first.width *= first.width == tap.width
        in_order = hash(tuple(checksum for _, checksum in inputs)) % 2**32
        return [*merged.values()], sum(bits for bits, _ in inputs) % 2**32, in_order

    def passes_over(self, *call: object) -> bool:
        """Whether a module is being called inside one whose calls are not tapped."""
        return self._calls.ignoring

    def around_call(self, call: PatchedCall) -> Around:
        """Tap a call of a module. In most steps, the model's own inputs only get a checksum."""
        module, calls, registry = call.args[0], self._calls, self._context.registry
        if calls.ignoring or unwrapped(module) is not module:
            return
        again = running_backward_id() != -1  # a checkpoint is running its forward pass again
        if again and not self._ungraphed:
            yield from self._ignore_calls()
            return
        inputs = call.args[1:], dict(sorted(call.kwargs.items()))
        if not calls.stack and not again:
            calls.counts.clear()
            calls.given.clear()
            if not has_weights(module):
                return
            if registry.modules.get(module) is None:
                registry.adopt(module)
            if (taps_all := self._on_model(module)) is not None:
                self._note_data(inputs)
            if not taps_all:
                yield from self._ignore_calls()
                return
            self._model_calls += 1
        if (key := registry.modules.get(module)) is None:
            return
        self._tap_all(key, "in", inputs, again)
        calls.stack.append(key)
        calls.results.append(0)
        try:
            yield
        finally:
            del calls.stack[-1], calls.results[-1]
        self._tap_all(key, "out", (call.result,), again)
        calls.counts[key] += not again

    def after_call(self, call: Call) -> None:
        calls, result, self._last = self._calls, call.result, None
        if not calls.stack or calls.results[-1] >= _MOST_RESULTS or call.access == "__set__":
            return
        if type(result) is not Tensor or not result.is_floating_point() or not result.dim():
            return
        if _is_plain(result) and self._has_room(calls.stack[-1]) and running_backward_id() == -1:
            calls.results[-1] += 1
            self._tap(calls.stack[-1], "op", str(calls.results[-1]), result)

    def _ignore_calls(self) -> Around:
        self._calls.ignoring = True
        try:
            yield
        finally:
            self._calls.ignoring = False

    def _note_data(self, inputs: Any) -> None:
        tensors = [tensor for _, tensor in _tensors(inputs)]
        data = [real_values(tensor) for tensor in tensors if not self._is_computed(tensor)]
        if len(self._data) < _MOST_TAPS:
            self._data += zip(map(sum_of_bits, data), Pack(data).checksums(), strict=True)
        if tensors and self._context.traced:
            self._note_precision(tensors[0])

    def _has_room(self, module: ModuleId) -> bool:
        return self._calls.counts[module] < _MOST_CALLS and len(self._taps) < _MOST_TAPS

    def _tap_all(self, module: ModuleId, side: Side, held: Any, again: bool) -> None:
        if not again and not self._has_room(module):
            return
        for position, tensor in _tensors(held):
            if again:
                waiting = self._ungraphed.get((module, side, position))
                if waiting and grad_fn(tensor) is not None:
                    tensor.register_hook(self._receiver(*waiting.pop()))
                continue
            self._note_precision(tensor)
            tap = self._tap(module, side, position, tensor)
            if grad_fn(tensor) is not None:
                tensor.register_hook(self._receiver(tap, self._model_calls))
            elif not torch.is_grad_enabled():
                waiting = self._ungraphed.setdefault((module, side, position), [])
                waiting.append((tap, self._model_calls))

    def _tap(self, module: ModuleId, side: Side, position: str, tensor: Tensor) -> Tap:
        context, stack, rows = self._context, self._calls.stack, self._sketch(tensor)
        tap = Tap(
            module=module,
            call=self._calls.counts[module],
            side=side,
            position=position,
            width=width_of(tensor),
            value=_flow(rows, tensor.numel()),
            caller=stack[-1] if stack else None,
            site=context.sites.here(),
        )
        self._taps.append(tap)
        is_tokens = tensor.dim() == 2 and not (tensor.is_floating_point() or tensor.is_complex())
        if is_tokens and tensor.numel() <= _MOST_ROWS:
            self._rows.append((tap, self._model_calls, token_sketches(tensor), 1))
        elif _has_rows(tensor):
            self._rows.append((tap, self._model_calls, rows, tap.width))
        if not self._is_computed(tensor):
            if side == "in" and not stack:
                self._calls.given.add(id(tensor))
            tap.is_data = side == "in" and id(tensor) in self._calls.given
        elif side == "op":
            tap.node = (live := grad_fn(tensor)) and context.graph.id_of(live)
        elif context.traced:
            tap.node = context.graph.node_of(tensor, tap.site)
            node = context.record.nodes[tap.node]
            if node.module is None:  # a custom Function's
                node.module = module if side == "out" else tap.caller
        return tap

    def _is_computed(self, tensor: Tensor) -> bool:
        marks = self._context.registry.marks.get(tensor)
        return grad_fn(tensor) is not None or bool(marks and marks.cuts)

    def _sketch(self, tensor: Tensor) -> np.ndarray:
        """One call's result is often a module's output, and then the next one's input."""
        if tensor.is_inference():  # it has no version
            return row_sketches(tensor, _has_rows(tensor))
        last, version = self._last, version_of(tensor)
        if last is None or last.tensor() is not tensor or last.version != version:
            rows = row_sketches(tensor, _has_rows(tensor))
            last = self._last = _Sketched(weakref.ref(tensor), version, rows)
        return last.rows

    def _note_precision(self, tensor: Tensor) -> None:
        """The graph does not show what runs inside a compiled or a checkpointed region."""
        if self._notes_precision:
            record, device = self._context.record, tensor.device.type
            casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            cast = str(torch.get_autocast_dtype(device)).removeprefix("torch.") if casts else None
            record.precision = coarsest(record.precision, dtype_name(tensor), cast)

    def _receiver(self, tap: Tap, model_call: int) -> Callable[[Tensor], None]:
        return torch.utils.hooks.unserializable_hook(
            self._context.guard.hook(partial(self._receive, tap, model_call))
        )

    def _receive(self, tap: Tap, model_call: int, grad: Tensor | None) -> None:
        if self._scale is None or grad is None or not _is_plain(grad):
            return
        rows = self._sketch(grad)
        if _has_rows(grad):
            key, reached = (model_call, len(rows)), rows[:, -1] != 0
            live, scored = self._live.get(key, (reached, reached))
            self._live[key] = live | reached, scored
        received = _flow(rows, grad.numel(), self._scale)
        if (identity := (id(grad), hash(received.sketch))) != self._last_arrival:
            self.arrivals, self._last_arrival = self.arrivals + 1, identity
        tap.grad = tap.grad + received if tap.grad else received
        tap.arrival = tap.arrival or self.arrivals


def _flow(rows: np.ndarray, count: int, scale: float = 1.0) -> Flow:
    """`scale` is a loss scale to divide out."""
    with np.errstate(all="ignore"):
        *sums, squares = (rows.sum(0) / scale).tolist()
    return Flow(tuple(sums), squares / scale, count)


def _bent(rows: np.ndarray) -> np.ndarray:
    """A plain sum of rows cannot tell them from others with the same mean, as batch norm gives."""
    bent = rows.copy()
    with np.errstate(all="ignore"):
        bent[:, :-1] *= 0.5 + np.abs(rows[:, :-1]) * (2 / (np.sqrt(rows[:, -1:]) + 1e-300))
    return bent


def _has_rows(tensor: Tensor) -> bool:
    """Whether its rows may be samples or positions. Those of an image are neither."""
    return tensor.dim() in (2, 3) and tensor.numel() // tensor.shape[-1] <= _MOST_ROWS


def _is_plain(tensor: Tensor) -> bool:
    is_dense = readable(tensor) and tensor.layout is torch.strided
    return is_dense and tensor.numel() > 0 and width_of(tensor) <= _MOST_WIDTH


def _tensors(held: Any) -> list[tuple[str, Tensor]]:
    """Each under its key in a dict, or else under its place among the others."""
    found: dict[str, Tensor] = {}
    for key, tensor in _keyed(held, None, 4):
        if len(found) == _MOST_TENSORS:
            break
        found[key if type(key) is str and key not in found else str(len(found) + 1)] = tensor
    return [*found.items()]


def _keyed(value: Any, key: Any, depth: int) -> Iterator[tuple[Any, Tensor]]:
    if is_a(value, Tensor):
        if _is_plain(value):
            yield key, value
    elif depth:
        for inner, item in parts_of(value):
            yield from _keyed(item, inner, depth - 1)
