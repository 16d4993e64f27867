"""The graphs that cannot be backpropagated an extra time without side effects."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch.autograd.function import BackwardCFunction

from gradlab._capture import torch_internals as internals
from gradlab._capture.distributed.dtensors import is_dtensor
from gradlab._capture.guard import is_device_error
from gradlab._capture.measure.tensors import is_in_memory
from gradlab._capture.state.graph import AutogradNode, is_leaf, raw_saved, saved_slots
from gradlab._trace.record import UNREADABLE

_CHECKPOINT = "an activation checkpoint would run its forward again, and update its buffers twice"
_BY_NODE = {
    "CheckpointFunctionBackward": "a reentrant checkpoint's backward writes `.grad` itself",
    "CompiledFunctionBackward": "a compiled region's backward overwrites its saved tensors",
}
SHARDED = "FSDP and ZeRO free the weights, and gather them with collectives during backward"
UNREAD = f"it would need {UNREADABLE}"


class Declined(RuntimeError):
    """An extra backward pass would disturb the training, or be wrong."""


def unsafe(function: str, problem: str) -> Declined:
    return Declined(f"the backward of `{function}` is not known to be safe to repeat: it {problem}")


def require_supported(nodes: Iterable[AutogradNode]) -> None:
    """Raise `Declined` if this torch cannot attribute, or the graph's weights are sharded."""
    if problem := internals.lacking(internals.ATTRIBUTION):
        raise Declined(problem)
    for node in nodes:
        if is_leaf(node):
            if "ds_id" in vars(node.variable) or is_dtensor(node.variable):
                raise Declined(SHARDED)
        elif isinstance(node, BackwardCFunction):
            module = internals.function_of(type(node)).__module__
            if module.startswith(("torch.distributed.fsdp.", "deepspeed.runtime.zero.")):
                raise Declined(SHARDED)


def require_replayable(nodes: Iterable[AutogradNode]) -> None:
    """Raise `Declined` if calling one of these nodes would have a side effect.

    A Python Function passes, because `functions.py` only ever runs a copy of its backward.
    """
    for node in nodes:
        if problem := _hazard(node):
            raise Declined(problem)
        require_no_cpp_function(node)
        if not all(is_in_memory(tensor) for _, tensor in raw_saved(node)):
            raise Declined(UNREAD)


def require_no_cpp_function(node: AutogradNode) -> None:
    if name := internals.cpp_function_name(node):
        raise unsafe(name, "is written in C++")


def is_plain(node: AutogradNode) -> bool:
    """Whether calling the node runs only torch's own derivative formulas."""
    custom = isinstance(node, BackwardCFunction) or internals.cpp_function_name(node)
    return not (custom or type(node).__name__ == internals.WRITE_INTO_VIEW or _hazard(node))


def _hazard(node: AutogradNode) -> str | None:
    """The side effect that calling the node would have, in words, if it would have one."""
    if problem := _BY_NODE.get(type(node).__name__):
        return problem
    for _, slot in saved_slots(node):
        if problem := internals.lacking(internals.SAVED_TENSORS):
            return problem
        if (unpack := internals.unpack_hook_of(slot)) is not None:
            checkpoint = getattr(unpack, "__module__", "") == "torch.utils.checkpoint"
            return _CHECKPOINT if checkpoint else "saved-tensor hooks would run again"
    return None


def has_hooks(node: AutogradNode) -> bool:
    """Whether the node has Python hooks. Only the handle of a new one leads to their table."""
    if is_leaf(node):
        return bool(internals.hooks_of(node.variable))
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


@contextmanager
def declining_on_error() -> Iterator[None]:
    """Turn the failure of an extra pass, as for lack of memory, into `Declined`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Declined) or is_device_error(error):
            raise
        if "a second time" in str(error):
            raise Declined("the graph was already freed: attribute before backward") from None
        raise Declined(f"an extra backward pass raised {type(error).__name__}: {error}") from error
