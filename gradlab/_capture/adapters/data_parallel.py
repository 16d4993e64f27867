"""`nn.DataParallel` copies a model to each device, and moves tensors in calls that no mode sees.

One node copies all the parameters, and gives zeros to those that a pass does not reach.
"""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor, nn

from gradlab._analysis.graph import ops
from gradlab._capture import torch_internals as internals
from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.replicas import note_original
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import AutogradNode, edges_of, grad_fn, is_leaf, leaves_behind
from gradlab._capture.state.outline import outline


class Replicas(Adapter):
    """Has each replica stand for the model, and takes those zeros out of a pass's `reached`."""

    name = "calls"
    feature = internals.DATA_PARALLEL
    dormant = True

    def install(self, module: Any) -> None:
        self._gave_zeros = False  # in the pass that is running
        around, unwanted = self.context.patches.around, self.context.mode.is_not_wanted
        around(sys.modules[internals.REPLICATING], "replicate", self._replicate)
        around(internals.Scatter, "apply", self._scatter, shortcut=unwanted)
        around(internals.Gather, "apply", self._gather, shortcut=unwanted)

    def _replicate(self, call: PatchedCall) -> Around:
        context, model = self.context, call.argument(0, "network")
        self.wake()
        context.registry.any_replicated = True
        with context.mode.absent() as shown:
            yield
        copies = _weights_and_copies(model, call.result)
        if (node := next(filter(None, (grad_fn(copy) for _, copy in copies)), None)) is not None:
            takes_grad = [edge is not None for edge, _ in node.next_functions]
            node.register_prehook(context.guard.hook(partial(self._look, takes_grad)))
        if not shown:
            return
        for replica in call.result:
            for original, part in _modules(model, replica):
                note_original(part, original)
        for weight, copy in _weights_and_copies(model, call.result):
            if copy.requires_grad and copy is not weight:
                context.registry.twins.set(copy, context.registry.track(weight))
            elif copy is not weight and context.traced:  # it is frozen, or grad is disabled
                context.mode.announce(Call("clone", (weight,), {}, copy))

    def _scatter(self, call: PatchedCall) -> Around:
        if call.args[0] is not internals.Scatter:  # a subclass may do anything
            return
        with self.context.mode.absent():
            yield
        *_, axis, whole = call.args
        if len(parts := call.result) == 1:
            self.context.mode.announce(Call("to", (whole, parts[0].device), {}, *parts), Tensor.to)
        else:
            self.context.mode.announce(Call("chunk", (whole, len(parts), axis), {}, parts))

    def _gather(self, call: PatchedCall) -> Around:
        if call.args[0] is not internals.Gather:
            return
        with self.context.mode.absent():
            yield
        axis, *parts = call.args[2:]
        self.context.mode.announce(Call("cat", (parts, axis), {}, call.result))
        live = grad_fn(call.result)
        if live and (node := self.context.graph.id_of(live)) and not any(map(_is_a_sum, parts)):
            self.context.record.nodes[node].weights = None  # its parts are one term, not one each

    def _look(self, takes_grad: list[bool], grads: tuple[Tensor | None, ...]) -> None:
        """Spares most passes the walk of their graph. `grads` are in the order of the devices."""
        count = len(takes_grad)
        wanted = compress(range(count), takes_grad)
        self._gave_zeros |= any(all(grad is None for grad in grads[i::count]) for i in wanted)

    def on_backward(self, backward: BackwardPass) -> Around:
        self._gave_zeros = False
        yield
        if not (self._gave_zeros and backward.event.reached):
            return
        if any(type(live).__name__ == ops.CHECKPOINT for live in backward.nodes):
            return  # a reentrant one has no edges to the parameters that it reaches
        registry, event = self.context.registry, backward.event
        copying = [live for live in backward.nodes if type(live) is internals.BroadcastBackward]
        others = (live for live in backward.nodes if type(live) is not internals.BroadcastBackward)
        used: set[AutogradNode] = {e for live in others for e in edges_of(live) if is_leaf(e)}
        unused = (registry.find(e.variable) for e in leaves_behind(copying) if e not in used)
        filled = {tracked.id for tracked in unused if tracked is not None} & {*event.reached}
        event.reached = tuple(param for param in event.reached if param not in filled)
        for param in filled:
            self.context.record.params[param].zero_filled = True


def _is_a_sum(tensor: Tensor) -> bool:
    kinds = outline(live)[0] if (live := grad_fn(tensor)) else ()
    return any(kind.startswith(("AddBack", "SubBack", "StackBack")) for kind in kinds)


def _modules(model: nn.Module, replica: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    return zip(nn.Module.modules(model), nn.Module.modules(replica), strict=False)


def _weights_and_copies(
    model: nn.Module, replicas: list[nn.Module]
) -> Iterator[tuple[Tensor, Tensor]]:
    """A replica holds its copies as plain attributes."""
    for replica in replicas:
        for original, part in _modules(model, replica):
            for name, weight in internals.parameters_of(original).items():
                if weight is not None:
                    yield weight, vars(part).get(name, weight)
