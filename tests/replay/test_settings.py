"""Where a pass is replayed, and what is said where it cannot be. Also the ranks' script."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._analysis.dependence import proved
from gradlab._diagnosis.diagnose import diagnose
from gradlab._experiments.replay.player import Player

sys.path.insert(0, str(Path(__file__).parents[1] / "stack"))
from ranks import assert_forms_pass, serve

RULES = {"batch-mixing", "label-leak", "padding-leak", "input-ignored"}
CAUSAL = ["samples independent", "causal", "all inputs used"]
both = pytest.mark.parametrize("leaks", [False, True])


class Model(nn.Module):
    def __init__(self, leaks=False, around=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.mix, self.leaks, self.around = nn.Linear(16, 48), leaks, around

    def block(self, x):
        seen = F.scaled_dot_product_attention(*self.mix(x).chunk(3, -1), is_causal=not self.leaks)
        return x + F.dropout(seen, 0.1)

    def forward(self, tokens):
        logits = self.head(self.around(self.block, self.embed(tokens[:, :-1])))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())}


def texts(count=6):
    return torch.randint(40, (count, 9))


def watched(model, dtype=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradlab.watch(**options) as trace:
        for _ in range(3):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = model(texts())["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return trace


def assert_judged(trace, leaks):
    lines = Path(__file__).read_text().splitlines()
    found = [f for f in trace.findings() if f.rule in RULES]
    assert [(f.rule, "is_causal" in lines[f.line - 1]) for f in found] == leaks * [
        ("label-leak", True)
    ]
    assert proved([trace._record])[:3] == [c for c in CAUSAL if not (leaks and c == "causal")]


def assert_not_checked(trace, reason):
    gaps = diagnose(trace._record).not_checked
    assert {gap.rule for gap in gaps if reason in gap.reason} >= RULES, gaps
    assert (trace._record.stop_cause, trace.steps, proved([trace._record])) == (None, 3, [])


@both
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_under_autocast(dtype, leaks):
    assert_judged(watched(Model(leaks), dtype), leaks)


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant, leaks):
    model = Model(leaks, lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    assert_judged(watched(model), leaks)


@both
def test_frozen_embeddings_whose_output_is_made_to_require_grad(leaks):
    model = Model(leaks, lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True))
    model.embed.requires_grad_(False)
    assert_judged(watched(model), leaks)


@both
def test_with_attribution(leaks):
    assert_judged(watched(Model(leaks), attribute=True), leaks)


@both
@pytest.mark.slow
def test_under_the_trainer(leaks, tmp_path, fresh_accelerate):
    from transformers import Trainer, TrainingArguments

    options = {"save_strategy": "no", "report_to": "none", "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, **options)
    model, rows = Model(leaks), [{"tokens": row} for row in texts(32)]
    with gradlab.watch() as trace:
        Trainer(model=model, args=arguments, train_dataset=rows).train()
    assert_judged(trace, leaks)


@both
@pytest.mark.slow
def test_under_lightning(leaks):
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(leaks)

        def training_step(self, tokens, index):
            return self.model(tokens)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with gradlab.watch() as trace:
        trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
        trainer.fit(Lit(), torch.utils.data.DataLoader(texts(18), 6))
    assert_judged(trace, leaks)


def test_each_kind_of_pass_is_replayed_once():
    maker, critic = nn.Linear(3, 4), nn.Linear(4, 1)
    making, judging = (torch.optim.SGD(net.parameters(), 0.1) for net in (maker, critic))
    with gradlab.watch() as trace:
        for _ in range(8):
            fake = maker(torch.randn(6, 3))
            judging.zero_grad()
            (critic(fake.detach()).mean() - critic(torch.randn(6, 4)).mean()).backward()
            judging.step()
            making.zero_grad()
            (-critic(fake).mean()).backward()
            making.step()
    assert [replay.problem for replay in trace._record.replays] == ["", ""]
    assert proved([trace._record]) == ["samples independent", "all inputs used"]


def test_switched_off_in_watch():
    assert_not_checked(watched(Model(leaks=True), replay=False), "no pass was replayed")


@pytest.mark.slow
@pytest.mark.parametrize(("options", "code"), [([], 1), (["--no-replay"], 0)])
def test_on_and_off_in_check(options, code, tmp_path):
    script = Path(__file__).parents[2] / "cases" / "bugs" / "label_leak" / "broken.py"
    command = [sys.executable, "-m", "gradlab", "check", *options, "--json", "out.json", script]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == code
    results = json.loads((tmp_path / "out.json").read_text())
    assert ("label-leak" in {gap["rule"] for gap in results["not_checked"]}) == bool(options)
    assert results["proved"] == ([] if options else ["samples independent", "all inputs used"])


def test_a_kernel_that_is_not_torchs_own():
    @torch.library.custom_op("replay_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        return x * 2

    calls = []
    double.register_autograd(lambda ctx, grad: grad * 2)
    assert_not_checked(watched(Model(around=lambda block, x: double(block(x)))), "torch's own")
    assert len(calls) == 3


@pytest.mark.slow
def test_compiled_code():
    compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
    assert_not_checked(watched(Model(around=lambda block, x: compiled(block(x)))), "compiled")


def test_too_little_memory(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Player, "_without_side_effects", fail)
    assert_not_checked(watched(Model()), "too little memory")


def under_ddp(leaks):
    """Only rank 0 replays, so that a collective of its replay would hang the job."""
    model = nn.parallel.DistributedDataParallel(Model(leaks))
    trace = watched(model, replay=dist.get_rank() == 0)
    assert "DistributedDataParallel" in {module.type for module in trace._record.modules.values()}
    assert trace._record.world_size == 2
    if dist.get_rank() == 0:
        assert_judged(trace, leaks)


def with_a_collective():
    def summed(block, x):
        dist.all_reduce(offset := x.detach().mean())
        return block(x - offset)

    model = nn.parallel.DistributedDataParallel(Model(around=summed))
    assert_not_checked(watched(model), "other ranks")


def sharded():
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model = fully_shard(Model(), mesh=dist.init_device_mesh("cpu", (2,)))
    assert isinstance(model, FSDPModule)
    assert_not_checked(watched(model), "sharded")


FORMS = {
    "healthy": lambda: under_ddp(False),
    "leaking": lambda: under_ddp(True),
    "collective": with_a_collective,
    "sharded": sharded,
}


@pytest.mark.ranks
def test_on_two_ranks(tmp_path):
    assert_forms_pass(__file__, FORMS, tmp_path)


if __name__ == "__main__":
    serve(FORMS)
