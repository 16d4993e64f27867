"""Each way to spread a model over ranks, correct and with each fault. Also the ranks' script."""

import sys
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from ranks import assert_forms_pass, serve
from stacks import FAULTS, Net, adam, assert_judged, batch, plain_gradients, trained
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel

import gradlab
from gradlab._analysis.vitals import vitals
from gradlab._diagnosis.diagnose import diagnose
from gradlab._rules import DescribedRun


@cache
def mesh(*names):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)


def tensor_parallel(model, over, sequence=False):
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
    if sequence:  # the norm's gradient is then a sum that no rank has
        split = tp.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(0))
        tp.parallelize_module(model, over, {"norm": split})
        plan["norm"] = tp.SequenceParallel(sequence_dim=0)
    tp.parallelize_module(model, over, plan)
    assert isinstance(model.down.weight, DTensor) and model.down.weight.placements == (Shard(1),)
    return model


def sharded(model, over):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    assert isinstance(fully_shard(model, mesh=over), FSDPModule)
    return model


def usual(model, fault):
    return adam(trained(model, fault))


def zero_redundancy(model, fault):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(trained(model, fault), torch.optim.Adam, lr=0.01)


def primed(model, fault):
    """As every save or resume with `distributed.checkpoint` begins."""
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    optimizer = usual(model, fault)
    weights, state = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return optimizer


def whole_model(wrap, parts, fault, build=usual, plain=usual, **options):
    """The ranks' data is in `parts`, and neighbours share one."""

    def train(fault, steps):
        model = wrap(Net(fault))
        optimizer = build(model, fault)
        for step in range(steps):
            x, y = batch(step, dist.get_rank() * parts // dist.get_world_size())
            loss = mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            if fault != "no zero_grad":
                optimizer.zero_grad()

    expected = cache(lambda: plain_gradients(Net(), parts, lambda model: [plain(model, None)]))
    trace = assert_judged(train, fault, expected, **options)
    assert trace._record.world_size == dist.get_world_size()
    assert not trace._record.unseen


def pipeline(kind, fault, each=1, wrap=None):
    """The stages begin with the same weights, as far as their shapes allow."""
    from torch.distributed import pipelining as pp

    grid = mesh("pp", "dp") if wrap else mesh("pp")
    first, count, parts = grid["pp"].get_local_rank(), 2 * each, 2 if wrap else 1
    own, part = range(first, count, 2), grid["dp"].get_local_rank() if wrap else 0

    def build(index, fault=None):
        return Net(fault, outputs=1 if index == count - 1 else 8)

    def stage(index, net):
        """With its shapes given: a trial pass to find them would upset DDP."""
        x = torch.ones(8, 8, requires_grad=index > 0)
        y = torch.ones(8, net.head.out_features, requires_grad=True)
        net = wrap(net, grid["dp"]) if wrap else net
        shapes = {"input_args": x, "output_args": y} if wrap is replicated else {}
        return pp.PipelineStage(net, index, count, x.device, group=grid["pp"].get_group(), **shapes)

    def train(fault, steps):
        model = [build(index, fault) for index in own]  # so ranks use the same names
        stages = [*map(stage, own, model)]
        schedule = getattr(pp, kind)(stages if each > 1 else stages[0], 2, loss_fn=mse_loss)
        optimizer = adam([p for net in model for p in trained(net, fault)])
        for step in range(steps):
            x, y = batch(step, part)
            schedule.step(x) if first == 0 else schedule.step(target=y)
            optimizer.step()
            if fault != "no zero_grad":
                optimizer.zero_grad()

    @cache
    def expected():
        steps = plain_gradients(nn.Sequential(*map(build, range(count))), parts)
        return [
            {
                f"[{int(name[0]) // 2}]{name[1:]}": g
                for name, g in step.items()
                if int(name[0]) in own
            }
            for step in steps
        ]

    trace = assert_judged(train, fault, expected, prefix="model")
    assert trace._record.world_size == dist.get_world_size()
    assert {row["status"] for row in trace.routes()} >= {"reached"}, trace.routes()
    assert all(backward.accumulates for backward in DescribedRun(trace._record).backwards)


def replicated(model, over):
    group = over.get_group()
    return DistributedDataParallel(model, process_group=group, find_unused_parameters=model.cuts)


def calls_to_the_store():
    """A rank's share of the traffic does not grow with the ranks, but for the one that joins."""
    from gradlab._capture.distributed.exchange import Exchange

    exchange, calls = Exchange(), []
    call = exchange._call
    exchange._call = lambda method, *args: calls.append(method) or call(method, *args)
    ranks = tuple(range(dist.get_world_size()))
    assert exchange.combine(ranks, dist.get_rank(), (int, int), sum) == sum(ranks)
    reads = len(ranks) - 1 if dist.get_rank() == ranks[-1] else 1
    assert (calls.count("set"), calls.count("get")) == (1, reads)


def equal_batches_under_fsdp_are_not_called_fine():
    with gradlab.watch() as trace:
        model = sharded(Net(), mesh("dp"))
        optimizer = adam(model.parameters())
        for step in range(5):
            x, y = batch(step)
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            optimizer.step()
    assert "duplicate-data" in {item.rule for item in diagnose(trace._record).not_checked}


def a_language_model_with_every_layer_split():
    """Its embedding, its sequence and its loss are split too, and it is clipped."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    def train(plan):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(33, 16), nn.LayerNorm(16), nn.Linear(16, 33))
        if plan:
            tp.parallelize_module(model, mesh("tp"), plan)
        optimizer = adam(model.parameters())
        for _ in range(5):
            tokens = torch.randint(33, (4, 8))
            optimizer.zero_grad()
            with tp.loss_parallel():
                loss = cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 33)
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 100.0)
            optimizer.step()
        return model, loss

    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": tp.SequenceParallel(),
        "2": tp.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    with gradlab.watch() as trace:
        train(plan)
    assert trace._record.failure is None and not trace.findings()
    model, loss = train(None)
    (recorded,) = vitals(trace._record).losses
    assert recorded.last == pytest.approx(loss.item(), rel=1e-4)
    for name, param in model.named_parameters():
        norm = trace.grads(3, 4)[f"model.{name}"].norm
        assert norm == pytest.approx(param.grad.norm().item(), rel=2e-3)


def both_ways(model):
    grid = mesh("dp", "tp")
    return sharded(tensor_parallel(model, grid["tp"]), grid["dp"])


STACKS = {
    2: {
        "TP": partial(whole_model, lambda m: tensor_parallel(m, mesh("tp")), 1, tensors=True),
        "sequence": partial(whole_model, lambda m: tensor_parallel(m, mesh("tp"), True), 1),
        "ZeRO optimizer": partial(
            whole_model, lambda m: replicated(m, mesh("dp")), 2, build=zero_redundancy
        ),
        "FSDP2 primed": partial(
            whole_model, lambda m: sharded(m, mesh("dp")), 2, build=primed, plain=primed
        ),
        "GPipe": partial(pipeline, "ScheduleGPipe"),
        "1F1B": partial(pipeline, "Schedule1F1B"),
        "zero-bubble": partial(pipeline, "ScheduleInterleavedZeroBubble", each=2),
    },
    4: {
        "HSDP": partial(whole_model, lambda m: sharded(m, mesh("copies", "dp")), 4),
        "FSDP2 x TP": partial(whole_model, both_ways, 2, tensors=True),
        "FSDP2 x pipeline": partial(pipeline, "Schedule1F1B", wrap=sharded),
        "DDP x pipeline": partial(pipeline, "Schedule1F1B", wrap=replicated),
    },
}
OTHERS = {
    2: [equal_batches_under_fsdp_are_not_called_fine, a_language_model_with_every_layer_split],
    4: [calls_to_the_store],
}


def forms(size):
    return {
        f"{name}, {fault or 'correct'}": partial(stack, fault=fault)
        for name, stack in STACKS[size].items()
        for fault in (None, *FAULTS)
    } | {form.__name__: form for form in OTHERS[size]}


@pytest.mark.ranks
@pytest.mark.parametrize("size", STACKS)
def test_each_stack_draws_its_fault_alone(tmp_path, size):
    assert_forms_pass(__file__, forms(size), tmp_path, str(size), size=size)


if __name__ == "__main__":
    serve(forms(int(sys.argv[2])), int(sys.argv[2]))
