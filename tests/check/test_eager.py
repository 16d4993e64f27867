"""`--eager` shows the inside of compiled code, and is suggested where that is hidden."""

import argparse

import pytest
import torch
from torch import nn

import gradlab
from gradlab._analysis.coverage import missed_evidence
from gradlab._check.request import Request, add_options
from gradlab._check.watch import checking
from gradlab._rules.catalogue import RULES
from gradlab._trace.record import CELL_MAGIC


class Net(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.widen, self.narrow, self.cut = nn.Linear(4, 8), nn.Linear(8, 4), cut

    def forward(self, x):
        inner = self.widen(x).tanh()
        return x + self.narrow(inner.detach() if self.cut else inner)


CUT_LINE = Net.forward.__code__.co_firstlineno + 2


def refuse(graph, inputs):
    raise AssertionError("it was compiled")


def in_place(net, **options):
    net.compile(**options)
    return net


FORMS = {
    "module": torch.compile,
    "function": lambda net, **options: torch.compile(lambda x: net(x), fullgraph=True, **options),
    "in place": in_place,
}


def train(prepare, cut=False):
    torch.manual_seed(0)
    net = Net(cut)
    forward, optimizer = prepare(net), torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(6):
        loss = forward(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def checked(*words):
    parser = argparse.ArgumentParser()
    add_options(parser)
    return checking(Request.of(parser.parse_args(words), tuple(RULES), "t", "t.py"), print, print)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("cut", [True, False])
def test_a_cut_inside_is_found_at_its_line(form, cut):
    with checked("--eager") as trace:
        loss = train(lambda net: FORMS[form](net, backend=refuse), cut)
    assert loss == train(lambda net: net, cut)
    assert [(f.rule, f.line) for f in trace.findings()] == [("graph-cut", CUT_LINE)] * cut
    assert not trace._record.unseen


def test_the_advice_fits_the_run_and_compiling_resumes_afterwards():
    def compiled(net):
        return torch.compile(net, backend=lambda graph, inputs: graphs.append(graph) or graph)

    graphs = []
    with checked("--eager"):
        pass
    with checked() as trace:
        train(compiled)
    assert graphs
    record = trace._record
    assert "`gradlab check --eager`" in missed_evidence(record)["calls"]
    record.command = (CELL_MAGIC,)
    assert "`%%gradlab --eager`" in missed_evidence(record)["calls"]
    record.command = ()
    assert '`torch.compiler.set_stance("force_eager")`' in missed_evidence(record)["calls"]

    with torch.compiler.set_stance("force_eager"), gradlab.watch() as trace:
        train(compiled, cut=True)
    assert [(f.rule, f.line) for f in trace.findings()] == [("graph-cut", CUT_LINE)]


def with_cond(net):
    return lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (net(x),))


def with_a_compiled_cond(net):
    return torch.compile(with_cond(net), backend=refuse)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [with_cond, with_a_compiled_cond])
def test_operators_that_must_compile_still_do(prepare):
    with checked("--eager") as trace:
        loss = train(prepare)
    assert loss == train(with_cond)
    assert trace.steps == 6 and not trace.findings()


@pytest.mark.parametrize("stance", ["fail_on_recompile", "default"])
def test_the_scripts_own_stance_changes_nothing(stance):
    with checked("--eager") as trace, torch.compiler.set_stance(stance):
        train(lambda net: torch.compile(net, backend=refuse), cut=True)
    assert [(f.rule, f.line) for f in trace.findings()] == [("graph-cut", CUT_LINE)]
