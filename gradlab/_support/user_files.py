"""Tells the user's source files from libraries', and keeps their text in case they are edited."""

import functools
import os
import sys
import sysconfig
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (
    _PACKAGE,
    Path(sysconfig.get_path("stdlib")),
    Path(tokenize.__file__).parent,  # Homebrew's `sysconfig` names it through a symbolic link
)
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_LAUNCHERS = {
    Path(sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))),
    Path(sysconfig.get_path("scripts")),
}


class Version(NamedTuple):
    """A file's text at one time."""

    lines: tuple[str, ...]
    changed: float  # when the file was last written or replaced
    imported: bool  # it was read as Python loaded it


_versions: dict[str, list[Version]] = {}  # oldest first


def is_users(file: str, roots: Iterable[Path] = ()) -> bool:
    """`roots` are the user's own code, even if they are installed among libraries."""
    path = Path(absolute(file))
    if any(map(path.is_relative_to, (_PACKAGE / "_cases", *roots))):
        return True
    # On Windows a command is a zip file, which runs as `gradlab.exe\__main__.py`.
    launcher = path.parent in _LAUNCHERS or path.parent.suffix.lower() == ".exe"
    if launcher or _INSTALLED.intersection(path.parts):
        return False
    return not any(map(path.is_relative_to, (*_LIBRARIES, *_torch_folders())))


def is_installed(file: str) -> bool:
    """Whether the file belongs to an installed package other than torch and gradlab."""
    path = Path(absolute(file))
    own = any(map(path.is_relative_to, (_PACKAGE, *_torch_folders())))
    return not own and not _INSTALLED.isdisjoint(path.parts)


def as_imported(file: str) -> str:
    """`package/module.py`, for a file of an installed package, on whichever system it was."""
    parts = PureWindowsPath(file).parts
    start = max((i + 1 for i, part in enumerate(parts) if part in _INSTALLED), default=0)
    return "/".join(parts[start:]) if start else file


def _torch_folders() -> list[Path]:
    """It may be built from source."""
    return [*map(Path, getattr(sys.modules.get("torch"), "__path__", ()))]


def absolute(file: str) -> str:
    try:
        return os.path.abspath(file)
    except OSError:  # the working folder was deleted
        return file


def versions(file: str, imported: bool = False) -> list[Version]:
    """Each text that the file was seen to have, including its present one."""
    known = _versions.setdefault(file, [])
    with suppress(OSError, SyntaxError, ValueError):
        status = os.stat(file)
        changed = max(status.st_mtime, status.st_ctime)
        if os.path.isfile(file) and (imported or not known or known[-1].changed != changed):
            with tokenize.open(file) as text:
                known.append(Version(tuple(text), changed, imported))
    return known


def keep_loaded() -> None:
    """Keep the text of the user's modules that are already imported."""
    for module in list(sys.modules.values()):
        # A subclass may be lazy, and load itself when it is looked at.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if type(file) is str and "site-packages" not in file and _is_users_source(file):
            versions(file)


def keep_as_imported(roots: Iterable[Path]) -> None:
    """From now on, keep the text of each of the user's modules as Python loads it.

    It is for a process that runs one program, and is never undone.
    """
    load = SourceFileLoader.get_code

    @functools.wraps(load)
    def get_code(self: SourceFileLoader, fullname: str) -> Any:
        if is_users(file := os.fspath(self.path), roots):
            versions(file, imported=True)
        return load(self, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


@functools.cache
def _is_users_source(file: str) -> bool:
    return file.endswith(".py") and is_users(file)
