"""Follows a gradient that stops at a cut, and that the user's code hands to a later pass.

Gradient caching and split learning do so. The cut then stops nothing.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradlab._capture.context import Observer
from gradlab._capture.hooks import BackwardPass, Hooks, Update
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.calls import Call, tensors_in
from gradlab._capture.state.graph import grad_fn, live_nodes, raw_saved
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import (
    RUN_BACKWARD,
    autograds_grad,
    base_of,
    running_backward_id,
)
from gradlab._trace.events import Backward


class _Carriers(Hooks):
    """The tensors that were computed from such a gradient, with the passes that it came from."""

    def __init__(self) -> None:
        self.table: WeakTable[set[int]] = WeakTable()

    def after_call(self, call: Call) -> None:
        if self.table and (passes := self.passes_in(call.inputs())):
            if any(isinstance(tensor, Parameter) for tensor in call.inputs()):
                return  # a layer takes it as data, as it does an adversarial example
            for output in call.written() or tensors_in((call.result,)):
                if grad_fn(output) is not None or output.numel() > 1:  # a norm is only a weight
                    self.table.set(output, passes)

    def passes_in(self, tensors: Iterable[Tensor]) -> set[int]:
        found: set[int] = set()
        for tensor in tensors:
            found.update(self.table.get(tensor) or self.table.get(base_of(tensor)) or ())
        return found


class Relays(Observer):
    """Stores a traced pass's `relays`."""

    traced_only = True

    def install(self, module: Any) -> None:
        self._carriers, self._is_following = _Carriers(), False
        self._running: Backward | None = None
        self.context.registry.other_tables.set(self._carriers.table, True)

    def on_step(self, update: Update) -> None:
        self._carriers.table.clear()

    def on_backward(self, backward: BackwardPass) -> Around:
        event = self._running = backward.event
        self._note(tensors_in((*backward.roots, *backward.seeds)))
        try:
            yield
        finally:
            self._running = None
        context, reached = self.context, set(event.reached)
        for tensor, tracked in context.loops.params(context.thread.loop):
            if tracked.info.plain and tracked.id in reached:
                marks, grad = context.registry.marks.get(tensor), autograds_grad(tensor)
                if marks is not None and marks.cuts and grad is not None:
                    self._carriers.table.set(grad, self._carriers.passes_in([grad]) | {event.id})
                    self._follow()

    def _follow(self) -> None:
        """Most runs have no such gradient, and pay nothing for each call."""
        if not self._is_following:
            self._is_following = True
            self.context.hooks.add(self._carriers)
            self.context.patches.around(torch.autograd, RUN_BACKWARD, self._inner_pass)

    def _inner_pass(self, call: PatchedCall) -> None:
        """One that a hook runs. Its calls are not seen, so only what its graph saved can tell."""
        if self._carriers.table and running_backward_id() != -1:
            roots, seeds = map(tensors_in, call.args[:2])
            saved = (t for live in live_nodes(map(grad_fn, roots)) for _, t in raw_saved(live))
            self._note([*seeds, *saved])

    def _note(self, tensors: Iterable[Tensor]) -> None:
        if (event := self._running) is not None and self._carriers.table:
            event.relays = tuple(sorted(self._carriers.passes_in(tensors).union(event.relays)))
