"""SyncBatchNorm and DeepSpeed's fp16, which are meant for GPUs, on two ranks of the CPU."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from imitations import imitate_sync_batch_norm
from ranks import assert_forms_pass, serve
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradlab
from gradlab._diagnosis.diagnose import diagnose
from gradlab._trace.events import Backward, Step, Write

STEPS = 12


class Net(nn.Module):
    def __init__(self, fault, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.body, self.norm = fault, nn.Linear(8, 16, bias=False), norm(16)
        self.head = nn.Linear(16, 3)
        if fault == "no-gradient":
            self.spare = nn.Linear(16, 3)

    def forward(self, x):
        hidden = self.body(x)
        logits = self.head(
            self.norm(hidden.detach() if self.fault == "graph-cut" else hidden).tanh()
        )
        return logits.softmax(1) if self.fault == "wrong-loss-input" else logits


def batch(step, whole=False):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    x = x if whole else x.chunk(2)[dist.get_rank()]
    return x, x[:, :3].argmax(1)


def plain_norms(model, optimizer, steps):
    """Of one process, with both ranks' samples."""
    for step in steps:
        x, y = batch(step, whole=True)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        yield [weight.grad.norm().item() for weight in model.parameters()]
        optimizer.step()


def recorded_norms(record, backward):
    return [backward.grads[param].norm for param in sorted(backward.reached)]


def assert_says(trace, rule):
    assert trace._record.failure is None
    assert [f.rule for f in trace.findings()] == ([rule] if rule else []), trace.findings()


def sync_batch_norm(fault):
    with gradlab.watch() as trace:
        model = Net(fault, nn.SyncBatchNorm)
        if fault == "frozen-changes":
            model.norm.requires_grad_(False).eval()
        model = DistributedDataParallel(model)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        for step in range(STEPS):
            x, y = batch(step)
            if fault != "stale-gradient":
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if step == 3 and fault == "wrong-mode":
                model.eval()
                with torch.no_grad():
                    F.cross_entropy(model(x), y)
            if step == 3 and fault == "frozen-changes":
                model.train()
    assert dist.get_world_size(model.process_group) == 2
    assert_says(trace, fault)
    if fault == "wrong-mode":  # a model that was never seen in train mode draws only a note
        assert trace.findings()[0].severity == "warning"
    if fault is None:
        plain, record = Net(None, nn.BatchNorm1d), trace._record
        expected = plain_norms(plain, torch.optim.SGD(plain.parameters(), lr=0.1), range(STEPS))
        passes = [event for event in record.events if isinstance(event, Backward)]
        for backward, norms in zip(passes, expected, strict=True):
            assert recorded_norms(record, backward) == pytest.approx(norms, rel=1e-3)


def train_in_half(stage, fault, window=1):
    """The scale starts too high, and falls until nothing overflows."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a two-minute C++ build
    device = deepspeed.accelerator.get_accelerator()
    device.is_fp16_supported = lambda: True
    device.supported_dtypes = lambda: [torch.float32, torch.float16]
    # Without ZeRO, some versions divide by a scale that they never multiplied by.
    scaling = {"initial_scale_power": 20, "hysteresis": 1} if stage else {"loss_scale": 1}
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "fp16": {"enabled": True, **scaling},
        "gradient_accumulation_steps": window,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
    }
    losses = []
    with gradlab.watch() as trace:
        model = Net(fault)

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(STEPS):
            x, y = batch(step)
            loss = F.cross_entropy(engine(x.half()).float(), y)
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
    assert type(engine) is deepspeed.DeepSpeedEngine and engine.fp16_enabled()
    assert (engine.zero_optimization_stage(), engine.world_size) == (stage, 2)
    assert trace.steps == STEPS // window - engine.skipped_steps
    return trace, losses


def deepspeed_fp16(stage, fault):
    trace, losses = train_in_half(stage, fault)
    assert_says(trace, fault)
    if fault:
        return
    record, plain = trace._record, Net(None)
    assert [info.name for info in record.params.values()] == [
        f"model.{name}" for name, _ in plain.named_parameters()
    ]
    passes = [event for event in record.events if isinstance(event, Backward)]
    assert [backward.value for backward in passes] == pytest.approx(losses)
    steps = [event for event in record.events if isinstance(event, Step)]
    taken = [index for index, step in enumerate(steps) if step.effective]
    assert (len(taken) < STEPS) == (stage > 0)
    expected = plain_norms(plain, torch.optim.SGD(plain.parameters(), lr=0.1), taken)
    for index, norms in zip(taken, expected, strict=True):
        assert recorded_norms(record, passes[index]) == pytest.approx(norms, rel=0.02)


def accumulates(stage):
    trace, _ = train_in_half(stage, None, window=2)
    assert_says(trace, None)
    assert not [event for event in trace._record.events if isinstance(event, Write)]


def a_private_name_is_missing():
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer

    name = "_get_fp32_grad_state_partition"
    with mock.patch.object(Optimizer, name):
        delattr(Optimizer, name)
        trace, _ = train_in_half(3, "wrong-loss-input")
        setattr(Optimizer, name, None)
    assert_says(trace, "wrong-loss-input")
    reasons = {item.rule: item.reason for item in diagnose(trace._record).not_checked}
    assert name in reasons["zero-gradient"]


NORM_FAULTS = (None, "wrong-mode", "frozen-changes", "stale-gradient", "wrong-loss-input")
HALF_FAULTS = (None, "graph-cut", "no-gradient", "wrong-loss-input")
FORMS = {
    "norm": {str(fault): partial(sync_batch_norm, fault) for fault in NORM_FAULTS},
    "half": {
        **{f"{s}-{f}": partial(deepspeed_fp16, s, f) for s in (0, 2, 3) for f in HALF_FAULTS},
        "accumulates": partial(accumulates, 0),
        "missing name": a_private_name_is_missing,
    },
}


@pytest.mark.ranks
def test_sync_batch_norm(tmp_path):
    assert_forms_pass(__file__, FORMS["norm"], tmp_path, "norm")


@pytest.mark.ranks
def test_deepspeed_fp16(tmp_path, deepspeed):
    assert_forms_pass(__file__, FORMS["half"], tmp_path, "half")


if __name__ == "__main__":
    kernels = imitate_sync_batch_norm()
    serve(FORMS[sys.argv[2]])
