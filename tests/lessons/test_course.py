"""The course's checker and playground."""

import itertools
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch.nn.functional import mse_loss


@pytest.fixture
def course(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "notebooks")
    return import_module("course")


def test_a_blank_is_not_marked_wrong(course):
    for number, answer in (("1.1", ...), ("3.1", {"a": ...}), ("2.3", lambda *_: ...)):
        assert course.check(number, answer).text.startswith("Your turn.")
    with pytest.raises(LookupError, match="no exercise"):
        course.check("99.1", 0)


def test_an_answers_text_stays_text_and_checking_keeps_the_random_state(course):
    def answer(*_):
        raise ValueError("<img src=x>")

    state = torch.get_rng_state()
    verdict = course.check("4.1", answer)
    assert "<img src=x>" in verdict.text and "<img" not in verdict.html
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("backward", ["loss1", "loss2", "sum", "twice", "retain"])
def test_the_playground_shows_plain_torchs_gradients(course, backward):
    view = import_module("course.playground").view
    choices = ["one for both", "one each", "only model's"]
    for detach, optimizers in itertools.product((False, True), choices):
        text = view(detach, backward, optimizers, 0.5, 2.0).text
        if backward == "twice" and not detach:
            assert "RuntimeError: Trying to backward" in text and "error[graph-freed]" in text
            continue
        weight, weight2 = torch.ones(2, requires_grad=True), torch.tensor(2.0, requires_grad=True)
        output, target = weight @ torch.tensor([1.0, 2.0]), torch.tensor(1.0)
        terms = {
            "loss1": 0.5 * mse_loss(output, target),
            "loss2": 2.0 * mse_loss(weight2 * (output.detach() if detach else output), target),
        }
        terms.get(backward, sum(terms.values())).backward()
        for name, grad in (("model", weight.grad), ("model2", weight2.grad)):
            shown = "None" if grad is None else f"{grad.sum():g}"
            moved = grad is not None and (name == "model" or optimizers != "only model's")
            row = f"{name}.weight | None | None | {shown} | {shown} | {'yes' if moved else 'no'}"
            assert re.search(f"^{re.escape(row)}$", text, re.MULTILINE), text


def test_without_widgets_the_playground_leaves_its_view(course, monkeypatch):
    module, displayed = import_module("course.playground"), []
    monkeypatch.setattr(module, "find_spec", lambda name: None)
    monkeypatch.setattr(module, "display", lambda *outputs: displayed.extend(outputs))
    course.playground(detach=True)
    advice, view = displayed
    assert "pip install ipywidgets" in advice.text
    assert "<img" in view.html and "model.weight | None | None | 12 | 12 | yes" in view.text
