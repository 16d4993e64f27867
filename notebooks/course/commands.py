"""Runs gradlab's commands from a lesson, and shows the scripts behind them."""

import ast
import logging
import os
import shlex
import subprocess
import sys
import textwrap
from importlib import import_module

from IPython.display import Markdown

from course.output import Output
from course.paths import CASES

# Exit codes that come with a report worth reading: findings, or a learner's script that crashed.
_REPORTS = {"gradlab check": (0, 1, 3), "gradlab run": (0, 1), "gradlab diff": (0, 1)}


def run(command: str) -> Output:
    """What a terminal shows for a `gradlab ...` command."""
    return Output(f"$ {command}\n\n{_execute(shlex.split(command)).strip()}")


def installed(*packages: str) -> bool:
    """Whether an optional part of a lesson can run. If not, says what to install."""
    # On some CPUs, importing bitsandbytes looks online for a 4-bit kernel that no lesson uses.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    for name in ("bitsandbytes.backends.cpu.ops", "kernels"):
        logging.getLogger(name).setLevel(logging.ERROR)
    problem = import_module("requirements").missing(*packages, user="Skipped: this cell")
    if problem:
        print(problem)
    return not problem


def source(file: str, name: str | None = None) -> Markdown:
    """A script in cases/, or one function or class of it. The name "loop" is its training loop."""
    text = (CASES / file).read_text(encoding="utf-8")
    if name is not None:
        nodes = ast.walk(ast.parse(text))
        node = next(n for n in nodes if name == ("loop" if type(n) is ast.For else _name(n)))
        text = textwrap.dedent("\n".join(text.splitlines()[node.lineno - 1 : node.end_lineno]))
    return Markdown(f"```python\n{text.strip()}\n```")


def _name(node: ast.AST) -> str | None:
    return node.name if isinstance(node, ast.FunctionDef | ast.ClassDef) else None


def _execute(words: list[str]) -> str:
    # The kernel's own plotting backend means nothing in another process.
    environment = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
    environment.pop("MPLBACKEND", None)
    done = subprocess.run(
        [sys.executable, "-m", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=environment,
    )
    if done.returncode not in _REPORTS.get(" ".join(words[:2]), (0,)):
        raise RuntimeError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{done.stdout}")
    return done.stdout
