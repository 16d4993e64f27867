"""Checks before a run that its files can be written, and writes them after it.

Each output has a marker near its start, and only a file with the same marker is replaced.
"""

import errno
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gradlab._support.commands import UsageError
from gradlab._support.files import strict_json, write_atomically

_HEAD_BYTES = 2**14


class OutputKind(NamedTuple):
    """What one output option writes."""

    name: str
    suffix: str  # with its article
    # How such a file starts, and what tells it from others that start so. Without white space.
    start: str
    marker: str = ""

    def may_replace(self, path: Path) -> bool:
        """Whether writing there loses nothing of the user's. A pipe or a device is not read."""
        if not path.is_file():
            return True
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        text = "".join(head.decode("utf-8-sig", errors="replace").split())
        is_empty = not text and len(head) < _HEAD_BYTES
        return is_empty or (text.startswith(self.start) and self.marker in text)


TRACE = OutputKind("a gradlab trace", "a .json", '{"format":"gradlab-trace"')
RESULTS = OutputKind("the output of gradlab's --json", "a .json", '{"format":"gradlab-results"')
REPORT = OutputKind("a gradlab HTML report", "an .html", "<!doctypehtml>", "·gradlab</title>")
SARIF = OutputKind(
    "a SARIF log of gradlab's", "a .sarif", '{"$schema":', '"driver":{"name":"gradlab"'
)


def results_json(content: Mapping[str, Any]) -> str:
    """The text of any command's `--json` file."""
    return strict_json({"format": "gradlab-results", **content}, indent=2)


def rank_file(path: Path, rank: int) -> Path:
    """`out.rank1.json`: where a rank that reports alone writes, since the disk may be shared."""
    if not rank or (path.exists() and not path.is_file()):  # a pipe or a device loses nothing
        return path
    return path.with_stem(f"{path.stem}.rank{rank}")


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


def require_output(path: Path, kind: OutputKind, source: Path | None = None) -> None:
    """`require_file`, which also refuses code, the command's input and a file of another kind.

    `--json train.py config.py` is a forgotten file name, not a wish to lose train.py.
    """
    require_file(path)
    code = {".py": "a Python script", ".ipynb": "a notebook"}.get(path.suffix)
    if code or (source and path.exists() and path.samefile(source)):
        what = code or "the input"
        raise UsageError(f"will not write over {path}, {what}: name {kind.suffix} file")
    _require_kind(path, kind)


def _require_kind(path: Path, kind: OutputKind) -> None:
    with _explained(path):
        if not kind.may_replace(path):
            raise UsageError(
                f"will not write over {path}, which is not {kind.name}: name another file,"
                " or delete it"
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


def write_output(path: Path, kind: OutputKind, content: str) -> None:
    """Write an output, unless the script has meanwhile made a file of its own there."""
    _require_kind(path, kind)
    write({path: content})


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}") from None
