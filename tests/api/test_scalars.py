import math

import pytest
import torch
from torch import nn

import gradlab
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import Parameter, Stats
from gradlab._trace.record import Record


def norm(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()]).norm().item()


@pytest.mark.parametrize("every", [1, 70])
def test_scalars_are_the_latest_unclipped_norms_at_any_depth(every):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradlab.watch(model=model) as trace:
        assert trace.scalars() == {}
        for step in range(220):
            model(torch.randn(4, 3)).square().mean().backward()
            expected = norm(model), norm(model[1])
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
            if step % every == 0:
                scalars = trace.scalars()
                assert (scalars["grad/norm"], scalars["grad_norm/model.1"]) == pytest.approx(
                    expected, rel=1e-4
                )
    assert [key for key in trace.scalars(depth=1) if "_norm/" in key] == ["grad_norm/model"]


def test_none_zero_and_non_finite_are_counted_apart():
    fine, dead, broken, unused = (nn.Parameter(torch.zeros(1)) for _ in range(4))
    frozen = nn.Linear(1, 1).requires_grad_(False)
    with gradlab.watch(fine=fine, dead=dead, broken=broken, unused=unused, frozen=frozen) as trace:
        (2 * fine + 0 * dead + broken.sqrt()).sum().backward()
    assert trace.scalars() == {
        "grad/norm": math.inf,
        "grad/parameters": 4,
        "grad/none": 1,
        "grad/zero": 1,
        "grad/non_finite": 1,
        "loss/(2 * fine + 0 * dead + broken.sqrt()).sum()": 0,
        "grad_norm/fine": 2,
        "grad_norm/dead": 0,
        "grad_norm/broken": math.inf,
    }


def test_each_optimizer_counts_with_the_gradient_that_it_applied():
    critic, actor = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    first, second = torch.optim.SGD([critic], lr=0), torch.optim.SGD([actor], lr=0)
    with gradlab.watch(critic=critic, actor=actor) as trace:
        for _ in range(4):
            first.zero_grad()
            (3 * critic).sum().backward()
            first.step()
            second.zero_grad()
            (4 * actor * critic).sum().backward()
            trace.scalars()
            second.step()
            assert trace.scalars()["grad/norm"] == 5


def test_a_call_reads_only_the_newest_events():
    record = Record(params={0: Parameter("w", (1,), "float32", seen=0)}, steps=100)
    for step in range(100):
        # An unchanged gradient is stored once, however long ago.
        grads = {} if step else {0: Stats(2.0, 2.0, 2.0)}
        record.events += [
            Backward(id=2 * step, step=step, grads=grads),
            Step(id=2 * step + 1, step=step),
        ]
    trace = gradlab.Trace(record)
    assert trace.scalars()["grad/norm"] == 2
    for event in record.events[:-4]:
        event.grads = None  # reading it would raise
    assert trace.scalars()["grad/norm"] == 2


def test_scalars_reach_tensorboard_through_accelerate(tmp_path, fresh_accelerate):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    model = nn.Linear(3, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    expected = []
    with gradlab.watch(model=model) as trace:
        for step in range(25):
            accelerator.backward(model(torch.randn(4, 3)).square().mean())
            expected.append(norm(model))
            optimizer.step()
            optimizer.zero_grad()
            accelerator.log(trace.scalars(), step=step)
    accelerator.end_training()

    logged = events.EventAccumulator(str(tmp_path / "run")).Reload()
    assert set(logged.Tags()["scalars"]) >= {*trace.scalars(), "update/ratio"}
    assert [e.value for e in logged.Scalars("grad_norm/model")] == pytest.approx(expected, rel=1e-4)


def test_wrappers_of_one_child_are_no_level():
    blocks = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(nn.Sequential(blocks))
    with gradlab.watch(model=model) as trace:
        model(torch.ones(2)).sum().backward()
    norms = {key: value for key, value in trace.scalars().items() if "_norm/" in key}
    assert [*norms] == [f"grad_norm/model{path}" for path in ("", ".0", ".0.0.0", ".0.0.1")]
    assert norms["grad_norm/model.0.0.1"] == pytest.approx(norm(blocks[1]))


def test_losses_ratios_and_shares_are_in_the_scalars_and_the_history():
    weight = nn.Parameter(torch.full((1,), 2.0))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    with gradlab.watch(weight=weight, attribute=True) as trace:
        fit, size = (3 * weight).sin().asin().sum(), weight.abs().sum()
        loss = fit + size
        loss.backward()
        optimizer.step()
    scalars, [record] = trace.scalars(), trace.history()
    assert scalars["loss/loss"] == record["loss/loss"] == loss.item()
    assert scalars["update/ratio"] == scalars["update_ratio/weight"] == pytest.approx(0.5)
    assert scalars["share/fit/weight"] == record["share/fit"] == pytest.approx(0.75)


def test_check3_is_the_same_in_grads_history_and_scalars():
    critic, actor = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizers = [torch.optim.SGD([param], lr=0) for param in (critic, actor)]
    with gradlab.watch(critic=critic, actor=actor) as trace:
        (3 * critic).sum().backward()
        nn.utils.clip_grad_norm_([critic], 1.0)
        (4 * actor).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert trace.grads(check=3)["critic"].norm == trace.scalars()["grad_norm/critic"] == 3
    assert {row["parameter"]: row["norm"] for row in trace.history()} == {"critic": 3, "actor": 4}


def test_an_optimizer_that_sits_a_step_out_gives_that_steps_gradients():
    often, seldom = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    fast, slow = torch.optim.SGD([often], lr=0), torch.optim.SGD([seldom], lr=0)
    with gradlab.watch(often=often, seldom=seldom, fast=fast, slow=slow) as trace:
        for step in range(4):
            often.grad = seldom.grad = None
            ((step + 1) * (often + seldom)).sum().backward()
            fast.step()
            if step % 2:
                slow.step()
    norms = [trace.grads(step=step, optimizer="slow")["seldom"].norm for step in range(4)]
    assert norms == [1, 2, 3, 4]
