import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, mlp, noted, observe, sgd, update, without_note

from gradlab._diagnosis.selection import judge

RULE = "loss-unused"


def slope_of(model, x):
    return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]


@broken(RULE)
def test_penalty_that_begins_late():
    model = mlp()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(115)):
        if step >= 100:
            slope_of(model, x).square().mean()  # blame
        update(optimizer, F.mse_loss(model(x), y))


@noted(RULE)
def test_second_task_is_only_printed():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        other = F.l1_loss(model(-x), y)  # blame
        update(optimizer, F.mse_loss(model(x), y))
        other.item()


@noted(RULE)
def test_term_that_nothing_reads():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)
        0.1 * output.abs().mean()  # blame
        update(optimizer, F.mse_loss(output, y))


@without_note(RULE)
def test_metrics_and_a_validation_in_every_step():
    model, log = mlp(), []
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)
        update(optimizer, F.mse_loss(output, y))
        size = sum(weight.norm() for weight in model.parameters())
        log += [f"{F.l1_loss(output, y):.3f}", repr(size), model(x).mean().item()]
        log.append(F.mse_loss(model(-x), y).sqrt().item())


@without_note(RULE)
def test_penalty_after_a_warm_up_and_every_other_step():
    model = mlp()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(12)):
        loss, penalty = F.mse_loss(model(x), y), slope_of(model, x).square().mean()
        update(optimizer, loss + penalty if step > 5 and step % 2 else loss)


def head_left_out():
    body, head, extra = mlp(4, 4), mlp(), mlp()
    optimizer = sgd(body, head, extra)
    for x, y in batches():
        F.l1_loss(extra(body(x)), y)
        update(optimizer, F.mse_loss(head(body(x)), y))


def value_added_without_its_graph():
    model, extra = mlp(), mlp()
    optimizer = sgd(model, extra)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y) + F.l1_loss(extra(x), y).item())


@pytest.mark.parametrize(
    ("form", "released"),
    [(head_left_out, "no-gradient"), (value_added_without_its_graph, "graph-cut")],
)
def test_a_released_finding_keeps_its_name(form, released):
    outcome = observe(form)
    assert [finding.rule for finding in outcome.findings] == [released]
    assert [finding.rule for finding in judge(outcome.record, (released,)).findings] == [released]
    silenced = judge(outcome.record, (RULE,))
    assert not silenced.findings and [finding.rule for finding in silenced.silenced] == [released]


@without_note(RULE)
def test_a_solvers_time_that_the_dynamics_ignore():
    model = mlp(4, 4)
    optimizer = sgd(model)
    for x, _ in batches():
        dt = 0.1 / model(x).norm()
        time = 0.5 + dt  # noqa: F841
        update(optimizer, (x + dt * model(x)).square().mean())


@noted(RULE)
def test_a_forgotten_loss_of_a_scalar_parameter():
    model, log_alpha = mlp(), torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([*model.parameters(), log_alpha], 0.05)
    for x, y in batches():
        prior = log_alpha**2  # noqa: F841  # blame
        update(optimizer, F.mse_loss(log_alpha.exp() * model(x), y))


@noted(RULE)
def test_the_total_is_logged_and_its_first_term_is_trained():
    optimizer = sgd(model := mlp())
    for x, y in batches():
        error = F.mse_loss(output := model(x), y)
        total = error + 0.1 * output.abs().mean()  # blame
        update(optimizer, error)
        total.item()


@noted(RULE)
def test_the_loss_of_one_column_is_only_logged():
    optimizer = sgd(model := mlp(outputs=2))
    for x, y in batches(outputs=2):
        output = model(x)
        F.l1_loss(output[:, 1], y[:, 1]).item()  # blame
        update(optimizer, F.mse_loss(output[:, 0], y[:, 0]))


@without_note(RULE)
def test_a_metric_of_one_of_the_columns_that_train():
    optimizer = sgd(model := mlp(outputs=2))
    for x, y in batches(outputs=2):
        output = model(x)
        F.l1_loss(output[:, 1], y[:, 1]).item()
        update(optimizer, F.mse_loss(output[:, 0], y[:, 0]) + F.mse_loss(output[:, 1], y[:, 1]))


@noted(RULE)
def test_one_of_the_terms_that_a_call_returns_is_only_logged():
    def terms(output, y):
        return F.mse_loss(output, y), output.abs().sum()

    model, log = mlp(), []
    optimizer = sgd(model)
    for x, y in batches():
        fit, size = terms(model(x), y)
        loss = fit / 2  # blame
        update(optimizer, loss)
        log.append(size.item())
