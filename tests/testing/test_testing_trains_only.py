"""`assert_trains_only`, and globs in the other assertions."""

import pytest
import torch
from torch import nn

import gradlab
from gradlab.testing import assert_grad_sums, assert_isolated, assert_reaches, assert_trains_only


def block():
    return nn.ModuleDict({"ln": nn.LayerNorm(4), "fc": nn.Linear(4, 4), "lora_A": nn.Linear(4, 4)})


def train(*trainable, steps=2, head_from=0, lr=0.01, each_step=lambda model: None):
    torch.manual_seed(0)
    model = nn.ModuleDict({"h": nn.ModuleList(block() for _ in range(13)), "head": nn.Linear(4, 1)})
    for name, param in model.named_parameters():
        param.requires_grad_(any(word in name for word in trainable))
    before = {name: param.clone() for name, param in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    with gradlab.watch(model=model) as trace:
        for step in range(steps):
            x = torch.randn(8, 4)
            for layer in model["h"]:
                x = x + layer["fc"](layer["ln"](x)) + 0.1 * layer["lora_A"](x)
            loss = (model["head"](x) if step >= head_from else x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            each_step(model)
    return trace, [n for n, p in model.named_parameters() if not torch.equal(p, before[n])]


def failure(trace, *globs):
    with pytest.raises(AssertionError) as raised:
        assert_trains_only(trace, *globs)
    return str(raised.value)


def test_layer_norms_beside_an_adapter_are_one_line():
    trace, changed = train("lora", "head", "ln")
    assert sum(".ln." in name for name in changed) == 26
    assert_trains_only(trace, "*.lora_*", "head", "model.h.*.ln")
    assert failure(trace, "*.lora_*", "head").splitlines()[2:] == [
        "  changed, but should not: 26 parameters",
        "    model.h.*.ln (26)",
    ]


def test_what_should_change_and_does_not():
    trace, _ = train("lora", "head", head_from=2)
    text = failure(trace, "*.lora_*", "head", "*.1.fc.bias")
    assert "frozen, but should change: 1 parameter\n    model.h.1.fc.bias" in text
    assert "trainable, but did not change: 2 parameters\n    model.head (2)" in text


def test_a_frozen_weight_that_is_written_by_hand_has_changed():
    trace, changed = train("lora", each_step=lambda model: model["head"].bias.data.mul_(0.5))
    assert "head.bias" in changed
    assert "should not: 1 parameter\n    model.head.bias" in failure(trace, "*.lora_*")


def test_an_update_in_one_untraced_step_does_not_pass():
    body, late = nn.Linear(2, 1), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *late.parameters()], lr=0.01)
    with gradlab.watch() as trace:
        for step in range(40):
            optimizer.zero_grad()
            (late if step == 30 else body)(torch.ones(2)).sum().backward()
            optimizer.step()
    assert "was traced in full: 2 parameters\n    late (2)" in failure(trace, "body")


def test_mistakes_in_the_call():
    trace, _ = train("lora")
    with pytest.raises(LookupError, match="no parameter or module is called"):
        assert_trains_only(trace, "*.lora_*", "*.adapter")
    with pytest.raises(ValueError, match="name what should train"):
        assert_trains_only(trace)
    with pytest.raises(TypeError, match="a string of its own"):
        assert_trains_only(trace, ["*.lora_*"])
    assert "nothing was checked" in failure(train("lora", steps=0)[0], "*.lora_*")


def test_the_other_assertions_take_globs_and_brackets_are_plain():
    nets = [nn.Linear(2, 1), nn.Linear(2, 1)]
    with gradlab.watch(**{"nets[0]": nets[0], "nets[1]": nets[1]}) as trace:
        loss = 3 * nets[0](torch.ones(2)).sum()
        loss.backward()
    assert_reaches("loss", "nets[0].*", trace=trace)
    assert_isolated("loss", "*[1]", trace=trace)
    assert_grad_sums(trace, {"*.bias": 3, "nets[1].*": None})
