"""Files that a release left with its users: saved traces."""

from pathlib import Path

import pytest

import gradlab

HERE = Path(__file__).parent
FINDINGS = {
    "format-1.json": [("graph-cut", "warning", 7, [])],
    "format-1-check.json": [("graph-cut", "warning", 11, ["probe.weight"])],
}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_saved_trace_gives_the_same_findings(name):
    findings = gradlab.load(HERE.parent / "samples" / name).findings()
    assert [(f.rule, f.severity, f.line, [*f.parameters]) for f in findings] == FINDINGS[name]
