"""The source text that running code was compiled from, which the file may no longer hold."""

import ast
import dis
import functools
import linecache
import re
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import executing
import psutil

from gradlab._capture.source.ipython import cell_name
from gradlab._support.user_files import versions

_NAME = "<gradlab source>"
_QUIET: Any = ("ignore", None, Warning, re.compile(_NAME), 0)
_NAMING = frozenset((*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst))
_OPERATORS = ("BINARY_OP", "COMPARE_OP", "CALL")


class RunningSource(executing.Source):
    """A text that is known to match the code of a frame. It is empty if there is none."""

    @classmethod
    def for_frame(cls, frame: FrameType, use_cache: bool = True) -> executing.Source:
        code = frame.f_code
        if _is_only_in_memory(frame):
            return executing.Source.for_frame(frame)
        return _source_of(code, id(code), code.co_filename)


def syntax_nodes(source: executing.Source) -> Iterator[ast.AST]:
    """There are none if the text does not parse."""
    if source.tree is not None:
        yield from ast.walk(source.tree)


def was_lost(frame: FrameType) -> bool:
    """Whether the frame's file was edited or deleted before its text could be kept."""
    file = frame.f_code.co_filename
    had_a_file = versions(file) or frame.f_globals.get("__file__") == file
    return bool(had_a_file) and file[:1] != "<" and not RunningSource.for_frame(frame).text


def _is_only_in_memory(frame: FrameType) -> bool:
    """A cell, a string or a zipped module has no file that could be edited."""
    file = frame.f_code.co_filename
    if file.startswith("<") or cell_name(file):
        return True
    if versions(file):
        return False
    linecache.getlines(file, frame.f_globals)
    entry = linecache.cache.get(file, ())
    return len(entry) > 1 and entry[1] is None  # it has no time of modification


@functools.lru_cache(maxsize=1024)
def _source_of(code: CodeType, address: int, file: str) -> executing.Source:
    """Equal code objects may come from different lines, hence the other two keys."""
    known = versions(file)
    # These need no proof, which code that an import hook has rewritten could not give.
    trusted = {v.lines for v in known if v.imported or v.changed < _process_start()}
    texts = dict.fromkeys(version.lines for version in known)
    if len(texts) == 1 and trusted:
        return _parsed(*trusted)
    cached: Any = linecache.cache.get(file, ())  # an earlier traceback may have read the file
    if len(cached) > 1:
        texts[tuple(cached[2])] = None
    return _parsed(next((lines for lines in texts if _compiles_to(lines, code)), ()))


@functools.cache
def _process_start() -> float:
    with suppress(psutil.Error, OSError):
        return float(psutil.Process().create_time())
    return 0.0


@functools.lru_cache(maxsize=256)
def _parsed(lines: tuple[str, ...]) -> executing.Source:
    with _quiet():
        return RunningSource(_NAME, lines)


def _compiles_to(lines: tuple[str, ...], code: CodeType) -> bool:
    skipped: set[int] = set()
    if any(name.startswith("@py") for name in (*code.co_names, *code.co_varnames)):
        # pytest has rewritten its assertions.
        for node in syntax_nodes(_parsed(lines)):
            if isinstance(node, ast.Assert):
                skipped.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    alike = (other for other in _compiled(lines) if other.co_qualname == code.co_qualname)
    return _tokens(code, skipped) in (_tokens(other, skipped) for other in alike)


@functools.lru_cache(maxsize=16)
def _compiled(lines: tuple[str, ...]) -> list[CodeType]:
    """The module's code, and that of everything defined in it."""
    try:
        with _quiet():
            codes = [compile("".join(lines), _NAME, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _tokens(code: CodeType, skipped: set[int]) -> set[Hashable]:
    """The names, constants and operators in the code, each with its exact place."""
    return {
        # `dis` gives keywords only by their place among the constants, which rewriting moves.
        (
            op.positions,
            code.co_consts[op.arg or 0] if op.opname == "KW_NAMES" else op.argrepr or op.arg,
        )
        for op in dis.get_instructions(code)
        if op.opcode in _NAMING or op.opname in _OPERATORS
        if op.positions and op.positions.lineno and op.positions.lineno not in skipped
        if not isinstance(op.argval, CodeType | frozenset | None)  # no stable text, or implicit
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """Python gave the text's warnings once. `catch_warnings` would make it repeat the user's."""
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_QUIET)
