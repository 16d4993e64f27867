"""This rank's part of a DTensor."""

import math
from typing import Any

from msgspec import Struct
from torch import Tensor

from gradlab._capture.distributed.exchange import Ranks
from gradlab._capture.source.attributes import stored
from gradlab._capture.torch_internals import LOCAL_TENSOR, shard_offset


class Place(Struct, array_like=True):
    """The block of a whole tensor that one rank's values fill, or are a summand of."""

    whole: tuple[int, ...]  # the shape that the block is cut from
    offset: tuple[int, ...]
    size: tuple[int, ...]
    summand: tuple[int, ...] = ()  # which, if the block is a sum that has yet to be reduced
    factor: float = 1.0  # of a summand, where the reduction is a mean


def is_dtensor(tensor: object) -> bool:
    return type(tensor) is not Tensor and stored(tensor, LOCAL_TENSOR) is not None


def local_part(tensor: Any) -> Tensor:
    """The values that this rank holds, under DTensor or DeepSpeed ZeRO-3."""
    if "ds_tensor" in vars(tensor):
        return tensor.ds_tensor
    return getattr(tensor, LOCAL_TENSOR) if is_dtensor(tensor) else tensor


def as_plain(tensor: Any) -> Any:
    """This rank's copy of a DTensor that every rank has whole, such as a parallel loss."""
    is_copied = is_dtensor(tensor) and all(place.is_replicate() for place in tensor.placements)
    return local_part(tensor) if is_copied else tensor


def piece_of(grad: Any) -> tuple[int, Tensor] | None:
    """The local rows and their start in the flattened whole; None unless it is split by rows."""
    if not all(place.is_replicate() or place.is_shard(0) for place in grad.placements):
        return None
    offset = shard_offset(grad)
    return (offset[0] * math.prod(grad.shape[1:]) if offset else 0), local_part(grad)


def ranks_of(tensor: Any) -> Ranks:
    """Those of the DTensor's mesh, which hold it between them."""
    return tuple(sorted(tensor.device_mesh.mesh.flatten().tolist()))


def place_of(tensor: Any) -> Place | None:
    """None on a rank outside its mesh, or if it awaits a reduction other than a sum or a mean."""
    mesh, size = tensor.device_mesh, tuple(local_part(tensor).shape)
    if (coordinates := mesh.get_coordinate()) is None:
        return None
    place = Place(tuple(tensor.shape), tuple(shard_offset(tensor)), size)
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                return None
            place.summand += (coordinates[axis],)
            place.factor /= mesh.size(axis) if placement.reduce_op == "avg" else 1
    return place
