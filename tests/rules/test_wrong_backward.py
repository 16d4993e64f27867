import pytest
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


def train_applying(function, dtype=None):
    first, last = nn.Linear(4, 64), nn.Linear(64, 1)
    optimizer = sgd(first, last)
    for _ in range(2):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.mse_loss(last(function(first(torch.randn(64, 4)))), torch.randn(64, 1))
        update(optimizer, loss)


@broken(RULE, says="away from the gradient of its own `forward`")
def test_swish_forgets_the_product_rule():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, grad):  # blame
            return grad * ctx.saved_tensors[0].sigmoid()

    train_applying(Swish.apply)


@broken(RULE, says="tensor argument 0")
def test_product_lacks_a_transpose():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(x, matrix):
            return x @ matrix

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.matrix = inputs[1]

        @staticmethod
        def backward(ctx, grad):  # blame
            return grad @ ctx.matrix, None

    matrix = torch.randn(64, 64) / 8
    train_applying(lambda x: Product.apply(x, matrix))


def tanh_with(factor):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - factor * ctx.saved_tensors[0].square())

    return Tanh.apply


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(("factor", "found"), [(1, []), (0.96, [RULE])])
def test_a_small_error_is_told_from_rounding(factor, found, dtype):
    outcome = observe(lambda: train_applying(tanh_with(factor), dtype))
    assert RULE in outcome.checked
    assert [finding.rule for finding in outcome.findings] == found


@without_note(RULE)
def test_spike_with_a_smooth_surrogate():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, grad):
            return grad / (1 + ctx.saved_tensors[0].abs()).square()

    train_applying(Spike.apply)


@without_note(RULE)
def test_identity_that_clips_its_gradient():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-1e-3, 1e-3)

    train_applying(Clip.apply)


@without_note(RULE)
def test_scaled_sign_that_is_written_as_a_choice():
    class Binary(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.where(x > 0, x.abs().mean(), -x.abs().mean())

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 0.2)

    train_applying(Binary.apply)
