"""The cause and the line, for a language model that pads its batches and returns only its loss."""

from functools import partial

import pytest
import torch
from in_process import diff
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from gradlab._views.diff import diff_text

WORDS, WIDTH, HEADS, LENGTHS = 20, 16, 2, (9, 4, 7, 3)


class Attention(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes, self.qkv = changes, nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, visible):
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        scores = torch.einsum("bhid,bhjd->bhij", q, k) if "einsum" in self.changes else q @ k.mT
        scores = scores / (8 if "scale" in self.changes else 8**0.5)
        y = scores.masked_fill(~visible[:, None], -1e9).softmax(-1) @ v
        y = y.view(x.shape) if "view" in self.changes else y.transpose(1, 2).reshape(x.shape)
        return self.out(y)


class Model(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.embed, self.attention = nn.Embedding(WORDS, WIDTH), Attention(changes)
        self.head = nn.Linear(WIDTH, WORDS)
        nn.init.normal_(self.head.weight, std=1e-4)  # so the loss hardly shows a fault

    def forward(self, ids, labels, documents, count):
        visible = (documents[:, :, None] == documents[:, None]).tril()
        logits = self.head(self.attention(self.embed(ids), visible)).flatten(0, 1)
        if count is None:
            return cross_entropy(logits, labels.flatten())
        return cross_entropy(logits, labels.flatten(), reduction="sum") / count


def train(*changes):
    torch.manual_seed(0)
    model, rows = Model(changes), [torch.randint(1, WORDS, (length,)) for length in LENGTHS]
    optimizer, count = torch.optim.SGD(model.parameters(), 0.1), sum(LENGTHS) - len(LENGTHS)
    rows = rows[::-1] if "reordered" in changes else rows
    for part in (rows[:2], rows[2:]) if "split" in changes else (rows,):
        labels = [pad(row[1:], (0, 1), value=-100) for row in part]
        documents = [
            torch.full_like(row, n * ("leak" not in changes)) for n, row in enumerate(part)
        ]
        batch = [
            torch.cat(own)[None] if "packed" in changes else pad_sequence(own, True, filler)
            for own, filler in ((part, 0), (labels, -100), (documents, -1))
        ]
        if "means" in changes:
            (model(*batch, None) / 2).backward()
        else:
            model(*batch, sum(LENGTHS) if "tokens" in changes else torch.tensor(count)).backward()
    optimizer.step()


def against(changes):
    return diff(train, partial(train, *changes.split()))


LAYOUTS = ["", "split", "packed", "reordered", "einsum"]


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_another_layout_passes(layout):
    found = against(layout)
    assert found.result.verdict in ("identical", "rounding"), diff_text(found).plain


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", ["view", "scale"])
def test_it_does_not_hide_where_the_forward_passes_part(layout, fault):
    found = against(f"{layout} {fault}")
    parting = found.result.parting
    assert (parting.stage, parting.module) == ("forward", "model.attention")
    assert "the model's outputs" not in parting.agrees
    same_lengths = layout not in ("split", "packed")  # or else the scores cannot be compared
    assert parting.label == ("first differs here" if same_lengths else "differs by here")
    if fault == "view" or same_lengths:
        assert found.site.code.startswith({"view": "y.view(", "scale": "scores / "}[fault])


def test_packed_documents_that_see_each_other():
    parting = against("packed leak").result.parting
    assert (parting.stage, parting.module) == ("forward", "model.attention")
    assert "the input of `model` differs too" in parting.seen


@pytest.mark.parametrize(
    ("changes", "verdict", "divisors", "code"),
    [
        ("split means", "different", "22 and 16 in its parts", "model(*batch, None) / 2"),
        ("packed tokens", "scaled", "23", "cross_entropy("),
    ],
)
def test_another_divisor_is_named_with_its_line(changes, verdict, divisors, code):
    found = against(changes)
    assert found.result.verdict == verdict and "the loss has another divisor (" in found.headline
    assert f"its sum is divided by 19 in A, and by {divisors} in B" in found.evidence
    assert found.site.code.startswith(code)
