"""The graphs that cannot be backpropagated an extra time without side effects."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.autograd.function import BackwardCFunction

from gradlab._attribution.replay import PASS_THROUGH
from gradlab._capture import torch_internals as internals
from gradlab._capture.distributed.exchange import world
from gradlab._capture.measure.tensors import readable
from gradlab._capture.state.graph import AutogradNode, is_leaf, saved_slots

_CHECKPOINT = "an activation checkpoint would run its forward again, and update its buffers twice"
_BY_NODE = {
    "CheckpointFunctionBackward": "a reentrant checkpoint's backward writes `.grad` itself",
    "CompiledFunctionBackward": "a compiled region's backward overwrites its saved tensors",
}
SHARDED = "FSDP and ZeRO free the weights, and gather them with collectives during backward"


class Declined(RuntimeError):
    """Attribution would disturb the training, or be wrong."""


def require_replayable(nodes: Iterable[AutogradNode]) -> None:
    """Raise `Declined` unless an extra pass through these nodes is known to leave no trace."""
    for node in nodes:
        if problem := internals.lacking(internals.ATTRIBUTION) or internals.lacking(
            internals.SAVED_TENSORS
        ):
            raise Declined(problem)
        name = type(node).__name__
        if name in _BY_NODE:
            raise Declined(_BY_NODE[name])
        if is_leaf(node):
            if hasattr(node.variable, "ds_id") or not readable(node.variable):
                raise Declined(SHARDED)
        elif isinstance(node, BackwardCFunction) and name not in PASS_THROUGH and world()[1] > 1:
            module = internals.function_of(type(node)).__module__
            sharded = "fsdp" in module or "deepspeed" in module
            raise Declined(SHARDED if sharded else f"`{name}` might run a collective a second time")
        elif (unpack := _unpack_hook(node)) is not None:
            checkpoint = getattr(unpack, "__module__", "") == "torch.utils.checkpoint"
            raise Declined(_CHECKPOINT if checkpoint else "saved-tensor hooks would run again")


def _unpack_hook(node: AutogradNode) -> object:
    hooks = (internals.unpack_hook_of(slot) for _, slot in saved_slots(node))
    return next((hook for hook in hooks if hook is not None), None)


def has_hooks(node: AutogradNode) -> bool:
    """Whether Python hooks sit on the node. A handle is the only way to their table."""
    if is_leaf(node) and internals.hooks_of(node.variable):
        return True
    found = False
    for register in () if is_leaf(node) else (node.register_hook, node.register_prehook):
        handle = register(lambda *_: None)
        found |= len(handle.hooks_dict_ref()) > 1
        handle.remove()
    return found


@contextmanager
def undisturbed() -> Iterator[None]:
    """A custom backward may draw random numbers, or fail when it is called out of turn."""
    in_use = torch.cuda.is_initialized()
    with torch.random.fork_rng([torch.cuda.current_device()] if in_use else [], device_type="cuda"):
        try:
            yield
        except Declined:
            raise
        except Exception as error:
            if "a second time" in str(error):
                raise Declined("the graph was already freed: attribute before backward") from None
            raise Declined(
                f"an extra backward pass raised {type(error).__name__}: {error}"
            ) from error
