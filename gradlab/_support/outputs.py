"""Checks before a run that its files can be written, and writes them after it."""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gradlab._support.errors import UsageError
from gradlab._support.file_kinds import Kind
from gradlab._support.files import write_atomically


def require_working_folder() -> None:
    try:
        os.getcwd()
    except OSError:
        raise UsageError("the working folder has been deleted: change to one that exists") from None


def require_folder(folder: Path) -> None:
    """Refuse a folder that cannot be made or written to. Creates nothing."""
    with _explained(folder):
        existing = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
        if not existing.is_dir():
            raise UsageError(f"cannot write to {folder}: {existing} is not a folder")
        # Permission bits miss read-only mounts and say yes to root, so try it.
        tempfile.TemporaryFile(dir=existing).close()


def require_file(path: Path) -> None:
    with _explained(path):
        if path.is_dir():
            raise UsageError(f"cannot write to {path}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if path.is_file() or not path.exists():  # a pipe or a device is written in place
            require_folder(path.parent)


def require_output(path: Path, kind: Kind, source: Path | None = None) -> None:
    """`require_file`, which also refuses code, the command's input and a file of another kind.

    `--json train.py config.py` is a forgotten file name, not a wish to lose train.py.
    """
    require_file(path)
    code = {".py": "a Python script", ".ipynb": "a notebook"}.get(path.suffix)
    if code or (source and path.exists() and path.samefile(source)):
        what = code or "the input"
        raise UsageError(f"will not write over {path}, {what}: name {kind.suffix} file")
    require_kind(path, kind)


def require_kind(path: Path, kind: Kind) -> None:
    """Worth asking again just before writing: the script may have made the file meanwhile."""
    with _explained(path):
        if not kind.may_replace(path):
            raise UsageError(
                f"will not write over {path}, which is not {kind.name}: name another file"
            )


def holds(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.read_bytes() == content
    except OSError:
        return False


def write(files: Mapping[Path, str | bytes]) -> None:
    for path, content in files.items():
        with _explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}") from None
