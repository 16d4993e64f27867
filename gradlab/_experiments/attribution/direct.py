"""Attribution of live loss tensors: one extra backward pass for each."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gradlab._capture.context import Context, Options
from gradlab._capture.distributed.dtensors import is_dtensor
from gradlab._capture.source.namespace import is_a, variables
from gradlab._capture.state.graph import AutogradNode, grad_fn, leaves_behind
from gradlab._capture.torch_internals import FSDP_STATE, hooks_of, no_function_modes
from gradlab._experiments.attribution.hazards import (
    SHARDED,
    Declined,
    has_hooks,
    require_replayable,
    require_supported,
)
from gradlab._experiments.attribution.products import Flat, attribution_event
from gradlab._experiments.attribution.replay import ordered, propagate, seed
from gradlab._trace.record import Record

_HOOKED = (
    "a backward hook may change the gradient, and must not fire twice."
    " `gradlab.watch(attribute=True)` can tell whether it does"
)


def term_gradients(losses: Mapping[str, Tensor]) -> dict[Tensor, dict[str, Tensor]]:
    """For each leaf that a loss reaches, that loss's gradient."""
    grads: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
    for name, loss in losses.items():
        if loss.requires_grad:
            start = seed([(loss, torch.ones_like(loss))])
            leaves = set(leaves_behind(start))
            for leaf, received in propagate(start, leaves).items():
                grads[leaf.variable][name] = received[0]
    return grads


def attribute(losses: Mapping[str, Tensor], modules: Mapping[str, nn.Module]) -> Record:
    """A record with the names, and one `Attribution` event."""
    context = Context(Options(), modules)
    with no_function_modes():
        parts = [part for module in modules.values() for part in module.modules()]
        params = [param for module in modules.values() for param in module.parameters()]
        if any(map(is_dtensor, params)) or any(hasattr(part, FSDP_STATE) for part in parts):
            raise Declined(SHARDED)
        live = [loss for loss in losses.values() if loss.requires_grad]
        nodes = ordered(seed((loss, torch.ones_like(loss)) for loss in live))
        require_supported(nodes)
        require_replayable(nodes)
        if any(map(has_hooks, nodes)) or _hooked_variable(context, set(nodes)):
            raise Declined(_HOOKED)
        grads = term_gradients(losses)
        # An input that requires grad is no part of the model.
        weights = [leaf for leaf in grads if isinstance(leaf, nn.Parameter) or not modules]
        by_param = {
            tracked.id: {name: Flat.of(grad) for name, grad in grads[leaf].items()}
            for leaf, tracked in context.registry.live(weights)
        }
        context.update_names()
        context.emit(attribution_event(list(losses), by_param))
        context.registry.forget_tensors()
    return context.record


def _hooked_variable(context: Context, nodes: set[AutogradNode]) -> bool:
    """An activation's hooks cannot be found from the graph, only from the tensor."""
    found = (variable.value for variable in variables(context.sites.user_frames(), depth=2))
    return any(is_a(t, Tensor) and hooks_of(t) and grad_fn(t) in nodes for t in found)
