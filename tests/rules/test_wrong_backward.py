import torch
import torch.nn.functional as F
from harness import batches, broken, mlp, noted, observe, sgd, update, without_note
from torch import nn

RULE = "wrong-backward"


def train_through(layer, steps=4):
    model = nn.Sequential(mlp(4, 4), layer, mlp())
    optimizer = sgd(model)
    for x, y in batches(steps):
        update(optimizer, F.mse_loss(model(x), y))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@broken(RULE)
def test_forward_returns_its_argument():
    class Layer(nn.Module):
        def forward(self, x):
            return x

        @staticmethod
        def backward(grad):  # blame
            return -grad

    train_through(Layer())


@broken(RULE, says="Reverse.apply")
def test_forward_of_a_function_is_called_directly():
    class Layer(nn.Module):
        def forward(self, x):
            return Reverse.forward(None, x)  # blame

    train_through(Layer())


@broken(RULE)
def test_layer_outside_any_model_from_a_late_step_on():
    class Layer(nn.Module):
        def forward(self, x):
            return x * 1.0

        def backward(self, grad):  # blame
            return -grad

    body, head, layer = mlp(4, 4), mlp(), Layer()
    optimizer = sgd(body, head)
    for step, (x, y) in enumerate(batches(115)):
        update(optimizer, F.mse_loss(head(layer(body(x)) if step >= 100 else body(x)), y))


@noted(RULE)
def test_activation_with_its_own_derivative():
    class Layer(nn.Module):
        def forward(self, x):
            return x.clamp(-1, 1)

        def backward(self, grad):  # blame
            return grad

    train_through(Layer())


@without_note(RULE)
def test_methods_that_something_calls():
    class Hooked(nn.Module):
        def forward(self, x):
            x = x.clone()
            x.register_hook(self.backward)
            return x

        def backward(self, grad):
            return -grad

    class Applied(Hooked):
        def forward(self, x):
            return Reverse.apply(x)

    class Inverted(nn.Module):
        def forward(self, x):
            return self.backward(2 * x)

        def backward(self, z):
            return z / 2

    train_through(nn.Sequential(Hooked(), Applied(), Inverted()))


def test_a_released_finding_keeps_its_name():
    class Binarize(nn.Module):
        def forward(self, x):
            return x.sign()

        def backward(self, grad):
            return grad

    outcome = observe(lambda: train_through(Binarize(), 8))
    assert [finding.rule for finding in outcome.faults] == ["zero-gradient"]


@without_note(RULE)
def test_inverse_that_is_called_only_to_sample():
    class Fold(nn.Module):
        def forward(self, x):
            return x.view(-1, 2, 2)

        def backward(self, z):
            return z.view(-1, 4)

    flow = nn.Sequential(nn.Linear(4, 4), Fold())
    optimizer = sgd(flow)
    for x, _ in batches():
        update(optimizer, flow(x).square().mean())
    with torch.no_grad():
        flow[1].backward(torch.randn(3, 2, 2))
