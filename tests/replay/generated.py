"""Random sequence models, some of whose layers look ahead, at the padding or at other samples."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

WORDS, WIDTH = 30, 8
LOCAL = ["linear", "norm", "gate", "in place"]
OVER_TIME = ["attention", "causal", "one ahead", "conv", "left conv", "gru", "both ways", "cumsum"]
OVER_SAMPLES = ["time first", "softmax", "view"]
WITH_STATE = ["dropout", "batch norm", "noise", "own generator", "counter", "max norm"]


def specs(kinds):
    return st.fixed_dictionaries(
        {
            "layers": st.lists(st.sampled_from(kinds), min_size=1, max_size=3),
            "count": st.integers(3, 5),
            "length": st.sampled_from([7, 9, 11]),
            "padded": st.booleans(),
            "seed": st.integers(0, 1000),
        }
    )


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear = kind, nn.Linear(WIDTH, WIDTH)
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, 3), nn.BatchNorm1d(WIDTH)
        both, first = kind == "both ways", kind != "time first"
        self.gru = nn.GRU(WIDTH, WIDTH // (1 + both), batch_first=first, bidirectional=both)
        self.places = nn.Embedding(16, WIDTH, max_norm=1.0)
        self.generator = torch.Generator().manual_seed(1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        count, length, _ = x.shape
        match self.kind:
            case "linear":
                return self.linear(x).tanh()
            case "norm":
                return F.layer_norm(x, [WIDTH])
            case "gate":
                return x * self.linear(x).softmax(-1)
            case "in place":
                return self.linear(x).mul_(2).tanh_()
            case "attention" | "causal" | "one ahead":
                ahead = {"attention": length, "causal": 0, "one ahead": 1}[self.kind]
                visible = torch.ones(length, length, dtype=torch.bool).tril(ahead)
                return F.scaled_dot_product_attention(self.linear(x) / 4, x, x, visible)
            case "conv" | "left conv":
                return self.conv(F.pad(x.mT, (1, 1) if self.kind == "conv" else (2, 0))).mT
            case "gru" | "both ways" | "time first":
                return self.gru(x)[0]
            case "cumsum":
                return x.cumsum(1) / length
            case "softmax":
                return self.linear(x).softmax(0)
            case "view":
                return x.reshape(length, count, WIDTH).transpose(0, 1)
            case "dropout":
                return F.dropout(x, 0.3)
            case "batch norm":
                return self.norm(x.mT).mT
            case "noise":
                return torch.bernoulli(x.detach().sigmoid()) + torch.randn_like(x)
            case "own generator":
                return torch.bernoulli(x.detach().sigmoid(), generator=self.generator)
            case "counter":
                return x / self.calls.add_(1)
            case "max norm":
                return self.places(torch.arange(length)) * x


class Model(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(map(Layer, spec["layers"]))

    def forward(self, tokens):
        return self.from_embeddings(self.embed(tokens))

    def from_embeddings(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def batch(spec):
    """Inputs and their next tokens. Token 0 is padding, of which the first row has none."""
    tokens = torch.randint(1, WORDS, (spec["count"], spec["length"] + 1))
    if spec["padded"]:
        for row in range(1, spec["count"]):
            tokens[row, -2 - row :] = 0
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0)
