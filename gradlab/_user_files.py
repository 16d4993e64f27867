"""Tells the user's source files from libraries', and keeps their text in case they are edited."""

import functools
import os
import sys
import sysconfig
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parent
_LIBRARIES = (
    _PACKAGE,
    Path(sysconfig.get_path("stdlib")),
    Path(tokenize.__file__).parent,  # Homebrew's `sysconfig` names it through a symbolic link
)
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
    installed = "site-packages" in path.parts or "dist-packages" in path.parts
    # On Windows a command is a zip file, which runs as `gradlab.exe\__main__.py`.
    launcher = path.parent in _LAUNCHERS or path.parent.suffix.lower() == ".exe"
    torch = getattr(sys.modules.get("torch"), "__path__", ())  # it may be built from source
    return not (installed or launcher or any(map(path.is_relative_to, (*_LIBRARIES, *torch))))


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
