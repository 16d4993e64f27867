"""Small sequence models and their data, for the rules that judge a replay."""

import torch
import torch.nn.functional as F
from harness import sgd, update
from torch import nn

WORDS, WIDTH = 40, 16


class Net(nn.Module):
    """An embedding, the given body and layers, and a head."""

    def __init__(self, body, *layers, outputs=WORDS, features=WIDTH):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(features, outputs)
        self.body, self.layers = body, nn.ModuleList(layers)

    def forward(self, tokens, *others):
        return self.head(self.body(self.embed(tokens), *others))


def texts(count=6, length=9):
    return torch.randint(1, WORDS, (count, length))


def padded_texts():
    """Tokens, and where they are padding."""
    padded = torch.arange(9) >= torch.tensor([9, 4, 6, 3, 8, 5])[:, None]
    return texts().masked_fill(padded, 0), padded


def fit(model, loss, steps=3):
    optimizer = sgd(model)
    for _ in range(steps):
        update(optimizer, loss())


def classify(model, inputs=lambda: [texts()]):
    fit(model, lambda: F.cross_entropy(model(*inputs()), torch.tensor([0, 1, 1, 0, 1, 0])))


def predict_the_next_token(model):
    def loss():
        tokens = texts()
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    fit(model, loss)


def attention():
    return nn.MultiheadAttention(WIDTH, 2, batch_first=True)
