"""The `proved` row claims no more than was tested, and odd calls cost no more than a replay."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab
from gradlab._analysis.dependence import proved
from gradlab._experiments.replay import recording


class Model(nn.Module):
    def __init__(self, body, *layers):
        super().__init__()
        self.body, self.layers = body, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.body(*inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def claims(model, *inputs, target=None):
    with gradlab.watch() as trace:
        for _ in range(2):
            scores = model(*inputs).flatten(0, -2)
            labels = torch.randint(3, (len(scores),)) if target is None else target.flatten()
            F.cross_entropy(scores, labels).backward()
    assert trace._record.failure is None
    return proved([trace._record])


@pytest.mark.parametrize(
    ("prepare", "held"),
    [
        (lambda x: x - x.mean().item(), "values computed out of sight"),
        (lambda x: x - torch.from_numpy(x.numpy().mean(0)), "values computed out of sight"),
        (lambda x: x * (x > x.mean(0)), "computed choices"),
    ],
)
def test_a_path_between_samples_that_was_held_is_named(prepare, held):
    layer = nn.Linear(4, 3)
    found = claims(Model(lambda x: layer(prepare(x)), layer), torch.randn(8, 4))
    assert found == ["samples independent", "all inputs used", f"with {held} held fixed"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32])
def test_an_input_of_one_unsigned_number_for_each_sample(dtype):
    layer = nn.Linear(1, 3)
    found = claims(Model(lambda x: layer(x.float()[:, None]), layer), torch.arange(8).to(dtype))
    assert found == ["samples independent", "all inputs used"]


def test_a_graph_whose_first_node_has_no_edge():
    layer = nn.Linear(4, 3)
    model = Model(lambda x, edges: layer(x.index_add(0, edges[1], x[edges[0]])), layer)
    assert claims(model, torch.randn(20, 4), torch.randint(1, 20, (2, 50))) == ["all inputs used"]


@pytest.mark.parametrize("by_real_length", [False, True])
def test_a_masked_mean_ignores_the_padding_only_if_it_divides_by_the_real_length(by_real_length):
    embed, real = nn.Embedding(20, 3), torch.arange(7) < torch.tensor([7, 3, 5, 2])[:, None]

    def body(tokens, real):
        masked = embed(tokens) * real[..., None]
        return masked.sum(1) / real.sum(1, keepdim=True) if by_real_length else masked.mean(1)

    found = claims(Model(body, embed), torch.randint(1, 20, (4, 7)) * real, real)
    assert ("padding ignored" in found) == by_real_length


def test_an_unread_entry_of_a_dict():
    layer, batch = nn.Linear(4, 3), {"x": torch.randn(8, 4), "more": torch.randn(8, 4)}
    assert claims(Model(lambda batch: layer(batch["x"]), layer), batch) == ["samples independent"]


def test_a_long_sequence_says_how_many_positions_were_tried():
    gru, embed, text = (
        nn.GRU(4, 30, batch_first=True),
        nn.Embedding(30, 4),
        torch.randint(30, (8, 41)),
    )
    model = Model(lambda tokens: gru(embed(tokens))[0], gru, embed)
    found = claims(model, text[:, :-1], target=text[:, 1:])
    assert found[1::2] == ["causal", "causal as tried at 8 of 40 positions"]


def test_an_axis_that_only_the_model_chose():
    gru = nn.GRU(4, 3)
    found = claims(Model(lambda x: gru(x)[0], gru), torch.randn(8, 5, 4))
    assert found == ["samples independent", "all inputs used", "with samples on axis 1"]


def test_a_lazy_layer_is_replayed_once_it_has_weights():
    model = nn.Sequential(nn.Linear(4, 3), nn.LazyBatchNorm1d())
    assert "samples independent" in claims(model, torch.randn(8, 4))


def test_a_named_tuple_of_operands():
    layer, pair = nn.Linear(4, 3), namedtuple("Pair", "left right")
    model = Model(lambda x: layer(torch.cat(pair(x, x.tanh()), 1)), layer)
    assert "samples independent" in claims(model, torch.randn(8, 2))


def test_the_inputs_of_precomputed_features_are_not_kept(monkeypatch):
    monkeypatch.setattr(recording, "_SPARE_BYTES", 3 * 8 * 64 * 4)
    monkeypatch.setattr(recording, "_MOST_BYTES", 10 * 8 * 64 * 4)
    frozen, head = nn.Linear(64, 4).requires_grad_(False), nn.Linear(4, 3)
    with gradlab.watch() as trace:
        features = [frozen(torch.randn(8, 64)) for _ in range(50)]
        F.cross_entropy(head(features[0]), torch.randint(3, (8,))).backward()
    assert [replay.problem for replay in trace._record.replays] == [""]
