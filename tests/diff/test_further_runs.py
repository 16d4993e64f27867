"""What is settled by running again: dropout, half precision and very small gradients."""

from functools import partial
from pathlib import Path

import pytest
import torch
from in_process import diff, run
from networks import Bent
from torch import nn
from torch.nn import functional

from gradlab._comparison.investigate import investigate
from gradlab._trace.sketches import RerunFailed
from gradlab._views.diff import Diff, diff_text


class Sequences(nn.Module):
    def __init__(self, kind, rate):
        super().__init__()
        self.kind, self.rate, self.head = kind, rate, nn.Linear(8, 1)
        self.recurrent = nn.GRU(8, 8, 2, batch_first=True, dropout=rate * (kind == "recurrent"))

    def forward(self, x):
        x = self.recurrent(x)[0]
        if self.kind == "attention":
            x = functional.scaled_dot_product_attention(x, x, x, dropout_p=self.rate)
        if self.kind == "channels":
            x = functional.dropout1d(x, self.rate, self.training)
        if self.kind in ("by hand", "unscaled"):
            kept = 1 - self.rate
            x = x * torch.empty_like(x).bernoulli_(kept) / (kept if self.kind == "by hand" else 1)
        if self.kind == "noise":
            x = x + torch.randn(x.shape[1:])
        return self.head(x)


def dropping(kind, parts=1, rate=0.25):
    torch.manual_seed(0)
    model = Sequences(kind, rate)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(2, 8, 5, 8):
        optimizer.zero_grad()
        for x in batch.chunk(parts)[::-1]:
            ((model(x) - x[..., :1]).square().mean() / parts).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", ["attention", "recurrent", "channels", "by hand"])
def test_other_masks_are_compared_with_dropout_off(kind):
    found = diff(partial(dropping, kind), partial(dropping, kind, 2))
    assert found.result.verdict == "rounding", diff_text(found).plain
    assert found.headline.endswith("with dropout off in both")


@pytest.mark.parametrize("rate", [0.5, 0.0])
def test_that_hides_no_other_rate(rate):
    found = diff(partial(dropping, "attention"), partial(dropping, "attention", 2, rate))
    assert (found.result.verdict, found.result.parting.stage) == ("different", "forward")
    assert found.result.parting.message == "the runs have different dropout"


def test_nor_rates_that_have_changed_places():
    def step(rates, parts):
        torch.manual_seed(0)
        first, second, head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        for x in torch.randn(8, 4).chunk(parts)[::-1]:
            hidden = second(functional.dropout(first(x), rates[0]))
            head(functional.dropout(hidden, rates[1])).square().sum().backward()

    assert diff(partial(step, (0.1, 0.5), 1), partial(step, (0.1, 0.5), 2)).result.parting is None
    found = diff(partial(step, (0.1, 0.5), 1), partial(step, (0.5, 0.1), 2))
    assert "after `first`, the rate is 0.1 in A, and 0.5 in B" in found.evidence


def test_nor_a_mask_that_is_not_rescaled():
    found = diff(partial(dropping, "by hand"), partial(dropping, "unscaled", 2))
    assert (found.result.verdict, found.result.parting.stage) == ("different", "forward")


def test_other_noise_is_said_to_be_no_dropout():
    found = diff(partial(dropping, "noise"), partial(dropping, "noise", 2))
    assert found.result.verdict == "different" and not found.result.dropout_off
    assert any("not for dropout" in line for line in found.evidence)


def halved(error=0.0, gain=1.0, dtype=torch.bfloat16, stored=torch.float32, lr=1e-3, **more):
    torch.manual_seed(0)
    stem, up, head = (nn.Linear(32, 32).to(stored) for _ in range(3))
    optimizer = torch.optim.AdamW([p for m in (stem, up, head) for p in m.parameters()], lr)
    for batch in torch.randn(3, 64, 32):
        optimizer.zero_grad()
        for x in batch.to(stored).chunk(parts := more.get("parts", 1)):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                hidden = stem(x)
                in_half = more.get("in_half", 0) * (hidden.dtype is torch.bfloat16)
                y = head(hidden + gain * Bent.apply(up(hidden).tanh(), error + in_half))
            (more.get("weight", 1) * (y.float() - x).square().mean() / parts).backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_tiny_gradient_that_points_backwards_is_found(dtype):
    plain = partial(halved, gain=1e-8, dtype=dtype)
    found = diff(plain, partial(plain, error=-2))
    assert (found.result.verdict, found.result.parting.stage) == ("different", "backward")
    assert {*found.result.parting.parameters} == {"up.weight", "up.bias"}


def test_half_precision_is_settled_in_float32():
    found = diff(halved, partial(halved, parts=4), reruns=(reruns := []))
    assert (found.result.verdict, found.result.precision) == ("rounding", "bfloat16")
    assert [variant.precision for variant in reruns] == ["float32"]
    assert diff(halved, partial(halved, 0.01, parts=4)).result.verdict == "different"


def test_a_split_in_float32_needs_no_further_run():
    plain = partial(halved, dtype=None)
    found = diff(plain, partial(plain, parts=4), reruns=(reruns := []))
    assert (found.result.verdict, reruns) == ("rounding", [])


def test_weights_that_are_stored_in_half_precision():
    plain = partial(halved, dtype=None, lr=1e-2)
    assert diff(plain, partial(plain, stored=torch.bfloat16)).result.verdict == "rounding"
    slow = partial(plain, lr=1e-6)  # most of its updates are too small for a bfloat16 weight
    found = diff(slow, partial(slow, stored=torch.bfloat16))
    assert found.result.verdict == "inconclusive" and "B's update" in found.headline


@pytest.mark.parametrize(
    ("a", "b"),
    [({}, {"in_half": 0.1}), ({"dtype": None, "weight": 1e-9}, {"dtype": torch.float16})],
    ids=["a kernel for one dtype", "an underflow"],
)
def test_a_fault_that_float32_does_not_have_is_no_pass(a, b):
    found = diff(partial(halved, **a), partial(halved, **a | b))
    assert found.result.verdict == "inconclusive" and "B's gradient" in found.headline


def test_without_a_further_run_half_precision_is_inconclusive_and_float32_is_not():
    def fails(variant):
        raise RerunFailed("the kernel takes only half precision")

    def judged(**options):
        a, b = (run(partial(halved, parts=parts, **options), 3) for parts in (1, 4))
        return Diff(investigate(a, b, fails, fails), Path())

    assert judged().result.verdict == "inconclusive"
    assert "float32 would tell, but the kernel takes only half precision" in judged().evidence
    assert judged(dtype=None).result.verdict == "rounding"
