"""Lesson 16: who can see what."""

from collections.abc import Callable

import torch
from torch import Tensor

from course.checking import exercise, require, same


def _shaped(result: object, *shape: int) -> Tensor:
    require(isinstance(result, Tensor), f"You returned {type(result).__name__}, not a tensor.")
    require(result.shape == shape, f"You returned the shape {tuple(result.shape)}, not {shape}.")
    return result


@exercise("16.1", hint="Which axis does the softmax sum over? And does `reshape` swap two axes?")
def pooling(pool: Callable[..., object]) -> str:
    for samples, positions in ((4, 4), (3, 5)):  # where the two are equal, a wrong axis still runs
        x, query = torch.randn(samples, positions, 2), torch.randn(2)
        result = _shaped(pool(x.clone(), query), samples, 2)
        for changed in range(samples):
            other = x.clone()
            other[changed] = torch.randn(positions, 2)
            for row, (before, after) in enumerate(zip(result, pool(other, query), strict=True)):
                require(
                    row == changed or same(before, after),
                    f"Changing sample {changed} changes your result for sample {row}.",
                )
        require(
            same(result, torch.stack([(sample @ query).softmax(0) @ sample for sample in x])),
            "The samples are independent, but the result is not their weighted mean.",
            "Each sample's weights are the softmax of its scores, over its own positions.",
        )
    return "Each sample gets the result that it gets alone."


@exercise("16.2", hint="Row `t` should be true in the columns `t - window + 1` to `t`.")
def window_mask(allowed: Callable[..., object]) -> str:
    for length, window in ((6, 3), (8, 2), (4, 1), (3, 5)):
        mask = _shaped(allowed(length, window), length, length)
        require(
            mask.dtype == torch.bool,
            f"Your mask is {mask.dtype}, not torch.bool.",
            "Attention adds a float mask to its scores, so ones and zeros hide nothing.",
        )
        for position, row in enumerate(mask):
            seen = row.nonzero().flatten().tolist()
            require(
                not row[position + 1 :].any(),
                f"Position {position} sees {seen}, and so sees ahead.",
            )
            wanted = list(range(position + 1))[-window:]
            require(
                seen == wanted,
                f"With a window of {window}, position {position} sees {seen}, not {wanted}.",
            )
    return "Each position sees its window, and nothing ahead."


@exercise("16.3", hint="Before the maximum, give the padding a value that can never win.")
def largest_real(largest: Callable[..., object]) -> str:
    lengths = [5, 2, 3, 1]
    real = torch.arange(5) < torch.tensor(lengths)[:, None]
    values = torch.randn(4, 5, 3)
    for h in (values.abs(), -values.abs()):
        given = h.clone()
        result = _shaped(largest(given, real.clone()), 4, 3)
        require(
            torch.equal(given, h),
            "Your function overwrites `h`.",
            "The caller, or the backward pass, may still need it. Make a new tensor.",
        )
        require(result.isfinite().all(), "Your result holds an infinity or a NaN.")
        require(
            same(result, largest(h.where(real[..., None], 100), real.clone())),
            "Changing the padding changes your result.",
        )
        expected = torch.stack([row[:n].amax(0) for row, n in zip(h, lengths, strict=True)])
        require(
            same(result, expected),
            f"With values from {h.min():.2g} to {h.max():.2g}, your result is not the largest"
            " real one.",
        )
    h = values.requires_grad_()
    require(
        largest(h, real).requires_grad,
        "The values are right, but they have no gradient.",
        "Compute the result from `h` with torch, and detach nothing.",
    )
    return "Each sentence gets the result that it gets with no padding."


@exercise("16.4", hint="Every input of a row moves that row's mean, by 1/n of its own change.")
def centre_backward(function: type[torch.autograd.Function]) -> str:
    for shape in ((4, 4), (3, 5)):
        values, weights = torch.randn(shape), torch.randn(shape)
        x, twin = (values.clone().requires_grad_() for _ in range(2))
        result, wanted, grad = function.apply(x), twin - twin.mean(1, keepdim=True), weights.clone()
        require(
            same(result.detach(), wanted.detach()),
            "Your forward pass no longer subtracts each row's mean.",
            "The forward pass was right. Change only `backward`.",
        )
        result.backward(grad)
        wanted.backward(weights)
        require(
            torch.equal(grad, weights),
            "Your backward pass overwrites `grad`.",
            "Other parts of the graph may use the same `grad`. Return a new tensor.",
        )
        require(
            same(x.grad, twin.grad),
            f"For the shape {shape}, your gradient is not the slope of your forward pass.",
        )
    return "Your backward pass gives the gradient that autograd finds for the same forward pass."
