"""This rank's part of a DTensor."""

import math
from typing import Any

from torch import Tensor

from gradlab._capture.source.attributes import stored
from gradlab._capture.torch_internals import LOCAL_TENSOR, shard_offset


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is not Tensor and stored(tensor, LOCAL_TENSOR) is not None


def local_part(tensor: Any) -> Tensor:
    """The values that this rank holds, under DTensor or DeepSpeed ZeRO-3."""
    if "ds_tensor" in vars(tensor):
        return tensor.ds_tensor
    return getattr(tensor, LOCAL_TENSOR) if is_dtensor(tensor) else tensor


def piece_of(grad: Any) -> tuple[int, Tensor] | None:
    """The local rows and their start in the flattened whole; None unless it is split by rows."""
    if not all(place.is_replicate() or place.is_shard(0) for place in grad.placements):
        return None
    offset = shard_offset(grad)
    return (offset[0] * math.prod(grad.shape[1:]) if offset else 0), local_part(grad)
