"""Finds the gradients that have changed, and takes their snapshots at the loop's depth."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.distributed.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.measure.snapshots import brief, whole
from gradlab._capture.measure.tensors import readable
from gradlab._capture.state.registry import Live, Tracked
from gradlab._capture.torch_internals import FSDP2, lacking, version_of
from gradlab._capture.training.shards import whole_gradients
from gradlab._trace.model import Grads, Stats

Change = tuple[Tracked, Tensor | None]
UNKNOWN = (0, -1)  # a token that no gradient has
_REAL = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})


def changed(context: Context, params: Iterable[Live]) -> list[Change]:
    """The gradients that are not as last seen, which from now on count as seen."""
    changes: list[Change] = []
    if edited := context.thread.loop.edits.grads_edited:
        for _, tracked in (params := [*params]):
            # Writes through `.data` change neither the tensor nor its version.
            if edited.pop(tracked.id, None) and tracked.grad_token:
                tracked.grad_token = UNKNOWN
    for tensor, tracked in params:
        if not tensor.is_leaf or (grad := tensor.grad) is None:
            if tracked.grad_token:
                tracked.grad_token = None
                changes.append((tracked, None))
        elif (token := (id(grad), version_of(grad))) != tracked.grad_token:
            if tracked.sharded and is_dtensor(grad):
                token = (token[0], token[1] + version_of(local_part(grad)) + 1)
                if token == tracked.grad_token:
                    continue
            tracked.grad_token = token
            changes.append((tracked, grad))
    return changes


def measure(
    context: Context, params: list[Live], force: bool = False, creates: bool = True
) -> Grads:
    """Snapshots of the gradients that a call has changed, or with `force` of all of them.

    Unless the call `creates` gradients, parameters that had none are passed over.
    """
    for _, tracked in params if force else ():
        tracked.grad_token = tracked.grad_token and UNKNOWN
    changes = changed(context, params if creates else [p for p in params if p[1].grad_token])
    grads = snapshots(context, changes) if changes else {}
    return grads | _from_shards(params) if context.registry.any_sharded else grads


def _from_shards(params: list[Live]) -> Grads:
    read = next((tracked.read_shards for _, tracked in params if tracked.read_shards), None)
    return read({tracked.id for _, tracked in params}) if read is not None else {}


def snapshots(context: Context, changes: list[Change]) -> Grads:
    """Whole ones in a traced step. In a steady one, only the norm of each ordinary gradient."""
    grads: Grads = {}
    pieces, owners, dense, detailed = [], [], [], []
    steady, readings = not context.traced, context.readings
    for tracked, grad in changes:
        if tracked.engine_holds_grad:
            continue
        if grad is None:
            grads[tracked.id] = tracked.stats = None
            tracked.scale = 1.0
        elif (
            steady
            and type(grad) is Tensor
            and grad.dtype in _REAL
            and grad.layout is torch.strided
            and not grad.is_meta
        ):
            owners.append(tracked)
            dense.append(grad)
        elif readable(grad):
            detailed.append((tracked, grad))
        elif is_dtensor(grad) and not lacking(FSDP2) and (piece := piece_of(grad)) is not None:
            pieces.append((tracked, piece))
        else:
            context.miss("gradients", "gradients without plain values")
    if dense:
        for tracked, grad, stats in zip(owners, dense, brief(readings, owners, dense), strict=True):
            if stats is None:
                detailed.append((tracked, grad))
            else:
                grads[tracked.id] = tracked.stats = stats
    if detailed:
        owners, dense = map(list, zip(*detailed, strict=True))
        for tracked, stats in zip(
            owners, whole(readings, owners, dense, context.options.tensors), strict=True
        ):
            if stats.zero:
                tracked.scale = 1.0
            if stats != tracked.stats:
                grads[tracked.id] = tracked.stats = stats
    if pieces:
        grads |= whole_gradients(context, pieces)
        for tracked, _ in pieces:
            tracked.stats = grads[tracked.id]
    return grads


def rescaled(context: Context, params: list[Live], factor: float) -> Grads:
    """Snapshots after a multiplication by a known factor, without a second look if steady."""
    if context.registry.any_sharded and any(tracked.read_shards for _, tracked in params):
        return measure(context, params)
    changes = changed(context, params)
    known = all(tracked.stats is not None and tracked.stats.brief for tracked, _ in changes)
    if context.traced or not known or not 0 < factor < math.inf:
        return snapshots(context, changes)
    grads: Grads = {}
    for tracked, _ in changes if factor != 1 else ():
        norm = tracked.stats.norm * factor if tracked.stats is not None else 0.0
        grads[tracked.id] = tracked.stats = Stats(0.0, norm, norm, True)
    return grads


def grad_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None
