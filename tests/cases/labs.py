"""Runs a lab in this process, as written or with its technique broken."""

import contextlib
import io
import tempfile
from pathlib import Path

from accelerate.state import AcceleratorState, GradientState

import gradlab
from gradlab._cli.main import main
from gradlab._diagnosis.diagnose import RULE_FAULT, diagnose
from gradlab._teaching import catalogue
from gradlab._teaching.script import run_script


class LabRun:
    def __init__(self, status, variables, output, figures):
        self.status = status  # the exit status
        self.variables = variables  # the script's globals
        self.output = output  # its stdout
        self.figures = figures  # PNG bytes by file name
        self.report = variables.get("report")
        self.claims = self.report.claims if self.report else []
        self.failed = [claim["claim"] for claim in self.claims if not claim["holds"]]

    def __repr__(self):
        return f"exit {self.status}\n{self.output}"


def edited_copy(name, folder, *edits):
    """The script of a copy in which each `(old, new)` is swapped. `old` must occur exactly once."""
    assert main(["copy", name, str(folder)]) == 0
    for old, new in edits:
        sources = {path: path.read_text("utf-8") for path in folder.glob("*.py")}
        found = [path for path, source in sources.items() for _ in range(source.count(old))]
        assert len(found) == 1, f"{old!r} must occur once in the files of {name}, not in {found}"
        found[0].write_text(sources[found[0]].replace(old, new), "utf-8")
    return folder / catalogue.find(name).script.name


def run_lab(name, *args, replace=None):
    """`replace=(old, new)` swaps a piece of the lab, or of a module that it imports."""
    variables, output, status = {}, io.StringIO(), None
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(output):
        script = catalogue.find(name).script
        if replace:
            script = edited_copy(name, Path(out, "copy"), replace)
        _reset_accelerate()
        try:
            run_script(script, ["--out", out, *map(str, args)], variables)
        except SystemExit as stop:
            status = stop.code
        finally:
            _reset_accelerate()
        figures = {path.name: path.read_bytes() for path in Path(out).glob("*.png")}
    return LabRun(status, variables, output.getvalue(), figures)


def assert_clean(name, *args):
    """Watched as `gradlab check` would, the lab's claims hold and it draws no error or warning.

    Runs `--variant correct` unless `args` choose a variant. Returns the run.
    """
    variant = () if "--variant" in args else ("--variant", "correct")
    with gradlab.watch() as trace:
        run = run_lab(name, *variant, *args)
    assert run.status == 0, run
    assert trace._record.failure is None, trace._record.failure
    gaps = diagnose(trace._record).not_checked
    assert not [gap for gap in gaps if gap.reason.startswith(RULE_FAULT)]
    faults = [str(finding) for finding in trace.findings() if finding.severity != "note"]
    assert not faults, "\n".join(faults)
    return run


def _reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
