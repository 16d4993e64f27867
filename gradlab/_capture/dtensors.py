"""This rank's part of a DTensor."""

import math
from typing import Any

from torch import Tensor


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "_local_tensor")


def local_part(tensor: Any) -> Tensor:
    """The values that this rank holds, under DTensor or DeepSpeed ZeRO-3."""
    if hasattr(tensor, "ds_tensor"):
        return tensor.ds_tensor
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def piece_of(grad: Any) -> tuple[int, Tensor] | None:
    """The local rows and their start in the flattened whole; None unless it is split by rows."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if not all(place.is_replicate() or place.is_shard(0) for place in grad.placements):
        return None
    _, offset = compute_local_shape_and_global_offset(grad.shape, grad.device_mesh, grad.placements)
    return (offset[0] * math.prod(grad.shape[1:]) if offset else 0), grad._local_tensor
