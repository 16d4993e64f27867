"""Builds the code of a function that takes another's arguments, and hands them on.

Scripts test for a feature by reading `__code__.co_varnames`, and change a default through
`__kwdefaults__`. Both work on a lookalike, as it has the same variables and applies the defaults.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

_PLACEHOLDER = "the replacement"
_ANY_ARGUMENTS = (lambda *args, **kwargs: None).__code__


def lookalike(original: Any, replacement: Callable[..., Any]) -> Any:
    """A new function that calls `replacement`, except where torch.compile traces into it."""
    is_python = isinstance(original, FunctionType)
    body = "return (_original if _is_compiling() else _replacement)({})"
    # A copy: the cached code is shared, and `never_compile` marks the code itself.
    code = _compiled(original.__code__ if is_python else _ANY_ARGUMENTS, body).replace()
    held = {
        "_is_compiling": torch.compiler.is_compiling,
        "_original": original,
        "_replacement": replacement,
    }
    # TorchScript compiles the unwrapped source against this function's globals.
    scope = getattr(inspect.unwrap(original), "__globals__", globals())
    closure = tuple(CellType(held[name]) for name in code.co_freevars)
    function: Any = functools.wraps(original)(FunctionType(code, scope, closure=closure))
    if is_python:
        function.__defaults__ = original.__defaults__
        function.__kwdefaults__ = original.__kwdefaults__
    return function


def lookalike_code(original: CodeType, replacement: Callable[..., Any]) -> CodeType:
    """Code to put into the original's own function. That has no closure, so it is a constant."""
    code = _compiled(original, f"return {_PLACEHOLDER!r}.__call__({{}})")
    constants = (replacement if value == _PLACEHOLDER else value for value in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def skipped_by_warnings(code: CodeType) -> CodeType:
    """`warnings` passes over the frames of files that are named like the import machinery's.

    So a warning that a patched function addresses to its caller still reaches that line.
    """
    return code.replace(co_filename=f"{__file__} (unseen by warnings, like importlib._bootstrap)")


@functools.cache
def _compiled(original: CodeType, body: str) -> CodeType:
    """`body` has a `{}` for the arguments."""
    names, count = original.co_varnames, original.co_argcount
    keywords = names[count : count + original.co_kwonlyargcount]
    rest = iter(names[count + len(keywords) :])
    star = [f"*{next(rest)}"] if original.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(rest)}"] if original.co_flags & inspect.CO_VARKEYWORDS else []
    declared = [*names[:count], *(star or (["*"] if keywords else [])), *keywords, *stars]
    if original.co_posonlyargcount:
        declared.insert(original.co_posonlyargcount, "/")
    passed = [*names[:count], *star, *(f"{name}={name}" for name in keywords), *stars]
    unreached = " = ".join([*filter(str.isidentifier, rest), "None"])  # declares the variables
    source = f"""
def outer(_is_compiling, _original, _replacement):
    def inner({", ".join(declared)}):
        {body.format(", ".join(passed))}
        {unreached}
"""
    code = compile(source, __file__, "exec")
    for _ in ("outer", "inner"):
        code = next(value for value in code.co_consts if isinstance(value, CodeType))
    code = code.replace(
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=original.co_firstlineno,
    )
    return skipped_by_warnings(code)
