"""A run that resumes another is aligned with it, and what it lost is named."""

import copy
import io
from functools import partial

import pytest
import torch
from in_process import diff
from torch import nn
from torch.nn.functional import mse_loss

from gradlab._comparison.result import Incomparable

BATCHES = 4


def train(saved, resume=None, lost=None, shuffles=False, batches=BATCHES, epochs=3):
    torch.manual_seed(0)
    data = torch.randn(batches * epochs, 8, 4)
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 1))
    ema = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 300)
    parts = {"model": model, "ema": ema, "optimizer": optimizer, "scheduler": scheduler}
    if resume is not None:
        state = torch.load(io.BytesIO(saved[resume]), weights_only=True)
        for name in parts.keys() - {lost}:
            parts[name].load_state_dict(state[name])
        if lost != "generator":
            torch.set_rng_state(state["generator"])
    first = 0 if resume is None else resume + (lost != "epoch")
    for epoch in range(first, epochs):
        for x in torch.randn(batches, 8, 4) if shuffles else data.chunk(epochs)[epoch]:
            optimizer.zero_grad()
            mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()
            scheduler.step()
            with torch.no_grad():
                for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                    average.lerp_(weight, 0.01)
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"generator": torch.get_rng_state()}, file := io.BytesIO())
        saved.setdefault(epoch, file.getvalue())


def resumed(lost=None, resume=0, **options):
    whole = partial(train, {}, **options)
    return diff(whole, partial(whole, resume, lost), None)


def test_an_exact_resume_is_identical():
    found = resumed()
    assert (found.result.verdict, found.result.notes) == ("identical", [])
    assert found.headline.endswith("in 8 steps from B's resume at step 4")


@pytest.mark.parametrize(
    ("lost", "shuffles", "step", "named"),
    [
        ("optimizer", False, 4, "the optimizer's state"),
        ("scheduler", False, 5, "the scheduler's state"),
        ("generator", False, 4, "the generator's state"),
        ("generator", True, 4, "the generator's state and the place in the data"),
        ("ema", False, 4, "`ema`"),
        ("epoch", False, 4, "the place in the data"),
        ("epoch", True, 12, "the place in the data, or B is set to another length"),
    ],
)
def test_what_was_lost_is_named(lost, shuffles, step, named):
    result = resumed(lost, shuffles=shuffles).result
    assert (result.verdict, result.parting.stage) == ("different", "state")
    assert (result.parting.step, result.parting.message) == (step, f"the resume lost {named}")


def test_a_resume_late_in_a_long_run():
    assert resumed(batches=203, epochs=2).result.verdict == "identical"
    parting = resumed("ema", batches=203, epochs=2).result.parting
    assert (parting.step, parting.message) == (203, "the resume lost `ema`")


def test_a_resume_from_the_very_end_has_nothing_to_be_compared_with():
    with pytest.raises(Incomparable, match="B starts from the weights that A ends with"):
        saved = {}
        diff(partial(train, saved, epochs=1), partial(train, saved, 0, epochs=2), None)
