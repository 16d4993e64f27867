"""Lesson 11: torch.func, ensembles and per-sample gradients."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import stack_module_state
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from course.checking import exercise, require, same
from course.spirals import two_spirals


def _classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))


def _gradient(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    grads = torch.autograd.grad(cross_entropy(model(x), y), list(model.parameters()))
    return parameters_to_vector(grads)


@exercise("11.1", hint="The optimizer reads each parameter's `.grad`, and you may assign to it.")
def hand_over(train_step: Callable[..., object]) -> str:
    points, labels = two_spirals()
    model = _classifier()
    reference = copy.deepcopy(model)
    # With momentum, so that an update which goes around the optimizer shows.
    yours, plain = (torch.optim.SGD(m.parameters(), 0.3, momentum=0.5) for m in (model, reference))
    backward_passes: list[None] = []
    model[0].weight.register_post_accumulate_grad_hook(lambda _: backward_passes.append(None))
    for step in range(3):
        before = parameters_to_vector(model.parameters()).detach()
        train_step(model, yours, points, labels)
        plain.zero_grad()
        cross_entropy(reference(points), labels).backward()
        plain.step()
        moved, expected = (
            parameters_to_vector(m.parameters()).detach() - before for m in (model, reference)
        )
        require(moved.any(), f"Step {step} did not move the weights.")
        require(
            same(moved, expected, tolerance=1e-3),
            f"Step {step} moved the weights by {moved.norm():.3g}, and not as this optimizer does"
            f" after `zero_grad` and `backward`, which is by {expected.norm():.3g}.",
        )
    require(not backward_passes, "That trains, but the gradient came from `backward`, not `grad`.")
    return "Three steps went exactly where `backward` would have taken them."


@exercise("11.2", hint="Which arguments have a members' axis now? And what does `mean` divide by?")
def own_data(ensemble_backward: Callable[..., object]) -> str:
    points, labels = two_spirals()
    for count in (4, 5):
        models = [_classifier() for _ in range(count)]
        stacked, _ = stack_module_state(models)
        xs, ys = points.view(count, -1, 2), labels.view(count, -1)
        ensemble_backward(stacked, xs, ys)
        require(all(t.grad is not None for t in stacked.values()), "A stacked `.grad` is None.")
        for member, model in enumerate(models):
            actual = torch.cat([t.grad[member].flatten() for t in stacked.values()])
            expected = _gradient(model, xs[member], ys[member])
            require(
                not same(actual * count, expected, tolerance=1e-4),
                f"Of {count} members, member {member} got 1/{count} of its own gradient.",
            )
            require(
                same(actual, expected, tolerance=1e-4),
                f"Member {member} did not get the gradient of `xs[{member}]` and `ys[{member}]`.",
            )
    return "Every member got the gradient that it gets alone, on its own data."


@exercise("11.3", hint="Multiply each row by `limit` over its norm, but never by more than 1.")
def clip_each(clipped_mean: Callable[..., object]) -> str:
    points, labels = two_spirals()
    model = _classifier()
    each = torch.stack([_gradient(model, x, y) for x, y in zip(points, labels, strict=True)])
    for share in (0.3, 0.7):  # so that some rows are over the limit, and some under
        limit = each.norm(dim=1).quantile(share).item()
        rows = [row * min(1, limit / row.norm()) for row in each]
        expected, actual = torch.stack(rows).mean(0), clipped_mean(each.clone(), limit)
        require(isinstance(actual, Tensor), f"You returned {type(actual).__name__}, not a tensor.")
        require(
            actual.shape == expected.shape,
            f"You returned the shape {tuple(actual.shape)}, not {tuple(expected.shape)}.",
        )
        require(
            same(actual, expected, tolerance=1e-4),
            f"With a limit of {limit:.3g}, your gap to clipping the rows one by one is"
            f" {(actual - expected).norm() / expected.norm():.1%}.",
        )
    require(
        same(clipped_mean(torch.zeros_like(each), limit), torch.zeros_like(expected)),
        "A sample that is fitted exactly has a gradient of zero, and that made your mean NaN.",
        "0 / 0 is NaN. Work out the factor first, and clamp that.",
    )
    return "Long gradients were shortened and kept their direction, and short ones were left alone."
