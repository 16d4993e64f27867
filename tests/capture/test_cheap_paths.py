"""What keeps tracing cheap must change no answer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradlab
from gradlab._capture.forward import repeats
from gradlab._capture.measure import tensors
from gradlab._capture.measure.norms import norms
from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.weight_samples import WeightSample, changes
from gradlab._trace.events import Backward


def cells(trace):
    return {(cell["loss"], cell["module"]): cell["status"] for cell in trace.routes()}


def rollout(length):
    """Only the last action and the last value go into a loss."""
    torch.manual_seed(0)
    models = {name: nn.Linear(2, 2) for name in ("actor", "critic", "late", "fixed", "learner")}
    actor, critic, late, fixed, learner = models.values()
    fixed.requires_grad_(False)
    with gradlab.watch(**models) as trace:
        state = torch.ones(2)
        for turn in range(length):
            with torch.no_grad():
                action = actor(state).tanh()
                value = critic(fixed(torch.ones(2))) + (late(torch.ones(2)) if turn > 30 else 0)
            state = 0.5 * state + action.sum().item()
        acting = F.mse_loss(learner(state), torch.zeros(2))
        judging = F.mse_loss(learner(torch.ones(2)), value)
        (acting + judging).backward()
    return trace


def test_a_long_rollout_keeps_its_routes_and_adds_no_nodes(monkeypatch):
    short, long = rollout(200), rollout(400)
    assert {cell for cell, status in cells(long).items() if status != "unused"} == {
        ("acting", "learner"),
        ("acting", "actor"),
        ("judging", "learner"),
        ("judging", "critic"),
        ("judging", "late"),
        ("judging", "fixed"),
    }
    cuts = [sum(n.kind == "cut" for n in t._record.nodes.values()) for t in (short, long)]
    assert cuts[0] == cuts[1]
    monkeypatch.setattr(repeats.Repeats, "look_up", lambda *_: None)
    assert rollout(40).routes() == long.routes()


def test_an_update_by_hand_in_a_repeated_block_is_still_seen():
    weights = [nn.Parameter(torch.ones(2)) for _ in range(40)]
    with gradlab.watch() as trace:
        for _ in range(6):
            torch.stack(weights).square().sum().backward()
            for weight in weights:
                with torch.no_grad():
                    weight -= 0.01 * weight.grad
                weight.grad = None
    assert (trace._record.steps, trace.findings()) == (6, [])


def test_routing_does_not_keep_a_run_traced():
    torch.manual_seed(0)
    experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(100))
    optimizer = torch.optim.SGD(experts.parameters(), 0.01)
    with gradlab.watch() as trace:
        for _ in range(55):
            optimizer.zero_grad()
            experts[int(torch.randint(100, ()))](torch.ones(2)).square().mean().backward()
            optimizer.step()
    traced = [e.step for e in trace._record.events if isinstance(e, Backward) and e.traced]
    assert traced == [*range(len(traced))] and len(traced) < 10


class Largest(TorchDispatchMode):
    """The most bytes that a call allocates or, by widening its argument, may allocate."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.size = max(self.size, result.nbytes)
        if kwargs and (dtype := kwargs.get("dtype")) not in (None, args[0].dtype):
            self.size = max(self.size, args[0].numel() * dtype.itemsize)
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_temporary_grows_with_the_gradient(dtype, transposed):
    torch.manual_seed(0)
    grad = torch.randn(3000, 1000, dtype=dtype)
    grad = grad.T if transposed else grad
    with Largest() as largest:
        stats, (norm,) = tensors.summarize(grad, scale=8.0), norms(Readings(), [grad])
        WeightSample.of(grad)
    assert largest.size <= 4 * tensors.PART
    exact = grad.double()
    expected = [exact.sum(), exact.norm(), exact.abs().max(), *exact.flatten()[:5]]
    found = [stats.sum, stats.norm, stats.absmax, *stats.head]
    assert found == pytest.approx([value.item() / 8 for value in expected], rel=1e-5)
    assert norm == pytest.approx(exact.norm().item(), rel=1e-3)


def test_samples_of_weights_are_compared_together():
    weights = [torch.ones(3), torch.ones(4096).half(), torch.ones(4096), torch.ones(0)]
    weights += [torch.zeros(2).double(), torch.tensor([1.0, torch.nan])]
    before = [*map(WeightSample.of, weights)]
    weights[0] *= 1.5
    weights[2][1] = 2  # which the sample misses
    weights[4] += 1
    found = changes([*zip(before, map(WeightSample.of, weights), strict=True)])
    assert found == [pytest.approx(0.5), None, 0.0, None, torch.inf, None]


@pytest.mark.parametrize(("deep", "says"), [(False, "NaN from a long loop"), (True, "`log` makes")])
def test_a_nan_from_a_skimmed_call_is_not_blamed_on_the_data(deep, says):
    model, targets = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradlab.watch(deep=deep) as trace:
        for turn in range(30):
            state = torch.full((1,), -1.0 if turn == 25 else 1.0)
            with torch.no_grad():
                targets.append(state.log())
        F.mse_loss(model(torch.ones(30, 1)), torch.stack(targets)).backward()
        optimizer.step()
    (finding,) = trace.findings()
    assert finding.message.startswith(says)
