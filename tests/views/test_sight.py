"""The report's grids of who sees whom, read in a browser."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab

pytestmark = pytest.mark.browser

HOSTILE = "<img src=x onerror=alert(1)>"


class Model(nn.Module):
    def __init__(self, ahead, mixes):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
        self.allowed, self.mixes = torch.ones(6, 6).tril(ahead).bool(), mixes

    def forward(self, **inputs):
        h = self.embed(inputs[HOSTILE]) / 4
        h = h.softmax(0) if self.mixes else h
        return self.head(F.scaled_dot_product_attention(h, h, h, self.allowed))


def train(ahead=0, mixes=False, replay=True):
    torch.manual_seed(0)
    model, text = Model(ahead, mixes), torch.randint(30, (8, 7))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradlab.watch(replay=replay) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            scores = model(**{HOSTILE: text[:, :-1]})
            F.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten()).backward()
            optimizer.step()
    return trace


def drawn(page, caption):
    """Each row's label, and its cells as one string."""
    figure = page.locator("#sight figure", has_text=caption)
    assert HOSTILE in figure.locator("figcaption").inner_text()
    rows = figure.locator("tr:has(th[scope=row])").all()
    cells = (row.locator("td").all_inner_texts() for row in rows)
    texts = ("".join(cell or "." for cell in row) for row in cells)
    return dict(zip((row.locator("th").inner_text() for row in rows), texts, strict=True))


def test_a_healthy_model_is_a_triangle_with_no_leak(page, show):
    show(train())
    assert drawn(page, "By position") == {
        f"token {p}": "." * p + "●" * (6 - p) for p in range(1, 6)
    }
    assert drawn(page, "By sample") == {"sample 0": "●.......", "all others": ".●●●●●●●"}
    assert page.locator("#sight .leak").count() == 0


def test_the_prediction_that_sees_its_target_is_marked(page, show):
    show(train(ahead=1))
    expected = {f"token {p}": "." * (p - 1) + "✕" + "●" * (6 - p) for p in range(1, 6)}
    assert drawn(page, "By position") == expected


def test_the_samples_that_see_another_are_marked(page, show):
    show(train(mixes=True))
    assert drawn(page, "By sample") == {"sample 0": "●✕✕✕✕✕✕✕", "all others": "✕●●●●●●●"}


def test_nothing_is_drawn_without_a_replay(page, show):
    show(train(replay=False))
    assert page.locator("#sight, a[href='#sight']").count() == 0
