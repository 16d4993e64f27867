import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import broken, mlp, observe, without_note
from sequences import Net, classify, fit, padded_texts, texts
from torch import nn

RULE = "input-ignored"
quiet = without_note(RULE)


class Model(nn.Module):
    def __init__(self, body, *layers):
        super().__init__()
        self.body, self.layers = body, nn.ModuleList(layers)

    def forward(self, x, condition=None):
        return self.body(x, condition)


def error(prediction):
    return F.mse_loss(prediction, torch.randn(10, 1))


def rows(width=4):
    return torch.randn(10, width)


@broken(RULE, says="`condition` has no effect")
def test_result_with_the_condition_is_dropped():
    net = mlp()

    def body(x, condition):
        x.add(condition)  # blame
        return net(x)

    model = Model(body, net)
    fit(model, lambda: error(model(rows(), rows())))


@broken(RULE, says="bit for bit the same")
def test_condition_is_multiplied_by_zero():
    net = mlp()
    model = Model(lambda x, condition: net(x + 1 // 2 * condition), net)
    fit(model, lambda: error(model(rows(), rows())))  # blame


@broken(RULE, says="4-5 along axis 1")
def test_slices_stop_short_of_the_last_features():
    net = mlp()
    model = Model(lambda x, _: net(x[:, :4]), net)  # blame
    fit(model, lambda: error(model(rows(6))))


@broken(RULE, says="`x[1]` and `x[2]` have no effect")
def test_every_table_looks_up_the_first_feature():
    tables, head = [nn.Embedding(9, 4) for _ in range(3)], mlp()
    model = Model(lambda x, _: head(sum(table(x[0]) for table in tables)), *tables, head)  # blame
    fit(model, lambda: error(model([torch.randint(9, (10,)) for _ in tables])))


@broken(RULE)
def test_mask_is_never_passed_on():
    model = Net(lambda x, padded: x[:, 0], outputs=2)
    fit(model, lambda: model(texts(), padded_texts()[1]).square().mean())  # blame


@quiet
def test_condition_is_dropped_in_the_first_step():
    net, steps = mlp(), itertools.count()
    model = Model(lambda x, condition: net(x + condition * (next(steps) % 2)), net)
    fit(model, lambda: error(model(rows(), rows())))


@quiet
def test_condition_goes_through_a_layer_that_starts_at_zero():
    net, gate = mlp(), nn.Linear(4, 4)
    nn.init.zeros_(gate.weight)
    model = Model(lambda x, condition: net(x + gate(condition)), net, gate)
    fit(model, lambda: error(model(rows(), rows())), steps=1)


@quiet
def test_mask_that_hides_nothing():
    classify(Net(lambda x, mask: x.mean(1), outputs=2), lambda: [texts(), torch.ones(6, 9)])


@broken(RULE, says="`x[1]` has no effect")
def test_one_of_several_tables_looks_up_its_neighbours_feature():
    tables, head = [nn.Embedding(9, 4) for _ in range(3)], mlp()

    def body(x, _):
        h = tables[0](x[0])
        h = h + tables[1](x[2])  # blame
        return head(h + tables[2](x[2]))

    model = Model(body, *tables, head)
    fit(model, lambda: error(model([torch.randint(9, (10,)) for _ in tables])))


@broken(RULE, says="the last to get it")
def test_inner_module_does_not_read_what_it_is_handed():
    class Inner(nn.Linear):
        def forward(self, x, condition):
            return F.linear(x, self.weight, self.bias)  # blame

    inner = Inner(4, 1)
    model = Model(inner)
    fit(model, lambda: error(model(rows(), rows())))


@pytest.mark.parametrize("way", ["python", "script"])
def test_input_that_is_first_read_out_of_sight_is_unknown(way):
    net = mlp()
    scripted = torch.jit.CompilationUnit("def halve(x):\n    return x / 2\n").halve
    halve = scripted if way == "script" else lambda x: torch.tensor(x.tolist()) / 2
    model = Model(lambda x, condition: net(halve(condition) + x), net)
    outcome = observe(lambda: fit(model, lambda: error(model(rows(), rows()))))
    assert RULE not in outcome.checked and not outcome.findings
