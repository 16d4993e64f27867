"""Tells whether weights moved, and by about how much, without a copy of them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradlab._capture.dtensors import local_part
from gradlab._capture.tensors import readable, widen
from gradlab._trace.model import ParamId

if TYPE_CHECKING:
    from gradlab._capture.registry import Live

_SAMPLE = 512
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Fingerprint:
    sample: Tensor
    checksum: int | None  # of the bits, in case the sample misses a change
    most_moved: bool = False  # set by `change_since`

    @classmethod
    def of(cls, weight: Tensor, checksum: bool = True) -> "Fingerprint":
        dense = weight.data if weight.layout is torch.strided else weight.data.to_dense()
        flat = dense.reshape(-1)
        if flat.is_complex():
            flat = torch.view_as_real(flat.resolve_conj()).reshape(-1)
        count = flat.numel()
        if count <= _SAMPLE:
            return cls(flat.clone(), None)
        # An odd stride visits every column of the usual even-width matrix.
        sample = flat[:: count // _SAMPLE | 1].clone()
        if not checksum:
            return cls(sample, None)
        bits = flat.view(_BITS[flat.element_size()])
        return cls(sample, int(bits.sum(dtype=bits.dtype)))

    def change_since(self, before: "Fingerprint") -> float | None:
        """|change| / |weight| over the sample, or None if nothing moved."""
        if self.sample.shape != before.sample.shape:
            return math.nan
        new, old = widen(self.sample), widen(before.sample.to(self.sample.device))
        change, size = torch.dist(new, old).item(), torch.linalg.vector_norm(old).item()
        if not math.isfinite(size):
            change = 0.0 if torch.equal(new.nan_to_num(), old.nan_to_num()) else math.nan
        if change == 0:
            return None if self.checksum == before.checksum else 0.0
        self.most_moved = self.checksum is None or 2 * int((new != old).sum()) > len(new)
        return change / size if size else math.inf


def fingerprints(params: Iterable["Live"]) -> dict[ParamId, Fingerprint]:
    """Of this rank's part of each parameter that a step could move."""
    return {
        tracked.id: Fingerprint.of(local_part(tensor), not tracked.moves_throughout)
        for tensor, tracked in params
        if (tensor.requires_grad or tracked.stats is not None) and readable(local_part(tensor))
    }


def update_ratios(
    params: Iterable["Live"], before: dict[ParamId, Fingerprint]
) -> dict[ParamId, float]:
    """For the parameters that moved."""
    ratios = {}
    for tensor, tracked in params:
        if tracked.id in before:
            now = Fingerprint.of(local_part(tensor), not tracked.moves_throughout)
            if (ratio := now.change_since(before[tracked.id])) is not None:
                ratios[tracked.id] = ratio
            tracked.moves_throughout = now.most_moved
    return ratios
