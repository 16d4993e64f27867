"""Reads an object's attributes without running the user's code a second time."""

import functools
import inspect
from types import FunctionType
from typing import Any

from gradlab._support.user_files import is_users


def stored(owner: object, name: str, default: Any = None) -> Any:
    """As `getattr`, but the default if a property or a `__getattr__` of the user's would run."""
    kind: type = type(owner)
    computed, has_fallback = _users_code(kind, name)
    if computed or has_fallback:
        held = inspect.getattr_static(owner, name, default)
        return default if hasattr(type(held), "__get__") and not callable(held) else held
    return getattr(owner, name, default)


def is_training(module: object) -> bool:
    training = vars(module).get("training")
    return stored(module, "training", True) if training is None else training


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Its `param_groups`. If the user's property gives those, the ones that it holds."""
    if (groups := stored(optimizer, "param_groups")) is not None:
        return groups
    held = [*vars(optimizer).values()]
    inner = (vars(value).get("param_groups") for value in held if type(value).__dictoffset__)
    return next(filter(_are_groups, (*held, *inner)), None) or optimizer.param_groups


def _are_groups(value: Any) -> bool:
    return type(value) is list and all(type(g) is dict and "params" in g for g in value or [0])


@functools.lru_cache(maxsize=4096)
def _users_code(kind: type, name: str) -> tuple[bool, bool]:
    """Whether the user's code computes the attribute, and whether it would if that were missing."""

    def is_theirs(attribute: str) -> bool:
        found = next((vars(b)[attribute] for b in kind.__mro__ if attribute in vars(b)), None)
        getter = getattr(type(found), "__get__", None)
        candidates = (found, getattr(found, "fget", None), getattr(found, "func", None), getter)
        functions = (each for each in candidates if isinstance(each, FunctionType))
        return any(is_users(function.__code__.co_filename) for function in functions)

    return is_theirs(name) or is_theirs("__getattribute__"), is_theirs("__getattr__")
