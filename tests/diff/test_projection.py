"""Sketches add up over shards, whichever way they are taken, and launch few kernels."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradlab._experiments.sketching import projection
from gradlab._experiments.sketching.projection import BLOCK, Pack, row_sketches


def sketches(tensors, starts, times=None):
    return Pack(tensors, starts).sketches(times and Pack(times, starts))


def checksums(tensors):
    return Pack(tensors).checksums()


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@pytest.mark.parametrize("cuts", [[7, 130_001], [BLOCK - 5, BLOCK + 5, 2 * BLOCK]])
def test_the_sketches_of_small_and_large_shards_add_up_and_keep_the_norm(cuts):
    whole, bounds = values(600_000), [*itertools.pairwise([0, *cuts, 600_000])]
    parts = sketches([whole[start:end] for start, end in bounds], [start for start, _ in bounds])
    (expected,) = sketches([whole], [0])
    np.testing.assert_allclose(parts.sum(0), expected, rtol=0, atol=1e-3)
    assert np.linalg.norm(expected) == pytest.approx(whole.norm().item(), rel=0.3)


@pytest.mark.parametrize("size", [50, 300_000])
def test_a_product_is_sketched_like_the_tensor_that_it_gives(size):
    first, second = values(2, size)
    found, expected = sketches([first], [3], [second]), sketches([first * second], [3])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_tensors_are_sketched_together_as_they_are_alone(dtype):
    shapes = [(), (0, 3), (5, 7), (5, 7), (600, 50)]
    tensors = [values(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    with torch.autocast("cpu", torch.bfloat16):
        together, bits = sketches(tensors, [0] * 5), checksums(tensors)
    assert np.array_equal(together, [sketches([tensor], [0])[0] for tensor in tensors])
    assert bits == [checksums([tensor])[0] for tensor in tensors]


@pytest.mark.parametrize("size", [10, 100_003])
def test_a_checksum_shows_two_last_bits_that_cancel(size):
    before = values(size).abs()
    after = before.clone()
    after[:2] = torch.nextafter(before[:2], torch.tensor([0.0, 9.0]))
    assert checksums([before]) != checksums([after])


def test_a_checksum_shows_rows_that_have_moved_and_signs_that_have_changed():
    queue = values(64, 4096)
    assert len({*checksums([queue, queue.roll(1, 0), -queue])}) == 3


def test_a_nan_hides_no_other_value():
    clean = values(1000)
    spoiled = clean.index_fill(0, torch.arange(100), torch.nan)
    found, expected = sketches([spoiled, spoiled.nan_to_num()], [0, 0])
    assert np.isnan(found[0]) and np.array_equal(found[1:], expected[1:])


def test_a_device_takes_the_same_sketch_in_larger_pieces(monkeypatch):
    whole = values(5 * BLOCK + 17)
    expected = sketches([whole], [11])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    np.testing.assert_allclose(sketches([whole], [11]), expected, rtol=0, atol=1e-3)


class Kernels(TorchDispatchMode):
    """Counts the calls that compute something, and gives the host zeros for what it fetches."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        result = func(
            *args, **(kwargs or {}) | {"device": "meta"} if self._fetches(kwargs) else kwargs or {}
        )
        return torch.zeros(result.shape, dtype=result.dtype) if self._fetches(kwargs) else result

    def _fetches(self, kwargs):
        return (kwargs or {}).get("device") == torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_billion_values_on_a_device_take_few_kernels(dtype, monkeypatch):
    monkeypatch.setattr(projection, "widen", torch.Tensor.double)
    huge = torch.empty(250_000, 4000, dtype=dtype, device="meta")
    for measure in (
        lambda: sketches([huge], [0]),
        lambda: checksums([huge]),
        lambda: row_sketches(huge, apart=False),
    ):
        with Kernels() as kernels:
            measure()
        assert 0 < kernels.count < 600
