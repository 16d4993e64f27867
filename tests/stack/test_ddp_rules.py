"""rank-desync and ddp-unused-parameter on two real ranks. This file is also the ranks' script."""

import contextlib
import copy
import inspect
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import assert_forms_pass, serve
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradlab
from gradlab._teaching.script import run_script

BUGS = Path(__file__).parents[2] / "cases" / "bugs"
FORMS = {}


def observe(form):
    torch.manual_seed(0)
    with gradlab.watch() as trace:
        try:
            form()
        except RuntimeError as error:
            assert "finished reduction" in str(error)
    assert trace._record.failure is None
    assert trace._record.world_size == 2
    return trace


def expect(rule, wrapped=True, says=""):
    def check(form):
        trace = observe(form)
        kinds = {module.type for module in trace._record.modules.values()}
        assert ("DistributedDataParallel" in kinds) == wrapped
        lines, first = inspect.getsourcelines(form)
        blamed = [(rule, n) for n, text in enumerate(lines, first) if "# blame" in text]
        found = [(f.rule, f.line) for f in trace.findings() if f.severity != "note"]
        assert found == blamed, "\n".join(map(str, trace.findings()))
        # A form that draws its inputs from the one seed does repeat them on both ranks.
        findings = trace.findings(ignore=() if rule == "duplicate-data" else "duplicate-data")
        for text in (" ".join(str(finding).split()) for finding in findings):
            assert says in text, text
            assert ("goes around" in text) == (says == "goes around"), text

    return lambda form: FORMS.setdefault(form.__name__, partial(check, form))


def data():
    generator = torch.Generator().manual_seed(dist.get_rank())
    return [torch.randn(6, 4, generator=generator) for _ in range(6)]


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.first(x).square().mean(), self.second(x).square().mean()


@expect("rank-desync", says="goes around")
def forward_of_the_inner_module():
    model = DistributedDataParallel(Heads())
    optimizer = sgd(model)
    for x in data():
        losses = model.module(x)  # blame
        update(optimizer, sum(losses))


@expect("rank-desync")
def step_inside_no_sync():
    model = DistributedDataParallel(Heads())
    optimizer = sgd(model)
    for x in data():
        with model.no_sync():
            sum(model(x)).backward()
        optimizer.step()  # blame
        optimizer.zero_grad()


@expect("rank-desync")
def second_backward_of_one_forward():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for x in data():
        output = model(x)
        output.square().mean().backward(retain_graph=True)
        output.abs().mean().backward()  # blame
        optimizer.step()
        optimizer.zero_grad()


@expect("rank-desync")
def temperature_outside_the_wrapper():
    model = DistributedDataParallel(nn.Linear(4, 1))
    temperature = nn.Parameter(torch.ones(()))  # blame
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
    for x in data():
        update(optimizer, (model(x) * temperature).square().mean())


@expect("rank-desync")
def learning_rate_differs_by_rank():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model, lr=0.1 / (1 + dist.get_rank()))
    for x in data():
        model(x).square().mean().backward()
        optimizer.step()  # blame
        optimizer.zero_grad()


@expect("rank-desync", wrapped=False)
def no_wrapper_at_all():
    model = nn.Linear(4, 1)  # blame
    optimizer = sgd(model)
    for x in data():
        update(optimizer, model(x).square().mean())


def train(model, optimizer=None, before_step=lambda step: None):
    optimizer = optimizer or sgd(model)
    for step, x in enumerate(data()):
        model(x).square().mean().backward()
        before_step(step)
        optimizer.step()
        optimizer.zero_grad()


@expect("rank-desync", says="goes around")
def inner_module_after_an_evaluation_through_the_wrapper():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for x in data():
        with torch.no_grad():
            model(x)
        update(optimizer, model.module(x).square().mean())  # blame


@expect("rank-desync", says="casts or moves")
def cast_away_and_back():
    model = DistributedDataParallel(nn.Linear(4, 1))
    model.module.double()  # blame
    model.module.float()
    train(model)


@expect("rank-desync", says="casts or moves")
def cast_for_an_export_in_a_steady_step():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for epoch in range(11):
        if epoch == 7:
            model.to(torch.bfloat16).to(torch.float32)  # blame
        train(model, optimizer)
    dist.barrier()  # nothing else keeps the ranks in step any more


@expect(None)
def cast_of_a_copy_and_a_move_to_the_same_device():
    model = DistributedDataParallel(nn.Linear(4, 1))
    copy.deepcopy(model.module).double()
    train(model.cpu().float())


@expect("rank-desync", says="after it was wrapped")
def layer_replaced_after_wrapping():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 1)))
    model.module[0] = nn.Linear(4, 2)  # blame
    train(model)


@expect("rank-desync", says="while it was frozen")
def unfrozen_after_wrapping():
    layers = nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 1))
    model = DistributedDataParallel(layers)  # blame
    train(model.requires_grad_())


@expect("rank-desync", says="leaves it out")
def head_left_out_of_the_wrapper():
    body, head = nn.Linear(4, 3), nn.Linear(3, 1)
    body = DistributedDataParallel(body)  # blame
    train(nn.Sequential(body, head))


@expect("rank-desync", says="this reduction")
def hook_that_keeps_the_local_gradient():
    def keep(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model = DistributedDataParallel(nn.Linear(4, 1))
    model.register_comm_hook(None, keep)  # blame
    train(model)


@expect("rank-desync", says="the wrapper's forward ran")
def cause_that_is_not_seen():
    model = DistributedDataParallel(nn.Linear(4, 1, bias=False))
    weight, optimizer = model.module.weight, sgd(model)
    weight.data = weight.data.double()
    for x in data():
        model(x.double()).square().mean().backward()  # blame
        optimizer.step()
        optimizer.zero_grad()


@expect("rank-desync", wrapped=False, says="given to a collective")
def reduced_to_one_rank():
    def reduce(step):
        dist.reduce(model.weight.grad, 0)  # blame

    train(model := nn.Linear(4, 1, bias=False), before_step=reduce)


@expect("rank-desync", says="on some ranks only")
def clipped_on_one_rank():
    def clip(step):
        if dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # blame

    train(model := DistributedDataParallel(nn.Linear(4, 1)), before_step=clip)


@expect("rank-desync", wrapped=False, says="on some ranks only")
def replicated_gradient_scaled_on_one_rank():
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    for x in torch.randn(6, 6, 4):
        model(x).square().mean().backward()
        for parameter in model.parameters() if dist.get_rank() else ():
            parameter.grad.mul_(0.5)  # blame
        optimizer.step()
        optimizer.zero_grad()


@expect("rank-desync", says="different weights")
def weights_clamped_on_one_rank():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for step, x in enumerate(data()):
        update(optimizer, model(x).square().mean())
        if step == 1 and dist.get_rank() == 0:
            model.module.weight.data.clamp_(-0.01, 0.01)  # blame


@expect(None)
def clipped_and_clamped_on_every_rank():
    def limit(step):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        model.module.weight.data.clamp_(-0.1, 0.1)

    train(model := DistributedDataParallel(nn.Linear(4, 1)), before_step=limit)


@expect(None, wrapped=False)
def gradients_averaged_by_hand():
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    for x in data():
        model(x).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()


@expect(None, wrapped=False)
def local_sgd():
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    for step, x in enumerate(data()):
        update(optimizer, model(x).square().mean())
        for parameter in model.parameters() if step % 2 else ():
            dist.all_reduce(parameter.data)
            parameter.data /= 2


@expect(None)
def accumulation_under_no_sync():
    model = DistributedDataParallel(Heads(), gradient_as_bucket_view=True)
    optimizer = sgd(model)
    for step, x in enumerate(data()):
        with contextlib.nullcontext() if step % 2 else model.no_sync():
            (sum(model(x)) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


@expect("ddp-unused-parameter")
def head_cut_by_item():
    model = DistributedDataParallel(Heads())
    optimizer = sgd(model)
    for x in data():
        first, second = model(x)
        update(optimizer, first + second.item())  # blame


@expect("ddp-unused-parameter")
def frozen_after_wrapping():
    model = DistributedDataParallel(Heads())  # blame
    model.module.second.requires_grad_(False)
    optimizer = sgd(model)
    for x in data():
        update(optimizer, sum(model(x)))


@expect(None)
def heads_take_turns_with_find_unused_parameters():
    model = DistributedDataParallel(Heads(), find_unused_parameters=True)
    optimizer = sgd(model)
    for step, x in enumerate(data()):
        update(optimizer, model(x)[step % 2])


@expect("duplicate-data", says="had equal inputs")
def one_loader_and_a_seed_for_each_rank():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)))
    loader, optimizer = DataLoader(torch.randn(24, 4), 4), sgd(model)  # blame
    torch.manual_seed(dist.get_rank())
    for x in loader:
        update(optimizer, model(x).square().mean())


@expect("duplicate-data", wrapped=False)
def one_loader_and_gradients_averaged_by_hand():
    optimizer = sgd(model := nn.Linear(4, 1))
    for x in DataLoader(torch.randn(24, 4), 4):  # blame
        model(x).square().mean().backward()
        for param in model.parameters():
            dist.all_reduce(param.grad)
        optimizer.step()
        optimizer.zero_grad()


@expect(None)
def each_rank_slices_the_same_batch():
    optimizer = sgd(model := DistributedDataParallel(nn.Linear(4, 1)))
    for x in DataLoader(torch.randn(24, 4), 4):
        update(optimizer, model(x[dist.get_rank() :: 2]).square().mean())


@expect(None, wrapped=False)
def ranks_with_other_weights_share_a_loader():
    loader = DataLoader(torch.randn(24, 4), 4)
    torch.manual_seed(dist.get_rank())
    optimizer = sgd(model := nn.Linear(4, 1))
    for x in loader:
        update(optimizer, model(x).square().mean())


def attribution_is_rank_local_and_leaves_a_static_graph_alone():
    def train(context):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(4, 1), static_graph=True)
        optimizer = sgd(model)
        with context as trace:
            for x in data():
                output = model(x)
                fit, size = output.square().mean(), output.abs().mean()
                update(optimizer, fit + size)
        return trace, model.module.weight, (output.sign() * x).mean(0).norm().item()

    trace, weight, own_norm = train(gradlab.watch(attribute=True))
    assert torch.equal(weight, train(contextlib.nullcontext())[1])
    assert trace.attribution().rank_local
    assert trace.attribution().norm("size", "model.weight") == pytest.approx(own_norm, rel=1e-4)


FORMS["attribution"] = attribution_is_rank_local_and_leaves_a_static_graph_alone


def example(rule, kind):
    script = BUGS / rule.replace("-", "_") / f"{kind}.py"
    with mock.patch("torch.distributed.init_process_group"):  # the group already exists
        trace = observe(lambda: run_script(script, [], {}))
    assert any(
        module.type == "DistributedDataParallel" for module in trace._record.modules.values()
    )
    assert [finding.rule for finding in trace.findings()] == [rule] * (kind == "broken")


for name in ("rank-desync", "ddp-unused-parameter", "duplicate-data", "gather-scale"):
    FORMS |= {f"{name}-{kind}": partial(example, name, kind) for kind in ("broken", "fixed")}


@pytest.mark.ranks
def test_every_form_on_two_ranks(tmp_path):
    assert_forms_pass(__file__, FORMS, tmp_path)


if __name__ == "__main__":
    serve(FORMS)
