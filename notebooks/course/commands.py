"""Runs gradlab's commands from a lesson, and shows the scripts behind them."""

import ast
import json
import os
import shlex
import subprocess
import sys
import tempfile
import textwrap
from importlib import import_module
from pathlib import Path

from IPython.display import Markdown

from course.output import Output
from course.paths import CASES
from course.tables import table

# Exit codes that come with a report worth reading: findings, or a learner's script that crashed.
_REPORTS = {"gradlab check": (0, 1, 3), "gradlab run": (0, 1), "gradlab diff": (0, 1)}


def run(command: str) -> Output:
    """What a terminal shows for a `gradlab ...` command."""
    return Output(f"$ {command}\n\n{_execute(shlex.split(command)).strip()}")


def lab(name: str) -> Output:
    """`gradlab run NAME`, cut down to the claims that it measured."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        said = _execute(["gradlab", "run", name, "--out", folder, "--json", str(results)])
        if not results.exists():
            raise RuntimeError(said)
        claims = json.loads(results.read_text())["claims"]
    rows = [
        (c["claim"], c["measured"], f"{c['relation']} {c['expected']:.4g}", c["holds"])
        for c in claims
    ]
    return table(["claim", "measured", "expected", "holds"], rows, f"gradlab run {name}")


def installed(*packages: str) -> bool:
    """Whether an optional part of a lesson can run. If not, says what to install."""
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
