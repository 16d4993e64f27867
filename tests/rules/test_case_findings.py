"""What the rules say about cases a to d."""

import pytest
from harness import assert_clean, assert_found, observe

from gradlab._teaching import catalogue
from gradlab._teaching.script import run_script

CASES = ("case-a", "case-b", "case-c", "case-d")


def run(case, *args):
    return observe(lambda: run_script(catalogue.find(case).script, ["--quiet", *args], {}))


@pytest.mark.parametrize("case", CASES)
def test_sum_is_clean_and_all_ones_get_the_note(case):
    outcome = run(case, "--backward", "sum")
    assert_clean(outcome)
    assert "symmetric-init" in outcome.notes


@pytest.mark.parametrize("case", CASES)
def test_xavier_weights_draw_nothing(case):
    outcome = run(case, "--init", "xavier", "--steps", "4", "--batch-size", "4")
    assert_clean(outcome)
    assert not outcome.notes, repr(outcome)


@pytest.mark.parametrize("case", CASES)
def test_twice_is_graph_freed_exactly_where_pytorch_raises(case):
    outcome = run(case, "--backward", "twice")
    if case in ("case-a", "case-b"):
        assert "backward through the graph a second time" in str(outcome.crash)
        assert_found(outcome, "graph-freed", crashes=True)
    else:
        assert_clean(outcome)
