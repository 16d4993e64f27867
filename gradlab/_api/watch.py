"""`gradlab.watch`."""

from contextlib import AbstractContextManager

import torch

from gradlab._api.trace import Trace
from gradlab._api.watching import watching
from gradlab._capture.sampling.policy import EVERY_STEP

Watchable = torch.nn.Module | torch.Tensor | torch.optim.Optimizer


def watch(
    *unnamed: Watchable,
    tensors: bool = False,
    attribute: bool = False,
    deep: bool | range = False,
    replay: bool = True,
    **named: Watchable,
) -> AbstractContextManager[Trace]:
    """Record what the code in a `with` block does to gradients, without changing its results.

    Models, parameters and optimizers are discovered, and called by their variables' names.
    Pass one by keyword to name it yourself. With `tensors=True`, snapshots also keep a copy of
    each whole gradient. With `attribute=True`, sampled steps are also split by loss term, at the
    cost of extra backward passes. The first forward pass of each kind is replayed on other
    values, to see which predictions depend on which inputs; `replay=False` leaves that out.

    The first 6 steps, a thinning sample and steps after anything new are traced in full. The first
    20 have whole snapshots and say which weights moved; the rest keep only events and norms.
    `deep=range(a, b)` traces those steps too, and `deep=True` or
    `tensors=True` traces and keeps them all.
    """
    for option, given in (("tensors", tensors), ("attribute", attribute), ("replay", replay)):
        if not isinstance(given, bool):
            raise TypeError(f"`{option}` is an option of watch, True or False, not a model's name")
    if not isinstance(deep, bool | range):
        raise TypeError("`deep` is an option of watch: True, False or a range of steps")
    for label, value in (*(("an argument", value) for value in unnamed), *named.items()):
        if not isinstance(value, Watchable):
            raise TypeError(
                f"watch takes modules, tensors and optimizers, but {label} is"
                f" a {type(value).__name__}"
            )
    if isinstance(deep, bool):
        deep = EVERY_STEP if deep else range(0)
    return watching(unnamed, named, tensors=tensors, attribute=attribute, deep=deep, replay=replay)
