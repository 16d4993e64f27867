"""Looks through the objects that libraries put around a model or an optimizer."""

import sys

from torch import nn
from torch.optim import Optimizer

from gradlab._capture.source.namespace import is_a
from gradlab._capture.torch_internals import WRAPPED_AS, children_of, parameters_of
from gradlab._support.user_files import is_installed

_MODULE_WRAPPERS = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}


def wraps(module: nn.Module, attribute: str) -> bool:
    """Whether this child is the model, and `module` only a shell around it."""
    if attribute == "module":
        return any(kind.__name__ in _MODULE_WRAPPERS for kind in type(module).__mro__)
    return attribute in WRAPPED_AS or (attribute.startswith("_") and _is_a_shell(module))


def unwrapped(module: nn.Module) -> nn.Module:
    for attribute, child in children_of(module).items():
        if child is not None and wraps(module, attribute):
            return unwrapped(child)
    return module


def inner_optimizer(optimizer: Optimizer) -> Optimizer | None:
    """The real optimizer in a wrapper that has no parameter groups of its own."""
    attributes = vars(optimizer)
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    if "param_groups" in attributes:
        return None
    if type(inner).__name__.startswith("DeepSpeedZero"):
        inner = vars(inner).get("optimizer")
    return inner if is_a(inner, Optimizer) else None


def _is_a_shell(module: nn.Module) -> bool:
    """Whether a library made it, and it holds one model and nothing else."""
    file = getattr(sys.modules.get(type(module).__module__), "__file__", None)
    if not file or parameters_of(module) or not is_installed(file):
        return False
    children = (child for child in children_of(module).values() if child is not None)
    return len({id(unwrapped(child)) for child in children}) == 1
