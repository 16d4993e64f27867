"""Watching changes no result, keeps nothing alive and leaves nothing behind."""

import contextlib
import gc
import importlib
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab
from gradlab._capture.training import gradients

LAYERS = [nn.ReLU, nn.Tanh, lambda: nn.Dropout(0.3), lambda: nn.BatchNorm1d(4), nn.Identity]
networks = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        # Each block: its activation, which earlier output it reads, and whether it detaches that.
        "blocks": st.lists(
            st.tuples(st.sampled_from(LAYERS), st.integers(0, 9), st.booleans()),
            min_size=2,
            max_size=4,
        ),
        "losses": st.lists(st.tuples(st.integers(0, 9), st.floats(0.1, 3)), min_size=1, max_size=3),
        "separately": st.booleans(),
        "optimizer": st.sampled_from([torch.optim.SGD, torch.optim.Adam]),
    }
)


def train(spec, context):
    torch.manual_seed(spec["seed"])
    net = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), layer()) for layer, *_ in spec["blocks"])
    optimizer = spec["optimizer"](net.parameters(), lr=0.01)
    seen = []
    with context as trace:
        for _ in range(2):
            optimizer.zero_grad()
            outputs = [torch.randn(5, 4)]
            for block, (_, source, detach) in zip(net, spec["blocks"], strict=True):
                x = outputs[source % len(outputs)]
                outputs.append(block(x.detach() if detach else x))
            losses = [w * outputs[1 + i % len(net)].pow(2).mean() for i, w in spec["losses"]]
            for loss in losses if spec["separately"] else [sum(losses)]:
                loss.backward(retain_graph=True)
            seen.append({f"net.{name}": p.grad for name, p in net.named_parameters()})
            optimizer.step()
    return trace, seen, [*net.state_dict().values(), torch.get_rng_state()]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(networks)
def test_snapshots_equal_autograd_and_results_are_bit_identical(spec):
    _, plain_grads, plain_state = train(spec, contextlib.nullcontext())
    trace, _, state = train(spec, gradlab.watch(tensors=True))
    assert all(map(torch.equal, state, plain_state))
    for step, expected in enumerate(plain_grads):
        assert trace.grads(1, step) == trace.grads(2, step) == dict.fromkeys(expected)
        assert trace.grads(4, step) == trace.grads(3, step)
        for name, snapshot in trace.grads(3, step).items():
            if expected[name] is None:
                assert snapshot is None
            else:
                assert torch.equal(snapshot.tensor, expected[name])
                assert snapshot.norm == pytest.approx(expected[name].double().norm().item())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_transformer_eval_keeps_its_fused_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        plain = encoder(x, src_key_padding_mask=padding)
        with gradlab.watch() as trace:
            watched = encoder(x, src_key_padding_mask=padding)
    assert torch.equal(plain, watched)
    assert trace._record.failure is None


def torch_state():
    optimizers = importlib.import_module("torch.optim.optimizer")
    owners = [torch.autograd, torch.utils, torch.optim.Optimizer, nn.Module, nn.Parameter]
    owners += [nn.MultiheadAttention, nn.TransformerEncoder, type(torch.autograd.Variable)]
    clips = (nn.utils.clip_grad_value_, nn.utils.clip_grads_with_norm_)
    return (
        [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners],
        [clip.__closure__[0].cell_contents for clip in clips],
        dict(optimizers._global_optimizer_pre_hooks),
        dict(optimizers._global_optimizer_post_hooks),
        torch._C._len_torch_function_stack(),
    )


def test_an_exception_restores_everything():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    before = torch_state()
    with pytest.raises(ZeroDivisionError), gradlab.watch(), gradlab.watch():
        assert torch_state() != before
        optimizer.step(lambda: 1 / 0)
    assert torch_state() == before
    assert not weakref.getweakrefs(optimizer.param_groups[0]["params"][0])


def test_watching_goes_on_after_a_step_that_raised():
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with gradlab.watch() as trace:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        weight.backward()
        optimizer.step()
    assert trace.moved(0) == {"weight": True}


def test_no_graph_or_model_is_kept_alive():
    def step(model):
        hidden = model(torch.ones(1, 2))
        alive = weakref.ref(hidden)
        hidden.sum().backward()
        del hidden
        return alive()

    with gradlab.watch():
        model = nn.Linear(2, 2)
        assert step(model) is None
        weight = weakref.ref(model.weight)
        del model
        gc.collect()
        assert weight() is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torch_features_that_hooks_tend_to_break():
    with gradlab.watch() as trace:
        model = nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        model.zero_grad()
        torch.utils.swap_tensors(model.bias, nn.Parameter(torch.zeros(2)))
        with torch.device("meta"):
            assert nn.Linear(2, 2)(torch.ones(2)).is_meta
        slopes = torch.func.vmap(torch.func.grad(torch.square))(torch.arange(3.0))
        if hasattr(torch.jit, "script"):  # torch 2.16 has none
            scripted = torch.jit.script(nn.MultiheadAttention(4, 2))
            assert scripted(*[torch.ones(3, 4)] * 3)[0].shape == (3, 4)
    assert slopes.tolist() == [0, 2, 4]
    assert model.bias.tolist() == [0, 0]
    assert trace._record.failure is None


def test_a_fault_in_gradlab_does_not_stop_training(monkeypatch, capsys):
    monkeypatch.setattr(gradients, "whole", lambda *_: 1 / 0)
    weight = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.SGD([weight], lr=0.5)
    with gradlab.watch():
        weight.backward()
        optimizer.step()
    assert weight.item() == 0.5
    assert capsys.readouterr().err.count("gradlab stopped watching") == 1


def test_lazy_ragged_and_batched_tensors(tmp_path):
    with gradlab.watch() as trace:
        model = nn.LazyLinear(1)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        rows = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
        model(rows).values().sum().backward()
        x = torch.ones(2, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(torch.sin, x, check_batched_grad=True)
    assert trace._record.failure is None
    trace.save(tmp_path / "trace.json")
    assert gradlab.load(tmp_path / "trace.json").grads()["model.weight"].sum == 3
