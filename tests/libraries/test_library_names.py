"""Terms and cuts have a library's own names and lines from its first step on."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab
from gradlab._analysis.vitals import vitals
from gradlab._views.stages import stage_rows


@pytest.fixture
def solver(site_packages):
    yield importlib.import_module("solver")
    del sys.modules["solver"]


def line_of(module, comment):
    lines = Path(module.__file__).read_text().splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {comment}"))


def test_terms_from_one_helper_are_the_entries_of_their_stack(solver):
    with gradlab.watch() as trace:
        solver.solve(nn.Linear(1, 1), torch.rand(8, 1), [torch.zeros(1, 1), torch.ones(1, 1)])
    weights = {cell["loss"]: cell["weight"] for cell in trace.routes()}
    assert weights == {"losses[0]": 1, "losses[1]": 2, "losses[2]": 3}


@pytest.mark.parametrize("by_method", [False, True])
def test_a_cut_before_the_first_backward_pass_is_on_the_librarys_line(solver, by_method):
    first, second, old = (nn.Linear(4, 1) for _ in range(3))
    optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (first, second)]
    with gradlab.watch(first=first, second=second, old=old) as trace:
        if by_method:
            solver.Algorithm(first, second, old).run()
        else:
            solver.fit(first, second, old, optimizers)
    places = [f"solver.py:{line_of(solver, which)}" for which in ("first", "second")]
    names = [f"critic_loss ({place})" for place in places]
    cuts = [(c["loss"], c["file"], c["line"]) for c in trace.routes() if c["module"] == "old"]
    assert cuts == [(name, solver.__file__, line_of(solver, "goal")) for name in names]
    assert [loss.name for loss in vitals(trace._record).losses] == names
    assert [row.partition(": ")[0] for row in stage_rows(trace._record)["learning"]] == places
