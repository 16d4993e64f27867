"""The derivative of a custom Function in an extra pass, from an isolated copy of its backward.

The real backward may overwrite what it saved, count its calls or start a pass of its own, and so
only the user's own pass runs it.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from gradlab._capture import torch_internals as internals
from gradlab._capture.guard import is_device_error
from gradlab._capture.state.graph import AutogradNode
from gradlab._experiments.attribution.hazards import unsafe
from gradlab._experiments.attribution.isolation import Isolation
from gradlab._experiments.state import default_devices, undisturbed

# The methods by which autograd runs a Function's backward. The second takes one list.
_ENTRIES = {
    name: vars(BackwardCFunction)[name]
    for name in ("apply", "apply_boxed")
    if name in vars(BackwardCFunction)
}
_extra_passes: list[Callable[[], bool]] = []
_lock = threading.Lock()


def function_names(nodes: Iterable[AutogradNode]) -> list[str]:
    """The custom Functions among the nodes, apart from those that only pass gradient on."""
    kinds = {type(node) for node in nodes if isinstance(node, BackwardCFunction)}
    custom = (kind for kind in kinds if kind.__name__ not in internals.PASS_THROUGH)
    return sorted(internals.function_of(kind).__name__ for kind in custom)


def backward_of(node: AutogradNode, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """What the Function's backward would return. Raises `Declined` if no copy can tell."""
    function = internals.function_of(type(node))
    if type(node).__name__ in internals.PASS_THROUGH:
        return (None,) * (len(node.needs_input_grad) - len(grads)) + tuple(grads)
    if function.__module__ in internals.REPEATABLE_FUNCTIONS:
        return _as_tuple(_ENTRIES["apply"](node, *grads))
    if getattr(function, "clear_saved_tensors_on_access", False):
        raise unsafe(function.__name__, "frees its saved tensors as it reads them")
    with internals.no_function_modes(), torch.no_grad(), undisturbed(_devices(node)) as has_drawn:
        sent = _run_copy(function, node, grads)
        if has_drawn() and not all(map(_same, sent, _run_copy(function, node, grads))):
            raise unsafe(function.__name__, "draws random numbers, and gives another gradient")
    return sent


@contextmanager
def copies_instead(in_extra_pass: Callable[[], bool]) -> Iterator[None]:
    """While `in_extra_pass()` is true, a Function that torch itself calls runs as a copy."""
    with _lock:
        _extra_passes.append(in_extra_pass)
        for name in _ENTRIES:
            setattr(BackwardCFunction, name, _diverted(name))
    try:
        yield
    finally:
        with _lock:
            _extra_passes.remove(in_extra_pass)
            if not _extra_passes:
                for name, original in _ENTRIES.items():
                    setattr(BackwardCFunction, name, original)


def _diverted(name: str) -> Callable[..., Any]:
    def entry(node: AutogradNode, *args: Any) -> Any:
        if any(is_extra() for is_extra in _extra_passes[:]):
            return backward_of(node, args if name == "apply" else args[0])
        return _ENTRIES[name](node, *args)

    return entry


def _devices(node: AutogradNode) -> set[torch.device]:
    """The devices of the Function's inputs and outputs, and the one that "cuda" stands for."""
    inputs = (internals.outputs_of(e)[slot] for e, slot in node.next_functions if e is not None)
    devices = {tensor.device for tensor in (*inputs, *internals.outputs_of(node))}
    return devices.union(default_devices())


def _run_copy(function: Any, node: AutogradNode, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Run a copy of the backward, on copies of its `ctx` and of the gradients."""
    isolation = Isolation()
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    try:
        given = [None if grad is None else grad.detach().clone() for grad in grads]
        arguments = [given] if getattr(function, "boxed_grads_call", False) else given
        copy_of = isolation.function if inspect.isfunction(backward) else isolation.copy
        sent = copy_of(backward, "backward")(isolation.copy(node, "ctx"), *arguments)
        if isolation.refusal is not None:
            raise isolation.refusal
        if any(tensor.is_leaf and tensor.grad is not None for tensor in isolation.tensors):
            isolation.refuse("writes `.grad` itself")
        return _as_tuple(sent)
    except Exception as error:
        if is_device_error(error) or "a second time" in str(error):
            raise
        problem = isolation.refusal or f"raised {type(error).__name__} when run on copies: {error}"
        raise unsafe(function.__name__, str(problem)) from error
    finally:
        isolation.close()


def _as_tuple(sent: object) -> tuple[Any, ...]:
    return sent if isinstance(sent, tuple) else (sent,)


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.to_dense().nan_to_num(), second.to_dense().nan_to_num())
    return first is second
