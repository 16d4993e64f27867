"""Each term's gradient against plain `autograd.grad`, with the training left bit-identical."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._experiments.attribution.direct import term_gradients


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        ctx.factor = factor
        return x.clone(), x * 2

    @staticmethod
    def backward(ctx, first, second):
        torch.rand(1)  # a side effect that an extra pass must not leak
        return None, -ctx.factor * (first + 2 * second)


def write_into_a_slice(x):
    x = x.clone()
    x[:, :2] *= 3
    return x


BLOCKS = {
    "tanh": torch.tanh,
    "dropout": lambda x: nn.functional.dropout(x, 0.3),
    "norm": lambda x: nn.functional.layer_norm(x, (4,)),
    "detach": torch.detach,
    "chunks": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "broadcast": lambda x: x * x.mean(0).double().float(),
    "custom": lambda x: Reverse.apply(0.5, x)[0],
    "in-place": write_into_a_slice,
}
networks = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 1000),
        "blocks": st.lists(
            st.tuples(st.sampled_from(sorted(BLOCKS)), st.integers(0, 9)), min_size=3, max_size=5
        ),
        "losses": st.lists(st.tuples(st.integers(0, 9), st.floats(0.1, 3)), min_size=3, max_size=3),
        "separately": st.booleans(),
    }
)


def forward(spec, net):
    outputs = [torch.randn(5, 4)]
    for layer, (block, source) in zip(net, spec["blocks"], strict=True):
        outputs.append(layer(BLOCKS[block](outputs[source % len(outputs)])))
    return [
        w * (outputs[1 + i % len(net)] - torch.randn(4)).square().mean() for i, w in spec["losses"]
    ]


def build(spec):
    torch.manual_seed(spec["seed"])
    return nn.ModuleList(nn.Linear(4, 4) for _ in spec["blocks"])


def autograd(loss, net):
    with torch.random.fork_rng():
        return torch.autograd.grad(loss, [*net.parameters()], retain_graph=True, allow_unused=True)


def about(value):
    return None if value is None else pytest.approx(value, rel=1e-4)


def norm(grads):
    reached = [grad.flatten() for grad in grads if grad is not None]
    return torch.cat(reached).double().norm().item() if reached else None


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(networks)
def test_terms_equal_autograd_and_add_up_to_grad(spec):
    net = build(spec)
    losses = dict(zip("abc", forward(spec, net), strict=True))
    grads, result = term_gradients(losses), gradlab.attribute(losses, modules={"net": net})
    for name, loss in losses.items():
        expected = autograd(loss, net)
        for param, grad in zip(net.parameters(), expected, strict=True):
            torch.testing.assert_close(grads[param].get(name), grad)
        assert result.norm(name, "net.0") == about(norm(expected[:2]))
    sum(losses.values()).backward()
    for param in net.parameters():
        torch.testing.assert_close(sum(grads[param].values()) if grads[param] else None, param.grad)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(networks)
def test_a_watched_run_is_attributed_and_bit_identical(spec):
    def train(context, expected):
        net = build(spec)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        with context(net) as trace:
            for _ in range(3):
                a, b, c = forward(spec, net)
                if trace is None:
                    expected.append([autograd(loss, net) for loss in (a, b, c)])
                optimizer.zero_grad()
                if spec["separately"]:
                    (a + b).backward(retain_graph=True)
                    c.backward()
                else:
                    (a + b + c).backward()
                optimizer.step()
        return trace, [*net.parameters(), torch.get_rng_state()]

    expected = []
    _, plain = train(lambda net: contextlib.nullcontext(), expected)
    trace, watched = train(lambda net: gradlab.watch(net=net, attribute=True), None)
    assert trace._record.failure is None
    assert all(map(torch.equal, plain, watched))
    for step, by_term in enumerate(expected):
        result = trace.attribution(step)
        for name, grads in zip("abc", by_term, strict=True):
            for layer in range(len(spec["blocks"])):
                want = norm(grads[2 * layer : 2 * layer + 2])
                assert result.norm(name, f"net.{layer}") == about(want)


@pytest.fixture
def vae():
    torch.manual_seed(0)
    parts = {"encoder": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))}
    return nn.ModuleDict(parts | {"decoder": nn.Linear(4, 4)})


def two_losses(vae, weight=1.0, encode=None):
    x = torch.randn(8, 4)
    code = (encode or vae["encoder"])(x)
    return {
        "recon": (vae["decoder"](code) - x).square().mean(),
        "kl": weight * code.square().mean(),
    }


def test_norm_share_cosine_and_table(vae):
    losses = two_losses(vae)
    result = gradlab.attribute(losses, modules={"vae": vae})
    recon, kl = (
        torch.cat([g.flatten() for g in autograd(loss, vae["encoder"])]) for loss in losses.values()
    )
    cosine = torch.cosine_similarity(recon, kl, 0).item()
    assert result.cosine("recon", "kl", "vae.encoder") == pytest.approx(cosine, rel=1e-4)
    assert result.share("kl", "vae.encoder") == pytest.approx(
        (kl.norm() / (kl.norm() + recon.norm())).item()
    )
    assert result.norm("kl", "vae.decoder") is None
    assert result.cosine("recon", "kl", "vae.decoder") is None
    assert {"module": "vae.decoder", "loss": "kl", "norm": None, "share": None} in result.table()
    assert not result.rank_local
    with pytest.raises(LookupError, match=r"did you mean 'vae\.encoder'"):
        result.norm("kl", "vae.encodr")
    with pytest.raises(LookupError, match="no loss is called 'KL'"):
        result.norm("KL")


@pytest.mark.parametrize("weights", [(1e-7,) * 3, (1e7,) * 3, (3, 3, 1e-7, 1e-7)])
def test_a_tiny_term_is_right_beside_a_large_one(vae, weights):
    optimizer, expected = torch.optim.SGD(vae.parameters(), lr=1e-12), []
    with gradlab.watch(vae=vae, attribute=True) as trace:
        for weight in weights:
            recon, kl = two_losses(vae, weight).values()
            expected.append([norm(autograd(loss, vae["encoder"])) for loss in (recon, kl)])
            optimizer.zero_grad()
            (recon + kl).backward()
            optimizer.step()
    for step, norms in enumerate(expected):
        if weights[step] != weights[max(0, step - 1)]:
            # The term that subtraction gave has shrunk, so this sample is dropped, not guessed.
            with pytest.raises(LookupError, match="not attributed"):
                trace.attribution(step)
            continue
        found = [trace.attribution(step).norm(name, "vae.encoder") for name in ("recon", "kl")]
        assert found == pytest.approx(norms, rel=1e-4, abs=0)
    assert "loss-dominated" in [f.rule for f in trace.findings()] or weights[0] == 3


def test_attribute_leaves_grads_buffers_and_retained_grads_alone(vae):
    losses = two_losses(vae)
    losses["kl"].retain_grad()
    state = [t.clone() for t in (*vae.state_dict().values(), torch.get_rng_state())]
    gradlab.attribute(losses, vae)
    assert all(map(torch.equal, state, (*vae.state_dict().values(), torch.get_rng_state())))
    assert all(t.grad is None for t in (*vae.parameters(), losses["kl"]))


@pytest.mark.parametrize("factor", [1, -1])
def test_a_hook_fires_once_and_is_declined_only_if_it_changes_the_gradient(vae, factor):
    calls = []

    def encode(x):
        code = vae["encoder"](x)
        code.register_hook(lambda grad: calls.append(1) or factor * grad)
        return code

    with gradlab.watch(attribute=True) as trace:
        recon, kl = two_losses(vae, encode=encode).values()
        (recon + kl).backward()
    assert calls == [1]
    if factor == 1:
        assert trace.attribution().norm("kl", "vae.encoder") > 0
    else:
        with pytest.raises(LookupError, match="a hook changes it"):
            trace.attribution()


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (lambda f: lambda x: checkpoint(f, x.requires_grad_(), use_reentrant=True), "reentrant"),
        (lambda f: lambda x: checkpoint(f, x, use_reentrant=False), "buffers twice"),
        (lambda f: torch.compile(f, backend="aot_eager"), "compiled"),
    ],
)
def test_declined_set_ups_say_why_and_train_on(vae, wrap, reason):
    with gradlab.watch(attribute=True) as trace:
        losses = two_losses(vae, encode=wrap(vae["encoder"]))
        with pytest.raises(RuntimeError, match=reason):
            gradlab.attribute(losses, vae)
        assert vae["encoder"][1].num_batches_tracked == 1
        sum(losses.values()).backward()
    with pytest.raises(LookupError, match=reason):
        trace.attribution()


def test_bad_input(vae):
    losses = two_losses(vae)
    with pytest.raises(ValueError, match="one real number"):
        gradlab.attribute({"rows": torch.ones(3, requires_grad=True)})
    with vae["decoder"].weight.register_hook(print), pytest.raises(RuntimeError, match="hook"):
        gradlab.attribute(losses, vae)
    sum(losses.values()).backward()
    with pytest.raises(RuntimeError, match="attribute before backward"):
        gradlab.attribute(losses, vae)


def test_micro_batches_add_up_and_a_scale_is_divided_out(vae):
    optimizer, scaler = torch.optim.SGD(vae.parameters()), torch.amp.GradScaler("cpu")
    expected = 0
    with gradlab.watch(vae=vae, attribute=True) as trace:
        for _ in range(2):
            recon, kl = two_losses(vae).values()
            expected += torch.cat([g.flatten() for g in autograd(kl, vae["encoder"])]) * 0.1 / 2
            scaler.scale((recon + 0.1 * kl) / 2).backward()
        scaler.step(optimizer)
    assert trace.attribution().norm("kl") == pytest.approx(expected.norm().item(), rel=1e-4)
