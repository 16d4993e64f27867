"""Names and lines under transformers' Trainer and Lightning."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab

pytestmark = pytest.mark.slow


def names(trace):
    return (
        {cell["loss"] for cell in trace.routes()},
        {name.partition(".")[0] for name in trace.grads()},
        {info.name for info in trace._record.optimizers.values()},
    )


def files(trace, kind):
    return {Path(event["file"]).name for event in trace.timeline() if event["event"] == kind}


def test_transformers_trainer(tmp_path, fresh_accelerate):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = GPT2LMHeadModel(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (24, 6))]
    arguments = TrainingArguments(
        tmp_path, max_steps=3, save_strategy="no", report_to="none", use_cpu=True
    )
    with gradlab.watch() as trace:
        trainer = Trainer(model=model, args=arguments, train_dataset=rows)
        trainer.train()
    assert names(trace) == ({"loss"}, {"model"}, {"optimizer"})
    assert {cell["weight"] for cell in trace.routes()} == {1}
    assert (
        files(trace, "backward") == files(trace, "clip") == files(trace, "step") == {"trainer.py"}
    )
    assert not trace.findings()


def test_lightning():
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

        def training_step(self, x, index):
            loss = self.head(self.body(x).detach()).square().mean()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with gradlab.watch() as trace:
        trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
        trainer.fit(Lit(), torch.utils.data.DataLoader(torch.randn(32, 4), 8))
    assert names(trace) == ({"loss"}, {"Lit"}, {"optimizer"})
    assert files(trace, "backward") == {"automatic.py"}
    [finding] = trace.findings()
    assert (finding.rule, Path(finding.file).name) == ("graph-cut", Path(__file__).name)
    assert ".detach()" in Path(__file__).read_text().splitlines()[finding.line - 1]
