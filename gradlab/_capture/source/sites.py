"""Finds the line that is running, and the module being called, on the Python stack."""

import ast
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch

from gradlab._capture.source.closures import leading_to_a_closure
from gradlab._capture.source.destinations import (
    how_returned,
    is_assigned_to,
    key_of,
    target_of,
    targets_of,
)
from gradlab._capture.source.ipython import cell_name, only_calls_a_magic
from gradlab._capture.source.libraries import TrainingLibraries
from gradlab._capture.source.replicas import frames_from, module_in
from gradlab._capture.source.running import RunningSource, syntax_nodes, was_lost
from gradlab._capture.source.stand_ins import STAND_IN
from gradlab._capture.torch_internals import MODULE_CALL
from gradlab._support.secrets import masked_source
from gradlab._support.user_files import absolute, is_installed, is_users, keep_loaded
from gradlab._trace.model import Site, SiteId
from gradlab._trace.record import Record

_MAX_DEPTH = 12  # of the user's frames
_OWN_FRAMES = 4  # at least: `here`, an observer, the guard, and the patch or hook that called it
_MAX_CODE = 80
_MAX_LINES = 8
_MAX_FRAMES = 1_000_000  # in all the chains of calls that are remembered
_CODE, _POSITION = operator.attrgetter("f_code"), operator.attrgetter("f_lasti")
_PLACE = ("f_code", "f_lasti", "f_lineno", "f_globals")
_USER, _LIBRARY = "user", "library"
_Span = tuple[int, int, int, int | None]  # the first and last line, then the columns


@dataclass(slots=True)
class _Stack:
    """What was worked out for one chain of calls. Its frames are numbered from the innermost."""

    codes: list[CodeType]
    module: int | None  # the innermost call of a module
    shown: list[int]  # the frames that become sites
    site: SiteId | None = None


class Sites:
    """Adds the places of the user's code to the record, each once.

    A library's places count too, under a call that has handed it the training.
    """

    def __init__(
        self, record: Record, user_roots: Iterable[Path], miss: Callable[[str, str, SiteId], None]
    ) -> None:
        keep_loaded()
        self._record, self._miss = record, miss
        self._user_roots = tuple(user_roots)
        self._owner = functools.cache(self._owner_of)
        self._assignments = functools.cache(self._assignments_in)
        self._libraries = TrainingLibraries()
        # By where each frame is in its code. Hashing the code itself would be slow.
        self._stacks: dict[tuple[int, ...], list[_Stack]] = {}
        # These two by the ids of code objects, which `_codes` keeps taken.
        self._ids: dict[tuple[int, int, SiteId | None], SiteId] = {}
        self._spans: dict[tuple[int, _Span, SiteId | None], SiteId] = {}
        self._codes: dict[int, CodeType] = {}
        self._room = _MAX_FRAMES
        self.syntax: dict[SiteId, ast.AST] = {}

    def user_frames(self) -> list[FrameType]:
        """The user's frames and those of a library that trains for them, innermost first."""
        frames, stack = self._look(sys._getframe(1))
        return [frames[index] for index in stack.shown]

    def here(self) -> SiteId | None:
        """The expression that is running now. Only observers ask this."""
        return self.locate(sys._getframe(_OWN_FRAMES))[0]

    def locate(self, frame: FrameType | None) -> tuple[SiteId | None, FrameType | None]:
        """The expression that runs in or above the frame, and the innermost call of a module."""
        frames, stack = self._look(frame or sys._getframe(_OWN_FRAMES))
        if stack.site is None:
            shown, users = [], 0
            for index in stack.shown:
                if users < _MAX_DEPTH:
                    shown.append(frames[index])
                    users += not self.in_library(frames[index])
            stack.site = self._called_from(None, shown)
        return stack.site, None if stack.module is None else frames[stack.module]

    def _called_from(self, site: SiteId | None, frames: Sequence[FrameType]) -> SiteId | None:
        """The site of the first frame, which the others lead to from `site`."""
        for frame in reversed(frames):
            key = (id(frame.f_code), frame.f_lasti, site)
            if key not in self._ids:
                self._codes[id(frame.f_code)] = frame.f_code
                self._ids[key] = self._of_frame(frame, site)
            site = self._ids[key]
        return site

    def closed_frames(self) -> list[Any]:
        """Where a library is now under the site that `here` gives, for `reopened`.

        They are copies without the variables, so they keep no tensor alive.
        """
        frames, stack = self._look(sys._getframe(1))
        closed = filter(self.in_library, frames[: min(stack.shown, default=0)])
        return [SimpleNamespace(**{name: getattr(f, name) for name in _PLACE}) for f in closed]

    def reopened(
        self, call: SiteId | None, closed: Sequence[Any], now: SiteId | None
    ) -> SiteId | None:
        """The library's own line in place of the user's call, if it has since proved to train."""
        under = map(self._record.sites.__getitem__, self._record.stack(now))
        if not any(site.library and site.caller == call for site in under):
            return call
        own = itertools.dropwhile(lambda frame: not self._libraries.is_training(frame), closed)
        return self._called_from(call, [*own])

    def in_library(self, frame: FrameType) -> bool:
        return self._owner(frame.f_code.co_filename) is _LIBRARY

    def _look(self, frame: FrameType | None) -> tuple[list[FrameType], _Stack]:
        frames = frames_from(frame)
        for stack in self._stacks.get(key := tuple(map(_POSITION, frames)), ()):
            if all(map(operator.is_, stack.codes, map(_CODE, frames))):
                return frames, stack
        codes = [*map(_CODE, frames)]
        known = self._libraries.known
        owned = [
            i for i, c in enumerate(codes) if self._owner(c.co_filename) and c.co_name != STAND_IN
        ]
        places = {owned[index] for index in self._shown([frames[i] for i in owned])}
        shown = sorted(places.difference(leading_to_a_closure(frames)))
        module = next((index for index, code in enumerate(codes) if code is MODULE_CALL), None)
        self._room -= len(codes)
        if known != self._libraries.known or self._room < 0:
            self._stacks, self._room = {}, _MAX_FRAMES
        self._stacks.setdefault(key, []).append(stack := _Stack(codes, module, shown))
        return frames, stack

    def _shown(self, frames: list[FrameType]) -> Iterator[int]:
        """The places of the user's frames, and of the libraries' that each of them opens."""
        called: list[int] = []
        callback = None
        for index, frame in enumerate(frames):
            if self.in_library(frame):
                called.insert(0, index)
            elif not self._was_generated_for_a_library(frame):
                yield index
                if called:
                    below = [frames[i] for i in called]
                    yield from called[: self._libraries.shown(frame, below, callback)]
                called, callback = [], frame

    def _was_generated_for_a_library(self, frame: FrameType) -> bool:
        """As the `__init__` of a dataclass is, which has no file."""
        home = frame.f_globals.get("__file__")
        generated = frame.f_code.co_filename.startswith("<")
        return generated and type(home) is str and self._owner(home) is _LIBRARY

    def library_classes(self, value: object) -> tuple[str, ...]:
        """The names of the value's class and its bases, except those that the user wrote."""
        homes = {kind: sys.modules.get(kind.__module__) for kind in type(value).__mro__[:-1]}
        files = {kind: getattr(home, "__file__", None) for kind, home in homes.items()}
        return tuple(
            k.__name__ for k, file in files.items() if file and self._owner(file) is not _USER
        )

    def add_syntax(self, frame: FrameType, node: ast.expr | ast.stmt) -> SiteId:
        """A site for code in the frame's file that is not running now."""
        return self._add(frame, node, _span(node), None)

    def is_users(self, code: CodeType) -> bool:
        return self._owner(code.co_filename) is _USER

    def add_definition(self, function: FunctionType) -> SiteId:
        """A site for the first line of a function, which need never have run."""
        frame, line = _frame_for(function), function.__code__.co_firstlineno
        lines = RunningSource.for_frame(frame).lines
        while line < len(lines) and lines[line - 1].lstrip().startswith("@"):
            line += 1
        text = "".join(lines[line - 1 : line])
        return self._add(frame, None, (line, line, len(text) - len(text.lstrip()), None), None)

    def of_argument(self, call: SiteId | None, name: str) -> SiteId | None:
        """The keyword argument of the call that is running, or the call if it gives none."""
        if call is None or not isinstance(node := self.syntax.get(call), ast.Call):
            return call
        if (keyword := next((k for k in node.keywords if k.arg == name), None)) is None:
            return call
        frame, span = self.user_frames()[0], _span(keyword)
        if (key := (id(frame.f_code), span, self._record.sites[call].caller)) not in self._spans:
            self._spans[key] = self._add(frame, node, span, key[2])
        return self._spans[key]

    def of_attribute(self, kind: type, attribute: str, made: SiteId | None) -> SiteId | None:
        """A class's one assignment to an attribute, if its method was running at `made`.

        What was made elsewhere may have replaced that value from outside the class.
        """
        if len(found := self._assignments(kind, attribute)) != 1:
            return None
        (site, lines), sites = found[0], self._record.sites
        calls = (sites[call] for call in self._record.stack(made))
        return site if any(c.file == sites[site].file and c.line in lines for c in calls) else None

    def _assignments_in(self, kind: type, attribute: str) -> list[tuple[SiteId, set[int | None]]]:
        """What the user's methods assign to it, other than constants, with each method's lines."""
        found = []
        for method in (member for base in kind.__mro__ for member in vars(base).values()):
            if type(method) is not FunctionType or not self.is_users(code := method.__code__):
                continue
            if attribute in code.co_names and code.co_argcount:
                frame, path = _frame_for(method), f"{code.co_varnames[0]}.{attribute}"
                lines = {line for *_, line in code.co_lines()}
                found += [
                    (self.add_syntax(frame, node), lines)
                    for node in syntax_nodes(RunningSource.for_frame(frame))
                    if isinstance(node, ast.expr) and not isinstance(node, ast.Constant)
                    if node.lineno in lines and is_assigned_to(node, path)
                ]
        return found

    def _owner_of(self, file: str) -> str | None:
        """None for Python, torch and gradlab."""
        if only_calls_a_magic(file):
            return None
        if file.startswith("<"):
            return None if file.startswith(("<frozen", "<eval_with_key", "<@")) else _USER
        if is_users(file, self._user_roots):
            return _USER
        return _LIBRARY if is_installed(file) else None

    def _of_frame(self, frame: FrameType, caller: SiteId | None) -> SiteId:
        """Once a line is warm, Python 3.11 calls built-ins from another of its instructions."""
        positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        line, end_line, column, end_column = next(positions)
        line = line or frame.f_lineno or 1
        span = (line, end_line or line, column or 0, end_column)
        if (key := (id(frame.f_code), span, caller)) not in self._spans or column is None:
            self._spans[key] = self._add_frame(frame, span, caller)
        return self._spans[key]

    def _add_frame(self, frame: FrameType, span: _Span, caller: SiteId | None) -> SiteId:
        try:
            node: Any = RunningSource.executing(frame).node
        except Exception:  # any trouble with the source only costs the names
            node = None
        node = node or _expression_at(frame, span)
        site = self._add(frame, node, span, caller)
        if node is None and was_lost(frame):  # a value that leaves torch is followed in the source
            self._miss("calls", "the source of a file that changed after it was imported", site)
        return site

    def _add(
        self,
        frame: FrameType,
        node: ast.AST | None,
        span: _Span,
        caller: SiteId | None,
    ) -> SiteId:
        line, end_line, column, end_column = span
        file = frame.f_code.co_filename
        lines = RunningSource.for_frame(frame).lines
        text = "".join(lines[line - 1 : line])
        file = cell_name(file) or (file if file.startswith("<") else absolute(file))
        first, last = _statement_lines(node, line)
        self._keep_lines(
            file, {n: masked_source("".join(lines[n - 1 : n])) for n in range(first, last + 1)}
        )
        # Python counts columns in UTF-8 bytes.
        encoded = text.encode(errors="replace")
        start = len(encoded[:column].decode(errors="ignore"))
        end = len(encoded[: end_column if end_line == line else None].decode(errors="ignore"))
        code = masked_source(text)[start:end].strip()
        if end_line != line and isinstance(node, ast.expr):
            code = masked_source(ast.unparse(node))
        if len(code) > _MAX_CODE:
            code = code[: _MAX_CODE - 3] + "..."
        sites = self._record.sites
        site, function = SiteId(len(sites)), frame.f_code.co_name
        info = sites[site] = Site(
            file, line, start, end, (first, last), function, code, target_of(node), caller
        )
        info.library = self.in_library(frame)
        if node is not None:
            self.syntax[site] = node
            # What a library calls the result of the user's function is no name for it.
            is_callback = not info.library and caller is not None and sites[caller].library
            info.key, info.targets = key_of(node), targets_of(node)
            if not is_callback:
                info.returned, info.returned_at = how_returned(node)
        return site

    def _keep_lines(self, file: str, lines: dict[int, str]) -> None:
        """A line that reads differently for two sites, as after a reload, is shown for neither."""
        kept = self._record.sources.setdefault(file, {})
        kept.update({n: text if kept.get(n, text) == text else "" for n, text in lines.items()})


def calling_modules(frame: FrameType | None = None) -> Iterator[torch.nn.Module]:
    """The modules whose forward is running, innermost first, from the frame outwards.

    Read from the stack because module hooks change how torch.compile and torch.jit behave.
    """
    frame = frame or sys._getframe(1)
    if frame.f_code is MODULE_CALL:  # often the only one that is wanted
        yield module_in(frame)
    for caller in frames_from(frame)[1:]:
        if caller.f_code is MODULE_CALL:
            yield module_in(caller)


def _frame_for(function: FunctionType) -> Any:
    """All that a site needs of a frame, for a function that is not running."""
    return SimpleNamespace(f_code=function.__code__, f_globals=function.__globals__)


def _span(node: ast.expr | ast.stmt | ast.keyword) -> _Span:
    return node.lineno, node.end_lineno or node.lineno, node.col_offset, node.end_col_offset


def _expression_at(frame: FrameType, span: _Span) -> ast.expr | None:
    """`executing` gives up on a warm call of a built-in, and on a cell's line of statements."""
    nodes = syntax_nodes(RunningSource.for_frame(frame))
    return next((n for n in nodes if isinstance(n, ast.expr) and _span(n) == span), None)


def _statement_lines(node: Any, line: int) -> tuple[int, int]:
    while node is not None and not isinstance(node, ast.stmt):
        node = node.parent
    if node is None or hasattr(node, "body"):
        return line, line
    return max(node.lineno, line - _MAX_LINES), min(node.end_lineno or line, line + _MAX_LINES)
