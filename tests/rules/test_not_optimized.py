"""A parameter that gets gradients, and that nothing updates."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, observe, sgd, update
from torch import nn

import gradlab
from gradlab._analysis.inputs import left_over
from gradlab._analysis.vitals import vitals

RULE = "not-optimized"


@broken(RULE)
def test_learnable_criterion_left_out():
    class CenterLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.centers = nn.Parameter(torch.randn(2, 3))

        def forward(self, features, labels):
            return F.mse_loss(features, self.centers[labels])

    model, criterion = mlp(4, 3), CenterLoss()
    optimizer = torch.optim.Adam(model.parameters())  # blame
    for x, _ in batches():
        update(optimizer, criterion(model(x), (x[:, 0] > 0).long()))


@broken(RULE)
def test_groups_by_name_miss_the_biases():
    model = mlp()
    decay = [p for name, p in model.named_parameters() if name.endswith("weight")]
    plain = [p for name, p in model.named_parameters() if name.endswith("biases")]  # blame
    groups = [{"params": decay}, {"params": plain, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups)  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_unfrozen_without_telling_the_optimizer():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)  # blame
    for step, (x, y) in enumerate(batches(12)):
        if step == 3:
            model[0].requires_grad_(True)  # blame
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_second_optimizer_never_steps():
    encoder, decoder = mlp(4, 2), mlp(2, 4)
    encoder_optimizer = torch.optim.Adam(encoder.parameters())
    decoder_optimizer = torch.optim.Adam(decoder.parameters())  # blame
    for x, _ in batches():
        loss = F.mse_loss(decoder(encoder(x)), x)
        loss.backward()  # blame
        encoder_optimizer.step()  # blame
        encoder_optimizer.zero_grad()
        decoder_optimizer.zero_grad()  # blame


@broken(RULE)
def test_handwritten_update_rebinds_the_name():
    model = mlp()  # blame
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x), y).backward()  # blame
        with torch.no_grad():
            for parameter in model.parameters():
                parameter = parameter - 0.1 * parameter.grad  # blame


@healthy
def test_handwritten_momentum_through_data():
    model = mlp()
    velocity = {p: torch.zeros_like(p) for p in model.parameters()}
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        for p, v in velocity.items():
            p.data = p.data - 0.05 * v.mul_(0.9).add_(p.grad)
            p.grad.data.zero_()


@healthy
def test_saliency_of_the_inputs():
    model = mlp()
    optimizer = sgd(model)
    saliency = []
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x.requires_grad_()), y))
        saliency.append(x.grad.abs().mean(0))


@healthy
def test_group_added_later():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model[2])
    for step, (x, y) in enumerate(batches()):
        if step == 3:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters()})
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_optimizer_holds_the_original_of_a_copy():
    template = mlp()
    optimizer = torch.optim.Adam(template.parameters())  # blame
    model = copy.deepcopy(template)  # blame
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


@broken(RULE)
def test_model_is_built_again_under_the_same_name():
    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))

    model = build()
    optimizer = torch.optim.Adam(model.parameters())  # blame
    model(torch.ones(4))
    model = build()  # blame
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()


@broken("not-optimized")
def test_layer_built_in_forward():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(4, 3)

        def forward(self, x):
            return nn.Linear(3, 1)(self.body(x))  # blame

    model = Net()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_a_final_evaluation_does_not_make_it_a_note():
    model = mlp()
    optimizer = torch.optim.SGD(model[2].parameters())  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
    with torch.no_grad():
        model.eval()(x)


def hand_over(model, masters):
    for master, working in zip(masters, model.parameters(), strict=True):
        master.grad = working.grad.float()


@broken(RULE)
def test_master_weights_are_never_copied_back():
    model = mlp().bfloat16()
    masters = [nn.Parameter(p.detach().float()) for p in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x.bfloat16()), y.bfloat16()).backward()
        hand_over(model, masters)
        optimizer.step()  # blame


@broken(RULE)
def test_flat_master_is_never_copied_back():
    model = mlp()
    master = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
    optimizer = torch.optim.Adam([master])
    for x, y in batches():
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        master.grad = torch.cat([p.grad.flatten() for p in model.parameters()])
        optimizer.step()  # blame


@healthy
def test_worker_is_refreshed_now_and_again():
    shared = mlp()
    worker, optimizer = copy.deepcopy(shared), sgd(shared)
    for step, (x, y) in enumerate(batches(50)):
        if step % 30 == 29:
            worker.load_state_dict(shared.state_dict())
        worker.zero_grad()
        F.mse_loss(worker(x), y).backward()
        hand_over(worker, shared.parameters())
        optimizer.step()


@healthy
def test_other_models_are_probed_before_and_after_the_training():
    def probe(model):
        for x, y in batches(4):
            F.mse_loss(model(x), y).backward()

    before, model, after = mlp(), mlp(), mlp()
    probe(before)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
    probe(after)


def fit(model, optimizer):
    for x, _ in batches():
        model.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()


@broken(RULE, says="build `optimizer` again")
def test_trained_model_is_made_again():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # blame
    fit(model, optimizer)
    fit(mlp(), optimizer)


@broken(RULE, says="build `optimizer` again")
def test_trained_model_is_made_again_with_other_layers():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # blame
    fit(model, optimizer)
    fit(nn.Linear(4, 3, bias=False), optimizer)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("made_in_the_watch", [False, True])
def test_optimizer_is_older_than_the_watch_and_its_model(outputs, made_in_the_watch):
    earlier = mlp()
    optimizer = sgd(earlier)
    fit(earlier, optimizer)
    model = mlp(4, outputs)
    with gradlab.watch() as trace:
        model = mlp(4, outputs) if made_in_the_watch else model
        fit(model, optimizer)
    (finding,) = trace.findings()
    assert finding.rule == RULE and "build `optimizer` again" in finding.help


@healthy
def test_model_and_optimizer_are_both_made_again():
    for outputs in (1, 3):
        model = mlp(4, outputs)
        fit(model, sgd(model))


@broken(RULE, says="ModuleList")
def test_plain_list_in_a_run_of_one_step():
    class Blend(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(4, 1)
            self.parts = [nn.Linear(4, 1) for _ in range(2)]  # blame

        def forward(self, x):
            return self.gate(x) * sum(part(x) for part in self.parts)

    model = Blend()
    update(sgd(model), model(torch.randn(10, 4)).square().mean())


@broken(RULE, says="leaves out `head`")
def test_head_left_out_in_a_run_of_two_steps():
    body, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = torch.optim.Adam(body.parameters())  # blame
    for x, y in batches(2):
        update(optimizer, F.mse_loss(head(body(x)), y))


@broken(RULE, says="built before")
def test_head_replaced_in_a_run_of_one_step():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())  # blame
    model[2] = nn.Linear(6, 3)
    update(optimizer, model(torch.randn(10, 4)).square().mean())


def test_one_watched_step_of_a_longer_run_is_not_judged():
    generator, critic = mlp(4, 4), mlp()
    optimizer, _the_generators = sgd(critic), sgd(generator)
    with gradlab.watch() as trace:
        update(optimizer, critic(generator(torch.randn(10, 4))).mean())
    assert not trace.findings()


@healthy
def test_one_step_with_an_input_that_requires_grad():
    model, x = mlp(), torch.randn(2, 4, requires_grad=True)
    update(sgd(model), model(x).square().mean())


@healthy
def test_few_collocation_points_that_were_cast():
    x = torch.rand(16, 1, dtype=torch.float64, requires_grad=True).float()
    net = mlp(1, 1)
    optimizer = sgd(net)
    for _ in range(6):
        (slope,) = torch.autograd.grad((height := net(x)).sum(), x, create_graph=True)
        update(optimizer, F.mse_loss(slope, height))


@healthy
def test_boundary_points_that_are_joined_and_never_differentiated():
    x, t = torch.rand(4, 1, requires_grad=True), torch.zeros(4, 1, requires_grad=True)
    net = mlp(2, 1)
    optimizer = sgd(net)
    for _ in range(6):
        update(optimizer, net(torch.cat([2 * x - 1, t], 1)).square().mean())


@healthy
def test_one_small_batch_that_requires_grad():
    model, x = mlp(), torch.randn(2, 4, requires_grad=True)
    optimizer = sgd(model)
    for _ in range(6):
        update(optimizer, model(x).square().mean())


@broken(RULE, says="leaves out `scale`")
def test_small_coefficient_on_the_inputs_is_left_out():
    model, scale = mlp(), torch.ones(4, requires_grad=True)
    optimizer = torch.optim.Adam(model.parameters())  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x * scale), y))


@broken(RULE)
def test_actors_optimizer_holds_the_target_that_follows_it():
    actor, target, critic = mlp(), mlp(), mlp(5)
    acting, judging = torch.optim.SGD(target.parameters(), 0.1), sgd(critic)  # blame
    for x, y in batches():
        update(judging, F.mse_loss(critic(torch.cat([x, y], 1)), y.tanh()))
        update(acting, -critic(torch.cat([x, actor(x)], 1)).mean())
        for old, new in zip(target.parameters(), actor.parameters(), strict=True):
            old.data.copy_(0.9 * old.data + 0.1 * new.data)


@healthy
def test_a_frozen_weight_is_rewrapped_in_each_pass():
    base, adapter = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
    optimizer = sgd(adapter)
    for x, y in batches():
        hidden = adapter(x)
        update(optimizer, F.mse_loss((hidden @ nn.Parameter(base.weight.T)).sum(1, True), y))


@broken(RULE, says="holds only parameters that get no gradient")
def test_optimizer_of_the_target_network():
    critic, target = mlp(), mlp()
    optimizer = torch.optim.Adam(target.parameters())  # blame
    for x, y in batches():
        with torch.no_grad():
            goal = y + target(x)
        update(optimizer, F.mse_loss(critic(x), goal))


def loaded_from(model):
    other = mlp()
    other.load_state_dict(model.state_dict())
    return other


def severities(predict, optimizer, *, stopped):
    with contextlib.suppress(KeyboardInterrupt), gradlab.watch() as trace:
        for x, y in batches():
            update(optimizer, F.mse_loss(predict(x), y))
        if stopped:
            raise KeyboardInterrupt
    return [finding.severity for finding in trace.findings() if finding.rule == RULE]


@pytest.mark.parametrize(
    ("make", "stopped", "severity"),
    [
        (copy.deepcopy, True, "note"),
        (loaded_from, True, "note"),
        (copy.deepcopy, False, "warning"),
        (lambda model: mlp(), True, "warning"),
    ],
)
def test_only_a_copy_in_a_stopped_run_may_await_its_refresh(make, stopped, severity):
    model = mlp()
    other = make(model)
    found = severities(lambda x: model(x) - 0.9 * other(x), sgd(model), stopped=stopped)
    assert found == [severity]


def test_equal_constants_are_no_copy():
    model = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 1))
    assert severities(model, sgd(model[0], model[2]), stopped=True) == ["warning"]


def test_a_layer_that_is_gone_after_each_pass_is_named_for_its_class():
    def form():
        model = mlp()
        optimizer = sgd(model)
        for x, y in batches():
            update(optimizer, F.mse_loss(nn.Sequential(nn.Linear(1, 1))(model(x)), y))

    outcome = observe(form)
    (finding,) = outcome.faults
    names = [outcome.record.params[param].name for param in finding.params]
    assert names == ["Sequential.0.weight", "Sequential.0.bias"]


@pytest.mark.parametrize("width", [4, 16, 17, 300])
@pytest.mark.parametrize(
    ("shape", "predict", "expected"),
    [
        (lambda n: (n,), lambda model, x, gain: model(x) * gain, ["warning"]),
        (lambda n: (1, n), lambda model, x, shift: model(x) + shift.exp(), ["warning"]),
        (lambda n: (n, 2), lambda model, x, matrix: model(x) @ matrix, ["warning"]),
        (lambda n: (10, n), lambda model, x, target: model(x) - target, ["note"]),
        (lambda n: (n, 4), lambda model, x, inputs: model(2 * inputs), []),
        (lambda n: (n, 8), lambda model, x, inputs: model(F.avg_pool1d(inputs, 2)), []),
        (lambda n: (n, 4), lambda model, x, inputs: model(inputs + x[:, None]), ["note"]),
    ],
    ids=["gain", "shift", "matrix", "target", "input", "pooled input", "noisy copies"],
)
def test_a_plain_tensor_is_judged_by_its_use_and_not_by_its_size(shape, predict, expected, width):
    def form():
        model, tensor = mlp(4, width), torch.randn(shape(width), requires_grad=True)
        optimizer = sgd(model, lr=1e-3)
        for x, _ in batches():
            update(optimizer, predict(model, x, tensor).square().mean())

    outcome = observe(form)
    assert RULE in outcome.checked
    assert [(f.rule, f.severity) for f in outcome.findings] == [(RULE, s) for s in expected]


def short_cell(model, optimizer, steps, cleared=None):
    """Watches a few steps of a model and an optimizer that are older than the watch."""

    def cell():
        for x, y in batches(steps):
            (cleared or optimizer).zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

    return observe(cell)


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("clears", ["optimizer", "model"])
@pytest.mark.parametrize("part", ["model", "model.2"])
def test_what_was_replaced_before_a_short_cell_is_one_finding(part, clears, steps):
    model = mlp()
    optimizer = sgd(model)
    update(optimizer, model(torch.randn(10, 4)).sum())
    if part == "model":
        model = mlp()
    else:
        model[2] = nn.Linear(6, 1)
    outcome = short_cell(model, optimizer, steps, model if clears == "model" else None)
    assert [(f.rule, f.severity) for f in outcome.findings] == [(RULE, "warning")], repr(outcome)
    assert f"gradients reach `{part}`," in outcome.text(RULE)
    assert "build `optimizer` again" in outcome.text(RULE)
    assert "tensor#" not in outcome.text(RULE)
    trained = sum(group.tensors for group in vitals(outcome.record).trains)
    assert trained == (0 if part == "model" else 2)


def test_a_head_that_is_replaced_in_the_cell_is_one_finding():
    model = mlp()
    optimizer = sgd(model)

    def cell():
        model[2] = nn.Linear(6, 3)
        for x, y in batches(4, outputs=3):
            update(optimizer, F.mse_loss(model(x), y))

    outcome = observe(cell)
    assert [f.rule for f in outcome.findings] == [RULE]
    assert "again" in outcome.text(RULE) and "tensor#" not in outcome.text(RULE)


def test_an_unused_scalar_is_not_taken_for_a_replaced_head():
    model, scale = mlp(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model[0].parameters(), scale], 0.05)
    assert {f.rule for f in short_cell(model, optimizer, 4).faults} == {RULE, "no-gradient"}


@pytest.mark.parametrize("steps", [1, 2])
def test_a_short_cell_with_master_weights_has_no_old_optimizer(steps):
    model = mlp()
    masters = [nn.Parameter(weight.detach().double()) for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.05)

    def cell():
        for x, y in batches(steps):
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for master, weight in zip(masters, model.parameters(), strict=True):
                master.grad = weight.grad.double()
            optimizer.step()
            for master, weight in zip(masters, model.parameters(), strict=True):
                weight.data.copy_(master.data)

    outcome = observe(cell)
    assert not outcome.findings
    assert not left_over(outcome.record)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_network_that_only_shapes_its_input_is_told_to_freeze(kind, training):
    def form():
        canvas, reference = kind(torch.rand(1, 4)), torch.rand(1, 4)
        optimizer = torch.optim.Adam([canvas], 0.02)
        features = mlp(4, 3).train(training)
        for _ in range(6):
            update(optimizer, F.mse_loss(features(canvas), features(reference)))

    (finding,) = observe(form).findings
    assert (finding.rule, finding.severity) == (RULE, "note")
    assert finding.help.startswith("freeze `features`")


@broken(RULE, says="add it to an optimizer")
def test_a_second_model_that_is_newer_than_the_optimizer_was_left_out():
    body = mlp(4, 3)
    optimizer = torch.optim.SGD(body.parameters(), 0.05)  # blame
    head = nn.Linear(3, 1)
    for x, y in batches():
        update(optimizer, F.mse_loss(head(body(x)), y))


@broken(RULE)
def test_an_optimizer_of_only_a_loss_weight_leaves_the_model_out():
    model, log_scale = mlp(), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([log_scale], 0.05)  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y) * (-log_scale).exp() + log_scale)


@broken(RULE)
def test_a_second_optimizer_that_was_built_on_the_first_model():
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    first = torch.optim.SGD(body.parameters(), lr=0.05)
    second = torch.optim.SGD(body.parameters(), lr=0.05)  # blame
    for x, y in batches():
        first.zero_grad(), second.zero_grad()
        F.mse_loss(head(body(x)), y).backward()
        first.step(), second.step()


@broken(RULE)
def test_an_actor_that_never_steps_is_one_finding():
    actor, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    for_actor = torch.optim.SGD(actor.parameters(), lr=0.05)
    for_critic = sgd(critic)
    for x, y in batches():
        update(for_critic, F.mse_loss(critic(x), y))
        for_actor.zero_grad()
        critic(actor(x)).mean().backward()  # blame


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.inner = nn.Parameter(torch.ones(4)), nn.Linear(4, 4)

    def forward(self, x):
        return self.inner(x) * self.gain


@broken(RULE)
def test_blocks_of_the_users_own_in_a_plain_list_are_marked_at_the_list():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = [Block() for _ in range(2)]  # blame
            self.head = nn.Linear(4, 1)

        def forward(self, x):
            return self.head(sum(block(x) for block in self.blocks))

    model = Net()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE, says="ModuleList")
def test_a_container_that_is_filled_on_several_lines_is_one_finding_at_the_container():
    class Net(nn.Module):
        stages = None

        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 1)
            self.stages: dict = {"early": [], "late": []}  # blame
            self.stages["early"].append(nn.Sequential(Block(), nn.Tanh()))
            self.stages["late"].append(nn.Linear(4, 4))

        def forward(self, x):
            return self.head(self.stages["late"][0](self.stages["early"][0](x)))

    model = Net()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE, says="ModuleList")
def test_a_container_that_either_of_two_lines_may_have_made_is_not_guessed():
    class Net(nn.Module):
        def __init__(self, registered):
            super().__init__()
            self.head = nn.Linear(4, 1)
            if registered:
                self.blocks = nn.ModuleList()
            else:
                self.blocks = []
            self.blocks.append(Block())  # blame

        def forward(self, x):
            return self.head(self.blocks[0](x))

    model = Net(registered=False)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE, says="ModuleList")
def test_a_list_put_in_from_outside_is_not_blamed_on_the_constructor():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.blocks = nn.Linear(4, 1), nn.ModuleList()

        def forward(self, x):
            return self.head(self.blocks[0](x))

    model = Net()
    del model.blocks
    model.blocks = [Block()]  # blame
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE, says="still holds the earlier")
def test_each_client_copies_the_model_after_building_its_optimizer():
    server = mlp()
    for _ in range(3):
        model = copy.deepcopy(server)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # blame
        model = copy.deepcopy(model)
        for x, y in batches(4):
            update(optimizer, F.mse_loss(model(x), y))


@broken(RULE, says="goes through `slow`")
def test_the_loss_runs_the_target_network_in_place_of_the_trained_one():
    actor = Block()
    slow, optimizer = copy.deepcopy(actor), sgd(actor)
    for x, y in batches():
        played = torch.tensor(actor(x).detach().numpy())
        action = slow(x)  # blame
        update(optimizer, (action - played - y).square().mean())
        with torch.no_grad():
            for old, new in zip(slow.parameters(), actor.parameters(), strict=True):
                old.lerp_(new, 0.1)
