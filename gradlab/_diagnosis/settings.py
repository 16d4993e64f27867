"""Reads `[tool.gradlab]` from the nearest pyproject.toml, within limits of size and depth."""

import os
import re
import tomllib
from itertools import accumulate
from pathlib import Path

MAX_BYTES = 2**20
MAX_NESTING = 16  # tomllib's time and memory grow with the square of a dotted key's length

_STRING_OR_COMMENT = re.compile(
    r"""
    \#.*
    | "{3} (?: \\[\s\S] | "{1,2}(?!") | [^"\\] )*+ "{0,5}
    | '{3} (?: '{1,2}(?!') | [^'] )*+ '{0,5}
    | " (?: \\. | [^"\\\n] )*+ "?
    | ' [^'\n]*+ '?
    """,
    re.VERBOSE,
)


def nearest_pyproject(folder: Path) -> Path | None:
    candidates = (parent / "pyproject.toml" for parent in (folder, *folder.parents))
    return next(filter(os.path.isfile, candidates), None)


def gradlab_table(path: Path) -> object:
    """Raises OSError or ValueError if the file cannot be read, or is past a limit."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES / 2**20:g} MiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 (see byte {error.start}): save it as UTF-8") from None
    if "gradlab" not in text:
        return {}  # even if it is damaged: that is for the tools which it configures
    if _nesting(text) > MAX_NESTING:
        raise ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels")
    tools = tomllib.loads(text).get("tool")
    return tools.get("gradlab", {}) if isinstance(tools, dict) else {}


def _nesting(text: str) -> int:
    """The most brackets that are open at once, or the most parts of one dotted key."""
    bare = _STRING_OR_COMMENT.sub("", text)
    brackets = accumulate(1 if mark in "[{" else -1 for mark in re.findall(r"[][{}]", bare))
    parts = (key.count(".") + 1 for key in re.split(r"[=,\n]", bare))
    return max(*brackets, *parts, 0)
