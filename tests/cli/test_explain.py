"""`gradlab explain`, and the docs page that it generates."""

import subprocess
import sys
from pathlib import Path

import pytest

from gradlab._cli.main import main
from gradlab._rules.catalogue import RULES


def test_the_list_names_every_rule_within_80_columns(capsys):
    assert main(["explain"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if line[:1].isalpha()] == list(RULES)
    assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("name", RULES)
def test_a_rule_has_its_cause_example_and_fix(capsys, name):
    assert main(["explain", name]) == 0
    text = capsys.readouterr().out
    rule, flowing = RULES[name], " ".join(text.split())
    for part in (rule.cause, rule.quiet_on, *rule.wrong_fixes):
        assert " ".join(part.split()) in flowing
    assert "import torch" in text.partition("\nBroken\n")[2]
    fix = text.partition("\nFixed\n")[2].partition("\nTempting")[0]
    assert "\n  + " in fix or "\n  - " in fix


def test_an_unknown_rule_gets_the_nearest(capsys):
    assert main(["explain", "stale"]) == 2
    assert "Did you mean stale-gradient?" in capsys.readouterr().err


def test_it_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "gradlab", "explain", "graph-cut"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "rich"}


def test_the_docs_page_is_current(capsys):
    assert main(["explain", "--markdown"]) == 0
    page = (Path(__file__).parents[2] / "docs/rules.md").read_text("utf-8")
    assert page == capsys.readouterr().out, "run: gradlab explain --markdown > docs/rules.md"
