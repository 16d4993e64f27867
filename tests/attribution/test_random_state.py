"""Saving, restoring and comparing the global random generators."""

import random

import numpy as np
import pytest
import torch

from gradlab._experiments.state import all_generators_restored, other_checksums, torch_checksum

DRAWS = [random.random, np.random.rand, lambda: torch.rand(()).item()]


def generator_checksums():
    return *other_checksums(), torch_checksum([])


def test_every_generator_is_restored_even_after_an_error():
    with pytest.raises(KeyError), all_generators_restored([]):
        inside = [draw() for draw in DRAWS]
        raise KeyError
    assert [draw() for draw in DRAWS] == inside


@pytest.mark.parametrize("drawn", range(len(DRAWS)))
def test_a_draw_changes_only_its_own_generators_checksum(drawn):
    before = generator_checksums()
    DRAWS[drawn]()
    pairs = enumerate(zip(before, generator_checksums(), strict=True))
    assert [index for index, (old, new) in pairs if old != new] == [drawn]
