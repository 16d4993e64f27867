import pytest
import torch
from torch import nn

from gradlab.testing import assert_additive


def line():
    """Two losses whose gradients for `weight` are (1, 2) and (10, 30)."""
    layer = nn.Linear(2, 1, bias=False)
    return layer, layer(torch.tensor([1.0, 2.0])), layer(torch.tensor([10.0, 30.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_rounding_passes_and_training_can_go_on(dtype):
    torch.manual_seed(0)
    # The first bias has a true gradient of zero, so what it gets is rounding noise.
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
    output = model.to(dtype)(torch.randn(32, 8, dtype=dtype))
    losses = {"square": (output - 1).square().mean(), "abs": 0.1 * output.abs().mean()}
    assert_additive(losses, model)
    assert all(p.grad is None for p in model.parameters())
    sum(losses.values()).backward()


def test_sparse_and_complex_gradients():
    table = nn.Embedding(5, 2, sparse=True)
    phase = torch.tensor(1 + 2j, requires_grad=True)
    value = table(torch.tensor([1, 1, 3])) * phase
    losses = {"real": value.real.sum(), "imag": value.imag.sum()}
    assert_additive(losses)
    with pytest.raises(AssertionError, match="2 of 2 parameters"):
        assert_additive(losses, total=losses["real"])


def test_a_term_lost_to_item_fails_with_the_figures():
    layer, a, b = line()
    with pytest.raises(AssertionError) as failure:
        assert_additive({"a": a, "b": b}, {"fc": layer}, total=a + b.item(), rtol=0.01, atol=0)
    assert str(failure.value).splitlines() == [
        "grad(total) is not grad(a) + grad(b) for 1 of 1 parameters",
        "",
        "  parameter: fc.weight",
        "  expected:  32 from a + b",
        "  observed:  2 from the total",
        "  tolerance: 0.32 (rtol=0.01, atol=0)",
        "  note:      2 of 2 elements differ; shown is the worst, at [0, 1]",
    ]


def test_a_parameter_that_only_one_side_reaches_fails():
    (_, a, _), (_, b, _) = line(), line()
    with pytest.raises(AssertionError, match="the total does not reach it"):
        assert_additive({"a": a, "b": b}, total=a + b.detach(), atol=1e9)
    with pytest.raises(AssertionError, match="not among the losses"):
        assert_additive({"a": a}, total=a + b)


def test_a_clamping_hook_breaks_additivity():
    layer, a, b = line()
    layer.weight.register_hook(lambda grad: grad.clamp(max=1))
    with pytest.raises(AssertionError, match="expected:  2 from a"):
        assert_additive({"a": a, "b": b}, layer)


@pytest.mark.parametrize("factor", [torch.nan, torch.inf])
def test_non_finite_gradients_never_pass(factor):
    _, a, b = line()
    with pytest.raises(AssertionError, match="never passes"):
        assert_additive({"a": a, "b": b * factor})


def test_bad_input():
    _, a, b = line()
    with pytest.raises(ValueError, match="two or more losses"):
        assert_additive({"a": a})
    with pytest.raises(ValueError, match="must be one number"):
        assert_additive({"a": a, "b": b.expand(3)})
    with pytest.raises(ValueError, match="no loss requires grad"):
        assert_additive({"a": a.detach(), "b": b.detach()})
    with pytest.raises(TypeError, match="total must be a tensor"):
        assert_additive({"a": a, "b": b}, total=1.0)
    (a + b).backward()
    with pytest.raises(ValueError, match="call assert_additive before"):
        assert_additive({"a": a, "b": b})


class RoundsLikeTF32(torch.autograd.Function):
    """cuDNN rounds a float32 convolution's inputs to 10 bits of mantissa by default."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ((grad.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def convolved(precision, seed=0):
    torch.manual_seed(seed)
    model = nn.ModuleList([nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)])
    kernel = RoundsLikeTF32.apply if precision == "tf32" else torch.clone
    dtype = getattr(torch, precision, None)
    with torch.autocast("cpu", dtype, enabled=precision.endswith("16")):
        hidden = model[1](kernel(model[0](torch.randn(4, 3, 8, 8))))
        output = kernel(model[2](hidden.relu())).float()
    return model, output.square().mean(), (output - 1).abs().mean()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("precision", "fault"), [("float32", 1e-3), ("tf32", 0.03), ("bfloat16", 0.3), ("float16", 0.3)]
)
def test_the_tolerance_is_that_of_the_precision_that_ran(precision, fault, seed):
    model, a, b = convolved(precision, seed)
    assert_additive({"a": a, "b": b}, model)
    with pytest.raises(AssertionError):
        assert_additive({"a": a, "b": b}, model, total=a + (1 + fault) * b)


def test_autocast_elsewhere_loosens_nothing():
    _, a, b = convolved("bfloat16")
    layer, c, d = line()
    with pytest.raises(AssertionError, match=r"1 of 7 parameters\s+parameter: fc.weight"):
        assert_additive({"a": a + c, "b": b + d}, {"fc": layer}, total=a + b + c + 1.001 * d)


def test_a_slight_clamp_is_not_taken_for_rounding():
    layer, a, b = line()
    layer.weight.register_hook(lambda grad: grad - 1e-3 * grad.clamp(max=29))
    with pytest.raises(AssertionError):
        assert_additive({"a": a, "b": b}, layer)
