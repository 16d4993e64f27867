import math

import pytest
import torch
from torch import nn

import gradlab

FACTORS = {"big": 1e25, "$x^$": 1e-3, "zero": 0.0, "nan": math.nan}


def run(stepped=True):
    layers = {name: nn.Linear(4, 1, bias=False) for name in [*FACTORS, "unused"]}
    optimizer = torch.optim.SGD([layer.weight for layer in layers.values()], lr=0.1)
    with gradlab.watch(**layers) as trace:
        optimizer.zero_grad()
        sum(k * layers[name](torch.ones(4)) for name, k in FACTORS.items()).backward()
        if stepped:
            optimizer.step()
    return trace


def words(axes):
    return [text.get_text() for text in axes.texts]


def test_none_zero_and_non_finite_are_kept_apart():
    figure = run().plot()
    assert [t.get_text() for t in figure.axes[0].get_yticklabels()] == [*FACTORS, "unused"]
    # Each gradient is four copies of its factor, so its norm is twice the factor.
    after = ["2e+25", "0.002", "all zero", "NaN or Inf", "None"]
    assert [words(axes) for axes in figure.axes] == [["None"] * 5] * 2 + [after] * 2
    ends = [bar.get_x() + bar.get_width() for bar in figure.axes[2].patches]
    assert ends == pytest.approx([math.log10(2e25), math.log10(2e-3)])
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_an_unfinished_step_has_no_fourth_check():
    trace = run(stepped=False)
    assert words(trace.plot().axes[3]) == ["not reached"]
    with pytest.raises(LookupError, match="step 5"):
        trace.plot(step=5)


def test_a_layer_joins_its_parameters_and_counts_those_without_gradient():
    whole, half = nn.Linear(1, 1), nn.Linear(1, 1)
    half.bias.requires_grad_(False)
    with gradlab.watch(whole=whole, half=half) as trace:
        x = torch.tensor([0.75])
        (whole(x) + half(x)).backward()
    assert words(trace.plot().axes[2]) == ["1.25", "0.75 (1 of 2 None)"]
