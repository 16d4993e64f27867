"""Recognises the files that gradlab writes by their content, so that it replaces no others."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES = 2**14
_MOST_RESULT_BYTES = 2**26  # far beyond any `--json` file; a data set is not read to find out
# Of `check`, of `diff`, of a wiring case, and of any other case or lab.
_RESULT_KEYS = (
    {"steps", "world_size", "findings", "not_checked"},
    {"verdict", "step", "stage", "factor"},
    {"case", "world_size", "runs"},
    {"case", "world_size", "claims"},
)


class Kind(NamedTuple):
    """What one output option writes."""

    name: str
    suffix: str  # with its article
    matches: Callable[[Path, str], bool]  # is given the file, and the text that it starts with

    def may_replace(self, path: Path) -> bool:
        """Whether writing there loses nothing of the user's. A pipe or a device is not read."""
        if not path.is_file():
            return True
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
        return self.matches(path, text) if text else len(head) < _HEAD_BYTES


def _is_trace(path: Path, head: str) -> bool:
    return bool(re.match(r'\{\s*"format"\s*:\s*"gradlab-trace"', head))


def _is_report(path: Path, head: str) -> bool:
    return head.startswith("<!doctype html>") and " · gradlab</title>" in head


def _is_sarif(path: Path, head: str) -> bool:
    return bool(re.match(r'\{[^{]*sarif[^{]*\{\s*"tool"[^{]*\{[^{]*\{\s*"name":\s*"gradlab"', head))


def _is_results(path: Path, head: str) -> bool:
    if not head.startswith("{") or path.stat().st_size > _MOST_RESULT_BYTES:
        return False
    try:
        keys = json.loads(path.read_bytes()).keys()
    except (ValueError, RecursionError):
        return False
    return any(keys >= expected for expected in _RESULT_KEYS)


TRACE = Kind("a gradlab trace", "a .json", _is_trace)
RESULTS = Kind("the output of gradlab's --json", "a .json", _is_results)
REPORT = Kind("a gradlab HTML report", "an .html", _is_report)
SARIF = Kind("a SARIF log of gradlab's", "a .sarif", _is_sarif)
