"""Strict JSON, and writes that never leave half a file."""

import contextlib
import json
import math
import os
import secrets
import shutil
from functools import partial
from pathlib import Path
from typing import Any


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace the file whole, or leave it as it was. It keeps its mode and its owner."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device such as /dev/stdout must not be replaced.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    draft = draft_beside(target)
    try:
        # Private until it has the mode: whoever opened it earlier could read on.
        opener = partial(os.open, mode=0o600 if target.exists() else 0o666)
        with open(draft, "xb", opener=opener) as file:
            copy_permissions(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def draft_beside(target: Path) -> Path:
    """A fresh name on the target's own file system, from which a rename is atomic."""
    return target.with_name(f".gradlab-{secrets.token_hex(6)}.tmp")


def copy_permissions(source: str | Path, target: str | Path) -> None:
    """Copy the group, owner and mode, as far as this user and this file system allow."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            status = os.stat(source)
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)


def working_folder() -> Path:
    """What paths are shown relative to. If it has been deleted, they stay absolute."""
    try:
        return Path.cwd()
    except OSError:
        return Path()


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON in which non-finite numbers are the strings "nan", "inf" and "-inf"."""
    separators = (",", ":") if indent is None else None
    return json.dumps(_spell_non_finite(value), indent=indent, separators=separators) + "\n"


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return value
