"""The walk, the names of operations, the sets of parameters and the reading of a loss as a sum."""

import itertools
import operator

import pytest
import torch
from torch import nn

import gradlab
from gradlab._analysis.graph import ops, walk
from gradlab._analysis.graph.linear_form import LinearForm
from gradlab._analysis.graph.param_set import ParamNumbers, ParamSet
from gradlab._trace.events import Backward
from gradlab._trace.model import Node


def test_a_walk_gives_the_nearest_first_and_the_way_to_each():
    edges = {4: [3, 1], 3: [2], 2: [1], 1: []}
    assert [*walk([4], through=edges.get).items()] == [(4, None), (3, 4), (1, 4), (2, 3)]


def test_a_walk_does_not_recurse():
    assert len(walk([100_000], through=lambda key: range(key)[-1:])) == 100_001


def test_every_name_in_the_tables_is_an_operation_of_torch():
    """But for those that only some builds or releases have."""
    known = {name.partition("Backward")[0] for name in dir(torch._C._functions)}
    listed = set().union(*(table for table in vars(ops).values() if isinstance(table, frozenset)))
    assert listed - known <= {"LstmMps", "FusedRmsNorm", "BatchNorm", "BatchNormWithUpdate"}


@pytest.mark.parametrize(
    ("op", "kind"),
    [
        ("ExpandBackward0", "Expand"),
        ("CopySlices", "CopySlices"),
        ("detach", "detach"),
        ("RoundBackward", ops.CUSTOM),
        (ops.MODULE_HOOK, ops.CUSTOM),
    ],
)
def test_kind(op, kind):
    assert ops.kind(Node("op", op)) == kind


@pytest.mark.parametrize("operation", [operator.or_, operator.and_, operator.sub, operator.le])
def test_a_param_set_behaves_as_a_set(operation):
    empty, sets = ParamSet(ParamNumbers()), [set(), {7}, {7, 10**9}, {3, 10**9}]
    for left, right in itertools.product(sets, repeat=2):
        for other in (right, empty | right):
            result = operation(empty | left, other)
            assert (result if isinstance(result, bool) else set(result)) == operation(left, right)


def test_the_three_readings_of_a_loss():
    model = nn.Linear(2, 1)
    with gradlab.watch() as trace:
        out = model(torch.ones(3, 2))
        mse = nn.functional.mse_loss(out, torch.zeros(3, 1))
        mean = out.mean()
        loss = mse + 0.1 * mean
        loss.backward()
    record = trace._record
    backward = next(event for event in record.events if isinstance(event, Backward))
    form = LinearForm(record, backward.roots)

    def kinds(keys):
        return {ops.kind(record.nodes[key]) for key in keys}

    assert kinds(form.tree()) == kinds(form.summed) == {"Add", "Mul", "MseLoss", "Mean"}
    assert kinds(form.pushed) == {"Add", "Mul", "MseLoss", "Mean", "Addmm"}
