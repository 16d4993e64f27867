"""Cases a to d on two ranks of each engine, against one plain process. Also the ranks' script."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from gradlab._cases import fashion_mnist
from gradlab._cases.networks import Head, Net
from ranks import assert_forms_pass, serve
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import gradlab


def build(ones=True):
    torch.manual_seed(0)
    model, model2 = Net(), Head()
    for name, parameter in [*model.named_parameters(), *model2.named_parameters()] * ones:
        nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
    return model, model2


def batch(rows):
    pixels, labels = (
        torch.frombuffer(bytearray(part), dtype=torch.uint8) for part in fashion_mnist.read()
    )
    images = pixels.view(-1, 1, 28, 28)[rows] / 255
    return (images - 0.5) / 0.5, labels[rows, None].float().expand(-1, 10)


def total_loss(case, model, model2, images, target):
    output = model(images)
    second = output if case == "a" else model2(output if case == "b" else output.detach())
    return mse_loss(output, target) + mse_loss(second, target)


def assert_single_process_gradients(trace, case, ones=True, checks=(3, 4)):
    model, model2 = build(ones)
    # A pass for each rank's images: near-ties in max-pool fall differently at other batch sizes.
    for rows in torch.arange(4).chunk(2):
        (total_loss(case, model, model2, *batch(rows)) / 2).backward()
    expected = {f"model.{name}": p.grad for name, p in model.named_parameters()}
    if case != "a":
        expected |= {f"model2.{name}": p.grad for name, p in model2.named_parameters()}
    assert trace._record.failure is None
    assert trace._record.world_size == 2
    assert not trace._record.unseen
    for check in checks:
        grads = trace.grads(check)
        for name, grad in expected.items():
            torch.testing.assert_close(
                grads[name].tensor, grad, rtol=1e-4, atol=1e-6 * grad.abs().max()
            )
            assert grads[name].norm == pytest.approx(grad.double().norm().item(), rel=1e-4)
            assert grads[name].sum == pytest.approx(
                grad.double().sum().item(), abs=1e-4 * grad.double().abs().sum().item()
            )
            assert grads[name].head == pytest.approx(grad.flatten()[:5].tolist(), rel=1e-4)
    assert not any(trace.grads(2).values())
    assert not [finding for finding in trace.findings() if finding.severity != "note"]


def own_batch():
    return batch(torch.arange(4).chunk(2)[dist.get_rank()])


def ddp(model):
    wrapped = DistributedDataParallel(model)
    assert type(wrapped) is DistributedDataParallel
    return wrapped


def fsdp(model):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    for part in (next(model.children()), model):
        fully_shard(part)
    assert isinstance(model, FSDPModule)
    assert all(p.to_local().numel() < p.numel() for p in model.parameters())
    return model


def wrapped_case(wrap, case):
    with gradlab.watch(tensors=True, attribute=wrap is fsdp) as trace:
        model, model2 = map(wrap, build())
        groups = [[*model.parameters()], [*model2.parameters()] * (case != "a")]
        groups = groups if case == "d" else [groups[0] + groups[1]]
        optimizers = [torch.optim.Adam(group, lr=1e-3) for group in groups]
        for _ in range(2):
            for optimizer in optimizers:
                optimizer.zero_grad()
            total_loss(case, model, model2, *own_batch()).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert_single_process_gradients(trace, case)
    assert trace.moved()["model.fc2.bias"]
    if wrap is fsdp:
        with pytest.raises(LookupError, match="declined: FSDP"):
            trace.attribution()
    assert "reaches it" in trace.why("model.conv1.weight")


def only_one_rank_watches():
    from gradlab._capture.distributed import exchange

    exchange._PATIENCE_SECONDS, patience = 0.2, exchange._PATIENCE_SECONDS
    model = fsdp(Head())
    if dist.get_rank() == 0:
        with gradlab.watch() as trace:
            model(torch.ones(10)).sum().backward()
        assert "other ranks' shards" in trace._record.unseen
    else:
        model(torch.ones(10)).sum().backward()
    exchange._PATIENCE_SECONDS = patience


class Both(nn.Module):
    def __init__(self, ones):
        super().__init__()
        self.model, self.model2 = build(ones)

    def forward(self, images, target):
        return total_loss("c", self.model, self.model2, images, target)


def zero_case(stage, ones):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a two-minute C++ build
    sharding = {"stage": stage, "reduce_bucket_size": 2_000_000}
    sharding |= {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": sharding}
    both = Both(ones)
    with gradlab.watch(model=both.model, model2=both.model2, tensors=True) as trace:
        optimizer = torch.optim.Adam(both.parameters(), lr=1e-3)
        engine, *_ = deepspeed.initialize(model=both, optimizer=optimizer, config=config)
        for _ in range(2):
            engine.backward(engine(*own_batch()))
            engine.step()
    assert type(engine) is deepspeed.DeepSpeedEngine
    assert engine.zero_optimization_stage() == stage
    # ZeRO 1 and 2 take the all-ones fixture's norm in float32, get Inf, and skip the step.
    assert engine.skipped_steps == (2 if ones and stage < 3 else 0)
    assert trace.steps == 2 - engine.skipped_steps
    assert_single_process_gradients(trace, "c", ones, (3, 4) if trace.steps else (3,))


FORMS = {
    "torch": {
        **{f"{w.__name__}-{c}": partial(wrapped_case, w, c) for w in (ddp, fsdp) for c in "abcd"},
        "one rank watches": only_one_rank_watches,
    },
    "deepspeed": {
        f"zero-{stage}-{ones}": partial(zero_case, stage, ones)
        for stage in (1, 2, 3)
        for ones in (True, False)
    },
}


@pytest.mark.ranks
def test_ddp_and_fsdp2(tmp_path):
    assert_forms_pass(__file__, FORMS["torch"], tmp_path, "torch")


@pytest.mark.ranks
def test_zero(tmp_path, deepspeed):
    assert_forms_pass(__file__, FORMS["deepspeed"], tmp_path, "deepspeed")


if __name__ == "__main__":
    serve(FORMS[sys.argv[2]])
