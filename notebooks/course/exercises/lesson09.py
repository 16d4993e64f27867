"""Lesson 9: accumulation and checkpointing."""

import copy
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from course.checking import exercise, outputs_of, require, require_freed, same


def _gradient(model: nn.Module) -> Tensor:
    missing = [name for name, p in model.named_parameters() if p.grad is None]
    require(not missing, "After your function, the model has a `.grad` that is None.")
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def _require_batch_gradient(
    accumulate: Callable[..., object],
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    sizes: list[int],
    described: str,
) -> None:
    reference = copy.deepcopy(model)
    cross_entropy(reference(inputs).flatten(0, -2), targets.flatten()).backward()
    waiting: list[int] = []  # the sizes of the forward passes that no backward has followed yet
    held = [0]

    def after_forward(module: nn.Module, args: object, output: Tensor) -> None:
        if output.requires_grad:
            waiting.append(len(output))
            held.append(sum(waiting))

    model.register_forward_hook(after_forward)
    next(model.parameters()).register_post_accumulate_grad_hook(lambda _: waiting.clear())
    outputs = outputs_of(model)
    accumulate(model, list(zip(inputs.split(sizes), targets.split(sizes), strict=True)))
    actual, expected = _gradient(model), _gradient(reference)
    require(
        same(actual, expected),
        f"With {described}, your gap is {(actual - expected).norm() / expected.norm():.1%}.",
    )
    require(
        max(held) <= max(sizes),
        f"The gradient is right, but you held the activations of {max(held)} samples at once.",
        "Call `backward` on each micro-batch before the next one goes through the model.",
    )
    require_freed(outputs, model)


@exercise("9.1", hint="Weigh each mean by its micro-batch's share of all the samples.")
def uneven_micro_batches(accumulate: Callable[..., object]) -> str:
    for sizes in ([30, 30, 4], [1, 7, 3, 9]):
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 10))
        x, y = torch.randn(sum(sizes), 6), torch.randint(10, (sum(sizes),))
        _require_batch_gradient(accumulate, model, x, y, sizes, f"micro-batches of {sizes}")
    return "Uneven micro-batches gave the whole batch's gradient, one graph at a time."


@exercise("9.2", hint="The whole batch's loss is a mean over all the targets that are not -100.")
def padded_sentences(accumulate: Callable[..., object]) -> str:
    for lengths in ([1, 2, 4, 5, 8, 8], [7, 6, 1, 1, 3, 2, 8, 2]):
        model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
        tokens, targets = torch.randint(5, (2, len(lengths), 8))
        targets = targets.masked_fill(torch.arange(8) >= torch.tensor(lengths)[:, None], -100)
        counts = [int((part != -100).sum()) for part in targets.split(2)]
        described = f"micro-batches of {counts} real tokens"
        _require_batch_gradient(accumulate, model, tokens, targets, [2] * len(counts), described)
    return "Every real token counted the same, whichever micro-batch it was in."


@exercise("9.3", hint="Only one kind of checkpoint needs an input that requires grad.")
def frozen_embedding(forward: Callable[..., Tensor]) -> str:
    embedding = nn.Embedding(5, 8).requires_grad_(False)
    body, head = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 5)
    tokens, targets = torch.randint(5, (2, 16))
    trained = nn.Sequential(body, head)
    reference = copy.deepcopy(trained)
    cross_entropy(reference(embedding(tokens)), targets).backward()

    calls: list[None] = []
    body[0].register_forward_pre_hook(lambda *_: calls.append(None))
    with warnings.catch_warnings(action="ignore"):  # the verdict says it better
        loss = cross_entropy(forward(embedding, body, head, tokens), targets)
        before_backward = len(calls)
        loss.backward()
    require(body[0].weight.grad is not None, "The `.grad` of `body` is None.")
    require(not embedding.weight.requires_grad, "`embedding` is no longer frozen.")
    require(same(_gradient(trained), _gradient(reference)), "The gradient is not the plain one.")
    require(
        len(calls) > before_backward,
        "`body` trains, but `backward` did not run it again: its activations were kept.",
    )
    return "`body` ran again during `backward`, and got the same gradient as with no checkpoint."
