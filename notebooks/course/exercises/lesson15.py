"""Lesson 15: refactor a step, and prove it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, softplus

from course.checking import exercise, gradient, gradient_in, require, same


class _Counting(nn.Linear):
    """Counts the rows of one call, and those whose graphs are waiting for a backward pass."""

    largest = waiting = most_waiting = 0

    def forward(self, rows: Tensor) -> Tensor:
        output, count = super().forward(rows), len(rows) if rows.dim() > 1 else 1
        self.largest = max(self.largest, count)
        if output.requires_grad:
            self.waiting += count
            self.most_waiting = max(self.most_waiting, self.waiting)
            output.register_hook(lambda _: setattr(self, "waiting", self.waiting - count))
        return output


@exercise("15.1", hint="Sum each part's losses, and divide by the count of the whole batch.")
def accumulated_step(accumulate: Callable[..., object]) -> str:
    # The second part of the last batch has no label at all.
    for size, ignored in ((16, []), (16, [0, 1, 2, 13]), (23, [3, *range(6, 12), 22])):
        model = _Counting(6, 4)
        x, labels = torch.randn(size, 6), torch.arange(size) % 4
        labels[ignored] = -100
        expected = gradient(cross_entropy(linear(x, model.weight, model.bias), labels), model)
        accumulate(model, x, labels)
        require(
            0 < model.largest <= 6,
            f"Of a batch of {size}, your step gives the model {model.largest} rows at once.",
            "Call `model` on parts of at most 6 rows, whatever the size of the batch.",
        )
        require(
            same(gradient_in(model), expected),
            f"With {len(ignored)} of {size} labels ignored,"
            " your gradient is not the whole batch's.",
        )
        require(
            model.most_waiting < size,
            f"The gradient is right, but the graphs of {model.most_waiting} rows were in memory at"
            " once, so splitting saved nothing.",
            "Call `backward` on each part before the next one goes through the model.",
        )
    return "With and without ignored labels, your step gave the whole batch's gradient."


@exercise(
    "15.2", hint="The slope of softplus is sigmoid(x). The chain rule multiplies it by `grad`."
)
def softplus_backward(function: type[torch.autograd.Function]) -> str:
    def tried(values: Tensor) -> tuple[bool, bool]:
        """Whether the result is right, and whether the gradient is."""
        weights = torch.randn_like(values)
        x, twin = (values.clone().requires_grad_() for _ in range(2))
        result, wanted, grad = function.apply(x), softplus(twin), weights.clone()
        result.backward(grad)
        wanted.backward(weights)
        require(
            torch.equal(grad, weights) and torch.equal(x, values),
            "Your Function overwrites a tensor that it was given.",
            "Other parts of the graph may use the same `grad` and `x`. Return a new tensor.",
        )
        return same(result.detach(), wanted.detach()), same(x.grad, twin.grad)

    forward_is_right, backward_is_right = tried(3 * torch.randn(4, 5))
    require(forward_is_right, "Your forward pass is not softplus.")
    require(backward_is_right, "Your forward pass is right, and its gradient is not.")
    require(
        all(tried(torch.tensor([-100.0, 0.0, 100.0]))),
        "It is right for small inputs, but not for -100, 0 and 100.",
        "`exp(100)` overflows float32. torch's `softplus` and `sigmoid` do not.",
    )
    return "Your backward pass gives the gradient of torch's own softplus."
