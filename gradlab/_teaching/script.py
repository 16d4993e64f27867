"""Runs a case's script in this process, as `python SCRIPT ARGS` would."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def run_script(script: Path, args: Sequence[str], variables: dict[str, Any]) -> None:
    """Unlike runpy, this leaves the script's variables in `variables` even if it raises."""
    argv, path = sys.argv, sys.path[:]
    # Siblings have everyday names such as `options`: keep them apart from this process's modules.
    is_lab = script.with_name("lab_setup.py").exists()  # which also imports from the folder above
    folders = [script.parent, script.parent.parent] if is_lab else [script.parent]
    siblings = {file.stem for folder in folders for file in folder.glob("[!_]*.py")}
    shadowed = {name: sys.modules.pop(name) for name in siblings & sys.modules.keys()}
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.parent))
    variables.update(__name__="__main__", __file__=str(script))
    try:
        exec(compile(script.read_bytes(), script, "exec"), variables)
    finally:
        sys.argv, sys.path[:] = argv, path
        for name in siblings:
            sys.modules.pop(name, None)
        sys.modules.update(shadowed)
