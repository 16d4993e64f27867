"""FSDP1 and its scaler on two ranks, against one plain process. Also the ranks' script."""

import contextlib
import gc
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import assert_forms_pass, serve
from torch import nn

import gradlab

STEPS = 3
LIMIT = 0.05


class Net(nn.Module):
    """`head` and `side` share the outer unit. The layers of `trunk` are a unit each."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))
        self.head, self.side = nn.Linear(3, 2), nn.Linear(3, 1)

    def forward(self, x, cut=False):
        hidden = self.trunk(x)
        return self.head(hidden), self.side(hidden.detach() if cut else hidden)


def loss_of(model, step, rank, cut=False):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    output, side = model(x, cut)
    fit = (output - 1).square().mean()
    aux = (side + 1).square().mean()
    return fit + aux


def sharded(model, orig, strategy="FULL_SHARD"):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    units = [model.trunk[0], model.trunk[2]]
    wrapped = FullyShardedDataParallel(
        model,
        auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module in units,
        sharding_strategy=ShardingStrategy[strategy],
        device_id=torch.device("cpu"),
        use_orig_params=orig,
    )
    assert len(FullyShardedDataParallel.fsdp_modules(wrapped)) == 3
    assert wrapped.world_size == 2
    return wrapped


def plain_gradients(orig):
    """For each step, every gradient after backward and after clipping, by its name under FSDP."""

    def snapshot():
        grads = {f"model.{name}": p.grad.clone() for name, p in model.named_parameters()}
        units = {"model.trunk.0": [], "model.trunk.2": [], "model": []}
        for name, grad in grads.items():
            next(parts for unit, parts in units.items() if name.startswith(unit)).append(grad)
        flat = {f"{u}._flat_param": torch.cat([g.flatten() for g in gs]) for u, gs in units.items()}
        return grads if orig else flat

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        ((loss_of(model, step, 0) + loss_of(model, step, 1)) / 2).backward()
        before = snapshot()
        assert nn.utils.clip_grad_norm_(model.parameters(), LIMIT) > LIMIT
        yield {3: before, 4: snapshot()}
        optimizer.step()


def train(model, scaler=None, steps=STEPS, fault=None, cut=False):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        if fault == "by hand":
            for param in model.parameters():
                if param.grad is not None:
                    param.grad.data.zero_()
        elif fault != "stale":
            optimizer.zero_grad(set_to_none=fault != "zeroes")
        if fault == "accumulates":
            with model.no_sync():
                (loss_of(model, step, dist.get_rank()) / 2).backward()
        loss = loss_of(model, step, dist.get_rank(), cut)
        loss = loss / 2 if fault == "accumulates" else loss
        (scaler.scale(loss) if scaler else loss).backward()
        if scaler and fault != "clips scaled":
            scaler.unscale_(optimizer)
        model.clip_grad_norm_(LIMIT)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    return [param.detach().clone() for param in model.parameters()]


def make_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return ShardedGradScaler("cpu")


def faults(trace):
    assert trace._record.failure is None
    assert trace._record.world_size == 2
    return [finding.rule for finding in trace.findings() if finding.severity != "note"]


def true_gradients(orig, strategy="FULL_SHARD", scaled=False, style=None, wrapped_first=False):
    run = partial(train, fault=style)
    bare = run(sharded(Net(), orig, strategy), make_scaler() if scaled else None)
    model = sharded(Net(), orig, strategy) if wrapped_first else None
    with gradlab.watch(tensors=True) as trace:
        model = model or sharded(Net(), orig, strategy)
        weights = run(model, make_scaler() if scaled else None)
    assert all(map(torch.equal, weights, bare))
    assert faults(trace) == []
    assert trace.steps == STEPS
    for step, checks in enumerate(plain_gradients(orig)):
        for check, expected in checks.items():
            grads = trace.grads(check, step)
            assert grads.keys() == expected.keys()
            for name, grad in expected.items():
                torch.testing.assert_close(grads[name].tensor, grad)
                assert grads[name].norm == pytest.approx(grad.norm().item(), rel=1e-4)
        assert all(grad is None or grad.zero for grad in trace.grads(2, step).values())
    assert all(trace.moved().values())
    assert [what for what in trace._record.unseen if "FSDP1" in what] == [*trace._record.unseen]
    assert bool(trace._record.unseen) != orig


def true_routes(cut):
    with gradlab.watch() as trace:
        model = sharded(Net(), orig=True)
        train(model, cut=cut)
    plain = Net()
    output, side = plain(torch.ones(1, 4), cut)
    names, params = zip(*plain.named_parameters(), strict=True)
    for term, value in {"fit": output, "aux": side}.items():
        grads = torch.autograd.grad(value.sum(), params, retain_graph=True, allow_unused=True)
        for name, grad in zip(names, grads, strict=True):
            answer = trace.why(f"model.{name}")
            assert (f"`{term}` reaches it" in answer) == (grad is not None), answer
    assert ("`aux` is cut off at test_fsdp1.py" in trace.why("model.trunk.0.bias")) == cut


def frozen_and_unused():
    with gradlab.watch() as trace:
        model = Net()
        model.head.weight.requires_grad_(False)
        model.spare = nn.Linear(3, 3)
        train(model := sharded(model, orig=True))
    assert trace._record.failure is None
    assert "it is frozen" in trace.why("model.head.weight")
    assert "reaches it" not in trace.why("model.spare")
    assert "`fit` reaches it" in trace.why("model.head.bias")
    assert {name for f in trace.findings() for name in f.parameters} <= {
        "model.spare.weight",
        "model.spare.bias",
    }


def finds(orig, fault, rule):
    with gradlab.watch() as trace:
        model = sharded(Net(), orig)
        train(model, make_scaler() if fault == "clips scaled" else None, steps=6, fault=fault)
    assert rule in faults(trace)


def steady_steps():
    with gradlab.watch() as trace:
        model = sharded(Net(), orig=True)
        train(model, steps=40)
    assert faults(trace) == []
    norms = [grad.norm for grad in trace.grads(4, 39).values()]
    assert math.hypot(*norms) == pytest.approx(LIMIT, rel=1e-3)


def tied_and_checkpointed(reentrant, orig):
    """Also with bfloat16 for the computation, an evaluation, and a checkpoint of the weights."""
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.utils.checkpoint import checkpoint

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.block, self.last = (nn.Linear(4, 4) for _ in range(3))
            self.last.weight = self.first.weight

        def forward(self, x):
            return self.last(checkpoint(self.block, self.first(x), use_reentrant=reentrant))

    x, plain = torch.linspace(-1, 1, 12).view(3, 4), Tied()
    plain(x).square().mean().backward()
    with gradlab.watch() as trace:
        model = FullyShardedDataParallel(
            Tied(),
            mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
            device_id=torch.device("cpu"),
            use_orig_params=orig,
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for _ in range(6):
            model(x).float().square().mean().backward()
            optimizer.step()
            model.zero_grad()
            with FullyShardedDataParallel.summon_full_params(model):
                [param.sum() for param in model.parameters()]
            with torch.no_grad():
                model(x)
    assert faults(trace) == [], trace.findings()
    norms = {f"model.{name}": p.grad.norm().item() for name, p in plain.named_parameters()}
    expected = norms if orig else {"model._flat_param": math.hypot(*norms.values())}
    found = {name: grad.norm for name, grad in trace.grads(3).items()}
    assert found == pytest.approx(expected, rel=0.03), found
    assert all("reaches it" in trace.why(name) for name in expected)


def only_one_rank_watches():
    from gradlab._capture.distributed import exchange

    exchange._PATIENCE_SECONDS = 0.2
    model = sharded(Net(), orig=True)
    with gradlab.watch() if dist.get_rank() == 0 else contextlib.nullcontext() as trace:
        train(model, steps=6)
    if trace is not None:
        assert "another rank did not send" in trace._record.stood_down
        assert trace.findings() == []
        assert "is None" not in trace.why("model.head.weight")


FORMS = {
    **{
        f"gradients, orig={orig}, {options}": partial(true_gradients, orig, **options)
        for orig in (True, False)
        for options in (
            {},
            {"strategy": "SHARD_GRAD_OP"},
            {"strategy": "NO_SHARD"},
            {"scaled": True},
            {"style": "accumulates"},
            {"style": "by hand"},
            {"style": "zeroes"},
            {"wrapped_first": True},
        )
    },
    **{f"routes, cut={cut}": partial(true_routes, cut) for cut in (False, True)},
    **{
        f"{rule}, orig={orig}": partial(finds, orig, fault, rule)
        for orig in (True, False)
        for fault, rule in (("stale", "stale-gradient"), ("clips scaled", "scaler-misuse"))
    },
    **{
        f"tied, reentrant={reentrant}, orig={orig}": partial(tied_and_checkpointed, reentrant, orig)
        for reentrant in (True, False)
        for orig in (True, False)
    },
    "frozen and unused": frozen_and_unused,
    "steady steps": steady_steps,
    "one rank watches": only_one_rank_watches,  # last: it leaves the ranks' watches out of step
}


@pytest.mark.ranks
def test_fsdp1(tmp_path):
    assert_forms_pass(__file__, FORMS, tmp_path)


@pytest.mark.parametrize("defined", ["before", "inside"])
def test_a_scaler_that_overrides_and_calls_super_is_seen_once(defined, request):
    request.addfinalizer(gc.collect)  # or later watches would still find the class

    def define():
        class Logging(torch.amp.GradScaler):
            def scale(self, outputs):
                return super().scale(outputs)

            def unscale_(self, optimizer):
                super().unscale_(optimizer)

        return Logging("cpu")

    scaler = define() if defined == "before" else None
    weight = nn.Parameter(torch.ones(2))
    with gradlab.watch() as trace:
        scaler = scaler or define()
        optimizer = torch.optim.SGD([weight], lr=0.1)
        scaler.scale((3 * weight).sum()).backward()
        scaler.step(optimizer)
    assert trace.grads(3)["weight"].head == (3, 3)
    assert [type(event).__name__ for event in trace._record.events].count("Unscale") == 1
    assert not hasattr(type(scaler).scale, "__wrapped__")


if __name__ == "__main__":
    serve(FORMS)
