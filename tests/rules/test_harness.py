"""The harness fails a test that proves nothing."""

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update, without_note
from torch import nn

RULE = "stale-gradient"


def only_a_forward_pass():
    mlp()(torch.ones(4))


@pytest.mark.parametrize("decorate", [healthy, without_note("symmetric-init")])
@pytest.mark.parametrize("form", [lambda: None, only_a_forward_pass])
def test_a_form_in_which_nothing_is_checked_is_not_healthy(decorate, form):
    with pytest.raises(AssertionError, match="nothing was checked"):
        decorate(form)()


def test_a_form_in_which_only_other_rules_are_checked_is_not_healthy():
    @healthy
    def one_step():
        model = mlp()
        update(sgd(model), model(torch.ones(4)).sum())

    with pytest.raises(AssertionError, match="stale-gradient was not checked"):
        one_step()


def test_a_note_on_another_line_is_not_accepted():
    @broken("symmetric-init")
    def form():
        model = mlp()
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.2)
        optimizer = sgd(model)  # blame
        for x, y in batches():
            update(optimizer, F.mse_loss(model(x), y))

    with pytest.raises(AssertionError, match="blamed"):
        form()
