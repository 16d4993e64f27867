"""On random networks, a rewrite is never "different", and a small fault is found at its layer.

GRADLAB_DIFF_SEEDS=200 tries more of them.
"""

import os
import random
from functools import partial

import networks
import pytest
import torch

from gradlab.testing import assert_same_grads
from gradlab.testing._same_steps import compare_steps

SEEDS = range(int(os.environ.get("GRADLAB_DIFF_SEEDS", 12)))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_equivalent_rewrite_is_never_different(seed):
    model, rewrite = networks.Network(seed), networks.REWRITES[seed % len(networks.REWRITES)]
    old = partial(networks.step, model, *networks.batch(seed))
    assert assert_same_grads(old, partial(old, rewrite), model) in ("identical", "rounding")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fault_of_one_percent_is_found_at_its_layer(seed):
    chance, model, data = random.Random(seed), networks.Network(seed), networks.batch(seed)
    index, direction = chance.randrange(len(model.layers)), ("forward", "backward")[seed % 2]
    size = chance.choice([0.01, 0.01, 0.03, 0.3])
    factors = 1 + size * chance.choice([torch.ones(1), torch.randn(networks.WIDTH).sign()])
    rewrite = chance.choice([None, "accumulation", "checkpoint", "shuffled"])
    new = partial(networks.faulty_step, model, *data, model.layers[index], (direction, factors))
    diff = compare_steps(partial(networks.step, model, *data), partial(new, rewrite), model)
    parting = diff.result.parting
    assert (parting.stage, parting.module) == (direction, f"model.layers.{index}")
    assert diff.site.code.startswith({"forward": "hidden *", "backward": "Bent.apply"}[direction])
