"""Lesson 14: a bug hunt.

Each check rewinds the script's modules by one step, and works out that step's gradient from the
script's last batch. So another seed or optimizer does not fail a right answer.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from course.checking import exercise, require, same
from course.hunt import Update, layers, run_script


def _run(file: str, *names: str) -> tuple[list[Any], dict[Tensor, Update]]:
    require(Path(file).is_file(), f"There is no `{file}`.", "Run the cell that writes it first.")
    variables, updates = run_script(file)
    for name in names:
        require(name in variables, f"The script has no `{name}`.", "Keep its variable names.")
    return [variables[name] for name in names], updates


def _rewind(modules: Mapping[str, nn.Module], updates: Mapping[Tensor, Update]) -> None:
    counts = set()
    for name, module in modules.items():
        for p in module.parameters():
            require(p in updates, f"No optimizer ever updates `{name}`.")
            require(not torch.equal(p, updates[p].weight), f"The last step did not move `{name}`.")
            counts.add(len(updates[p].rates))
            p.data = updates[p].weight
    require(len(counts) == 1, "Some parameters were updated more often than others.")
    require(min(counts) > 1, "The script takes only one step.", "Keep its training loop.")


def _gradient(loss: Tensor, module: nn.Module) -> Tensor:
    grads = torch.autograd.grad(loss, [*module.parameters()], retain_graph=True)
    return torch.cat([grad.flatten() for grad in grads])


def _applied(module: nn.Module, updates: Mapping[Tensor, Update]) -> Tensor:
    return torch.cat([updates[p].grad.flatten() for p in module.parameters()])


def _compare(
    loss: Tensor, modules: Mapping[str, nn.Module], updates: Mapping[Tensor, Update], hint: str = ""
) -> None:
    for name, module in modules.items():
        applied, due = _applied(module, updates), _gradient(loss, module)
        off = (applied - due).norm() / due.norm()
        seen = f"In the last step, the gradient of `{name}` is {off:.1%} away from the right one."
        require(same(applied, due, 1e-3), seen, hint)


@exercise("14.1", hint="What does `model.parameters()` hold? It should hold all five layers.")
def surface(file: str) -> str:
    (model, x, y), updates = _run(file, "model", "x", "y")
    require(len(model.blocks) >= 3, "The network has lost blocks.", "Keep all three.")
    modules = layers(model)
    weights = [p for module in modules.values() for p in module.parameters()]
    require(
        len(set(weights)) == len(weights),
        "The blocks are one and the same layer, used several times.",
        "`[layer] * depth` repeats one object. Call `nn.Linear` once for each block.",
    )
    _rewind(modules, updates)
    stem, *blocks, head = modules.values()
    hidden = stem(x)
    for block in blocks:
        hidden = hidden + block(hidden).relu()
    hint = "Each step should apply the gradient of its own `mse_loss`, and nothing else."
    _compare(mse_loss(head(hidden), y), modules, updates, hint)
    require(
        set(weights) <= set(model.parameters()),
        "Every layer learns now, but `model` still does not know its blocks, so `state_dict()`"
        " would save it without them.",
        "Mend it where the blocks are made. Which container does a module look into?",
    )
    return "Every layer moves by the right gradient, and is part of the model."


@exercise("14.2", hint="The encoder needs the gradient of `rebuild + alarm`. What do routes say?")
def sensors(file: str) -> str:
    names = "decoder", "classifier", "encoder"
    (decoder, classifier, encoder, x, y), updates = _run(file, *names, "x", "y")
    modules = dict(zip(names, (decoder, classifier, encoder), strict=True))
    _rewind(modules, updates)
    code = encoder(x)
    _compare(mse_loss(decoder(code), x) + cross_entropy(classifier(code), y), modules, updates)
    return "Both losses train the encoder, and each trains its own head."


@exercise("14.3", hint="Each loss should train its own network, and only that one.")
def agent(file: str) -> str:
    names = "actor", "critic", "states", "actions", "rewards"
    (actor, critic, states, actions, rewards), updates = _run(file, *names)
    _rewind({"actor": actor, "critic": critic}, updates)
    advantages = rewards.flatten() - critic(states).flatten()
    surprise = cross_entropy(actor(states), actions.flatten(), reduction="none")
    _compare(
        (surprise * advantages).mean(),
        {"actor": actor},
        updates,
        "Each action needs its own advantage: one reward less one estimate. Look at the shapes.",
    )
    _compare(
        0.5 * advantages.square().mean(),
        {"critic": critic},
        updates,
        "The actor's is right. The critic's should be that of `0.5 * critic_loss`. See the routes.",
    )
    return "Each action has its own advantage, and each loss trains only its own network."


@exercise("14.4", hint="The rate should be 0.01, 0.005, 0.0025 and 0.00125 in the four epochs.")
def flat(file: str) -> str:
    names = "model", "optimizer", "readings", "x", "y"
    (model, optimizer, readings, x, y), updates = _run(file, *names)
    first = next(model.parameters())
    require(first in updates, "No optimizer ever updates `model`.", "Keep the training loop.")
    rates, batches = updates[first].rates, len(readings)
    require(len(rates) > batches, "The script trains for only one epoch.", "Keep all four.")
    require(
        len(set(rates[:batches])) == 1,
        f"Within the first epoch, the rate goes from {rates[0]:.3g} to {rates[batches - 1]:.3g}.",
        "A scheduler counts the calls of its `step`. This one is written in epochs.",
    )
    given = optimizer.param_groups[0].get("initial_lr", rates[0])
    require(
        math.isclose(rates[0], given),
        f"The optimizer is given a rate of {given:.3g}, but its first step uses {rates[0]:.3g}.",
        "What does `LambdaLR` do with the number that your function returns?",
    )
    for step, rate in enumerate(rates):
        epoch = step // batches
        require(math.isclose(rate, 0.01 / 2**epoch), f"In epoch {epoch}, the rate is {rate:.3g}.")
    _rewind({"model": model}, updates)
    loss = cross_entropy(model(x), y)
    hint = "Each step should apply the gradient of its own `cross_entropy`, and nothing else."
    _compare(loss, {"model": model}, updates, hint)
    return f"The rate starts at 0.01 and halves after each epoch, and the loss ends at {loss:.2f}."
