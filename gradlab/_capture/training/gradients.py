"""Finds the gradients that have changed, and takes their snapshots at the loop's depth."""

import inspect
import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.distributed.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.measure.snapshots import brief, whole
from gradlab._capture.measure.tensors import readable
from gradlab._capture.state.registry import Live, Tracked
from gradlab._capture.torch_internals import FSDP2, lacking, version_of
from gradlab._capture.training.shards import Piece, whole_gradients
from gradlab._trace.model import UNREAD, Grads, Stats
from gradlab._trace.record import UNREADABLE

Change = tuple[Tracked, Tensor | None]
UNKNOWN = (0, -1)  # a token that no gradient has
_autograds_grad = inspect.getattr_static(Tensor, "grad").__get__  # past a subclass's property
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
        if not tensor.is_leaf or (grad := _autograds_grad(tensor)) is None:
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


def references(params: Iterable[Live]) -> list[tuple[Tracked, weakref.ref[Tensor]]]:
    """To the gradients that there are, for `forget_freed`."""
    held = ((tracked, grad_of(weight)) for weight, tracked in params if tracked.grad_token)
    return [(tracked, weakref.ref(grad)) for tracked, grad in held if grad is not None]


def forget_freed(earlier: list[tuple[Tracked, weakref.ref[Tensor]]]) -> None:
    """A new gradient may have taken a freed one's address, and so its token."""
    for tracked, reference in earlier:
        if tracked.grad_token and reference() is None:
            tracked.grad_token = UNKNOWN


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
            and readable(grad)
        ):
            owners.append(tracked)
            dense.append(grad)
        elif readable(grad):
            detailed.append((tracked, grad))
        elif (piece := _piece_of(grad)) is not None:
            pieces.append((tracked, piece))
        else:
            grads[tracked.id] = tracked.stats = UNREAD
            context.miss("gradients", UNREADABLE)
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


def _piece_of(grad: Tensor) -> Piece | None:
    sharded = is_dtensor(grad) and not lacking(FSDP2)
    return piece_of(grad) if sharded and readable(local_part(grad)) else None


def rescaled(context: Context, params: list[Live], factor: float) -> Grads:
    """Snapshots after a multiplication by a known factor, without a second look if steady."""
    if context.registry.any_sharded and any(tracked.read_shards for _, tracked in params):
        return measure(context, params)
    changes = changed(context, params)
    known = all(t.stats is not None and t.stats.brief and not t.stats.unread for t, _ in changes)
    if context.traced or not known or not 0 < factor < math.inf:
        return snapshots(context, changes)
    grads: Grads = {}
    for tracked, _ in changes if factor != 1 else ():
        norm = tracked.stats.norm * factor if tracked.stats is not None else 0.0
        grads[tracked.id] = tracked.stats = Stats(0.0, norm, norm, True)
    return grads


def grad_of(tensor: Tensor) -> Tensor | None:
    return _autograds_grad(tensor) if tensor.is_leaf else None
