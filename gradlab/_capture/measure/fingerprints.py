"""Tells whether weights moved, and by about how much, without a copy of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradlab._capture.measure.tensors import widen

_SAMPLE = 512
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Fingerprint:
    """An evenly spaced sample of a tensor's values, and perhaps a checksum of them all."""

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
