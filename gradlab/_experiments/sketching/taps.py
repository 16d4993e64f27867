"""Sketches what goes into and out of each module, and the gradient that comes back to it.

Each such tensor gives one `Tap`.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from gradlab._capture.context import Context
from gradlab._capture.measure.batches import parts_of
from gradlab._capture.measure.tensors import dtype_name, readable
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.namespace import is_a
from gradlab._capture.source.wrappers import unwrapped
from gradlab._capture.state.graph import grad_fn
from gradlab._capture.torch_internals import running_backward_id, version_of
from gradlab._experiments.sketching.projection import flow, width_of
from gradlab._trace.model import ModuleId
from gradlab._trace.sketches import Flow, Tap, coarsest

_MOST_CALLS = 8  # of one module within one call of the model
_MOST_TENSORS = 4  # on each side of a call
_MOST_TAPS = 50_000  # with no update in between


class _Calls(threading.local):
    """The modules that are running in this thread, and how often each has."""

    def __init__(self) -> None:
        self.stack: list[ModuleId] = []
        self.counts: Counter[ModuleId] = Counter()
        self.ignoring = False


class _Sketched(NamedTuple):
    """A tensor's sketch, with the version and the loss scale that it was taken at."""

    tensor: weakref.ref[Tensor]
    state: tuple[int, float]
    flow: Flow


class Taps:
    """Holds the taps until their step ends. A model run under `no_grad` is left out.

    A checkpoint's second forward pass adds no value, but its tensors may be the ones that get the
    gradient, which then goes to the first pass's taps.
    """

    def __init__(self, context: Context, on_model: Callable[[nn.Module], bool]) -> None:
        self._context = context
        self._on_model = on_model  # is shown each outermost module, and says whether to tap it
        self._calls = _Calls()
        self._taps: list[Tap] = []
        self._used = 0  # how many of them came before the last backward pass
        # Those of a reentrant checkpoint's first forward pass, which wait for its second.
        self._ungraphed: dict[tuple[ModuleId, str, int], list[Tap]] = {}
        self._arrivals = 0  # how many different gradients have been received
        self._last_arrival = (0, 0)  # the id of the last one, and the hash of its sketch
        self.last: _Sketched | None = None  # until a torch call, which may write through `.data`
        self.scale: float | None = None  # of the running pass, if it writes `.grad`

    def mark_used(self) -> None:
        """A backward pass begins, so the taps so far belong to the present step."""
        self._used = len(self._taps)

    def take(self) -> list[Tap]:
        """Hand over the taps that came before a backward pass, with micro-batches added up."""
        used, self._taps, self._used = self._taps[: self._used], self._taps[self._used :], 0
        self._ungraphed.clear()
        merged: dict[tuple[Any, ...], Tap] = {}
        for tap in used:
            first = merged.setdefault((tap.module, tap.call, tap.side, tap.position), tap)
            if first is not tap:
                first.value = _plus(first.value, tap.value)
                if tap.grad is not None:
                    first.grad = _plus(first.grad, tap.grad)
                first.arrival = first.arrival or tap.arrival
                if first.width != tap.width:
                    first.width = 0  # they cannot be added, so the tap is dropped
        return [tap for tap in merged.values() if tap.width]

    def around_call(self, call: PatchedCall) -> Around:
        """Tap a call of a module. In a steady step only the model's own inputs are tapped."""
        module, calls, registry = call.args[0], self._calls, self._context.registry
        if calls.ignoring or unwrapped(module) is not module:
            return
        again = running_backward_id() != -1  # a checkpoint is running its forward pass again
        if not calls.stack and not again:
            calls.counts.clear()
            if next(nn.Module.parameters(module), None) is None:
                return
            if registry.modules.get(module) is None:
                registry.adopt(module)
            if not (self._on_model(module) and torch.is_grad_enabled()):
                yield from self._ignore_calls()
                return
        if (key := registry.modules.get(module)) is None:
            return
        inputs = (call.args[1:], [value for _, value in sorted(call.kwargs.items())])
        self._tap(key, "in", inputs, again)
        if not self._context.traced:
            yield from self._ignore_calls()
            return
        calls.stack.append(key)
        try:
            yield
        finally:
            calls.stack.pop()
        self._tap(key, "out", call.result, again)
        calls.counts[key] += 1

    def _ignore_calls(self) -> Around:
        self._calls.ignoring = True
        try:
            yield
        finally:
            self._calls.ignoring = False

    def _tap(self, module: ModuleId, side: Literal["in", "out"], held: Any, again: bool) -> None:
        context, calls = self._context, self._calls
        if not again and (calls.counts[module] >= _MOST_CALLS or len(self._taps) >= _MOST_TAPS):
            return
        for position, tensor in zip(range(_MOST_TENSORS), _tensors(held), strict=False):
            if again:
                waiting = self._ungraphed.get((module, side, position))
                if waiting and grad_fn(tensor) is not None:
                    tensor.register_hook(self._receiver(waiting.pop()))
                continue
            self._note_precision(tensor)
            tap = Tap(
                module=module,
                call=calls.counts[module],
                side=side,
                position=position,
                width=width_of(tensor),
                value=self._flow(tensor, 1.0),
                caller=calls.stack[-1] if calls.stack else None,
                site=context.sites.here(),
            )
            self._taps.append(tap)
            marks = context.registry.marks.get(tensor)
            computed = grad_fn(tensor) is not None or bool(marks and marks.cuts)
            tap.is_data = side == "in" and not calls.stack and not computed
            if computed and context.traced:
                tap.node = context.graph.node_of(tensor, tap.site)
                node = context.record.nodes[tap.node]
                if node.module is None:  # a custom Function's
                    node.module = module if side == "out" else tap.caller
            if grad_fn(tensor) is not None:
                tensor.register_hook(self._receiver(tap))
            elif not torch.is_grad_enabled():
                self._ungraphed.setdefault((module, side, position), []).append(tap)

    def _flow(self, tensor: Tensor, scale: float) -> Flow:
        """One module's output is often the next one's input, and its caller's output too."""
        if not self._context.traced or tensor.is_inference():  # a write to it would not show
            return flow(tensor, scale)
        last, state = self.last, (version_of(tensor), scale)
        if last is not None and last.tensor() is tensor and last.state == state:
            return last.flow
        self.last = _Sketched(weakref.ref(tensor), state, flow(tensor, scale))
        return self.last.flow

    def _note_precision(self, tensor: Tensor) -> None:
        """The graph does not show what runs inside a compiled or a checkpointed region."""
        record, device = self._context.record, tensor.device.type
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        cast = str(torch.get_autocast_dtype(device)).removeprefix("torch.") if casts else None
        record.precision = coarsest(record.precision, dtype_name(tensor), cast)

    def _receiver(self, tap: Tap) -> Callable[[Tensor], None]:
        return torch.utils.hooks.unserializable_hook(
            self._context.guard.hook(partial(self._receive, tap))
        )

    def _receive(self, tap: Tap, grad: Tensor | None) -> None:
        if self.scale is None or grad is None or not _is_plain(grad):
            return
        received = self._flow(grad, self.scale)
        if (identity := (id(grad), hash(received.sketch))) != self._last_arrival:
            self._arrivals, self._last_arrival = self._arrivals + 1, identity
        tap.grad, tap.arrival = _plus(tap.grad, received), tap.arrival or self._arrivals


def _plus(total: Flow | None, part: Flow) -> Flow:
    if total is None:
        return part
    sums = tuple(a + b for a, b in zip(total.sketch, part.sketch, strict=True))
    return Flow(sums, total.squares + part.squares, total.count + part.count)


def _is_plain(tensor: Tensor) -> bool:
    return readable(tensor) and tensor.layout is torch.strided and tensor.numel() > 0


def _tensors(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if is_a(value, Tensor):
        if _is_plain(value):
            yield value
    elif depth:
        for _, item in parts_of(value):
            yield from _tensors(item, depth - 1)
