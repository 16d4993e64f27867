"""Finds the gradients that have changed, and takes their snapshots at the loop's depth."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.distributed.dtensors import is_dtensor, local_part
from gradlab._capture.measure.snapshots import are_ordinary, awaited_norms, brief, whole
from gradlab._capture.measure.tensors import all_summable, is_summable, readable
from gradlab._capture.state.registry import Live, Tracked
from gradlab._capture.torch_internals import autograds_grad, version_of
from gradlab._capture.training.shards import whole_dtensors
from gradlab._trace.events import Backward
from gradlab._trace.model import UNREAD, Grads, Stats
from gradlab._trace.record import UNREADABLE

Changes = dict[Tracked, Tensor | None]
ONLY_NONE = {type(None)}
UNKNOWN = (0, -1)  # a token that no gradient has


def changed(context: Context, params: Iterable[Live]) -> Changes:
    """The gradients that are not as last seen, which from now on count as seen."""
    changes: Changes = {}
    if edited := context.thread.loop.edits.grads_edited:
        for _, tracked in (params := [*params]):
            # Writes through `.data` change neither the tensor nor its version.
            if edited.pop(tracked.id, None) and tracked.grad_token:
                tracked.grad_token = UNKNOWN
    for tensor, tracked in params:
        if not tensor.is_leaf or (grad := autograds_grad(tensor)) is None:
            if tracked.grad_token:
                tracked.grad_token = changes[tracked] = None
        elif (token := (id(grad), version_of(grad))) != tracked.grad_token:
            if tracked.sharded and is_dtensor(grad):
                token = (token[0], token[1] + version_of(local_part(grad)) + 1)
                if token == tracked.grad_token:
                    continue
            tracked.grad_token, changes[tracked] = token, grad
    return changes


def were_zeroed(context: Context, params: Iterable[Live]) -> bool:
    """Whether some of their gradients have changed since they were last seen, all to zeros."""
    held = ((grad_of(tensor), tracked.grad_token) for tensor, tracked in params)
    edited = [g for g, token in held if g is not None and (id(g), version_of(g)) != token]
    if not edited:
        return False
    looks = context.readings.conditions(edited)
    context.readings.fetch()
    return all(look() == "zero" for look in looks)


def last_pass(context: Context) -> Backward | None:
    """The latest of this loop's passes that add to `.grad`."""
    events, loop = reversed(context.record.events), context.thread.loop.number
    passes = (event for event in events if type(event) is Backward)
    return next((event for event in passes if event.accumulates and event.loop == loop), None)


def references(holders: Iterable[Live]) -> list[tuple[Tracked, weakref.ref[Tensor]]]:
    """To the gradients that there are, for `forget_freed`."""
    return [
        (tracked, weakref.ref(grad))
        for weight, tracked in holders
        if (grad := grad_of(weight)) is not None
    ]


def forget_freed(earlier: list[tuple[Tracked, weakref.ref[Tensor]]]) -> None:
    """A new gradient may have taken a freed one's address, and so its token."""
    for tracked, reference in earlier:
        if tracked.grad_token and reference() is None:
            tracked.grad_token = UNKNOWN


def measure(context: Context, params: list[Live], force: bool = False) -> Grads:
    """Snapshots of the gradients that a call has changed, or with `force` of all of them."""
    if force:
        for _, tracked in params:
            tracked.grad_token = tracked.grad_token and UNKNOWN
    changes = changed(context, params)
    grads = snapshots(context, changes) if changes else {}
    return grads | _from_shards(params) if context.registry.any_sharded else grads


def credit(context: Context, backward: Backward) -> None:
    """Give an earlier pass what has changed since the last event, as it was completed only now."""
    changes, known = (
        changed(context, context.loops.params(context.thread.loop)),
        {*backward.reached},
    )
    for tracked in changes:
        if tracked.id not in known:
            tracked.passes += 1
            backward.reached += (tracked.id,)
    context.readings.then(backward.grads.update, snapshots(context, changes))


def _from_shards(params: list[Live]) -> Grads:
    read = next((tracked.read_shards for _, tracked in params if tracked.read_shards), None)
    return read({tracked.id for _, tracked in params}) if read is not None else {}


def snapshots(context: Context, changes: Changes) -> Grads:
    """Whole ones in a measured step. In a steady one, only the norm of each ordinary gradient.

    On a device, a steady step's result is filled in when the readings are next fetched. Until
    then the parameters' `stats` are out of date too.
    """
    grads: Grads = {}
    readings, owners, found = context.readings, [*changes], [*changes.values()]
    steady = not context.thread.loop.sampling.measured
    if context.registry.any_sharded:
        _one_by_one(context, grads, changes, steady)
    elif ONLY_NONE.issuperset(map(type, found)):
        readings.then(store_cleared, grads, owners)
    elif not all_summable(found):
        _one_by_one(context, grads, changes, steady)
    elif not steady:
        _whole(context, grads, owners, found)
    else:
        _brief(context, grads, owners, found)
    if readings.waiting and context.needs_numbers:
        readings.fetch()
    return grads


def _one_by_one(context: Context, grads: Grads, changes: Changes, steady: bool) -> None:
    """Sort gradients of all kinds by the way that they can be measured, if at all."""
    readings = context.readings
    spread, dense, detailed = {}, {}, {}
    for tracked, grad in changes.items():
        if tracked.engine_holds_grad:
            continue
        if grad is None:
            readings.then(store_cleared, grads, [tracked])
        elif steady and type(grad) is Tensor and is_summable(grad) and grad.numel():
            dense[tracked] = grad
        elif readable(grad):
            detailed[tracked] = grad
        elif is_dtensor(grad):
            spread[tracked] = grad
        else:
            readings.then(_store, grads, [tracked], [UNREAD])
            context.miss("gradients", UNREADABLE)
    if dense:
        _brief(context, grads, [*dense], [*dense.values()])
    if detailed:
        _whole(context, grads, [*detailed], [*detailed.values()])
    if spread:
        readings.fetch()
        grads |= whole_dtensors(context, spread)
        for tracked in spread:
            tracked.stats = grads[tracked.id]


def _brief(context: Context, grads: Grads, owners: list[Tracked], found: list[Any]) -> None:
    sizes = awaited_norms(context.readings, found)
    if not are_ordinary(sizes):
        odd = [index for index, size in enumerate(sizes) if not are_ordinary([size])]
        _whole(context, grads, [owners[i] for i in odd], [found[i] for i in odd])
        rest = sorted({*range(len(sizes))} - {*odd})
        owners, sizes = [owners[i] for i in rest], [sizes[i] for i in rest]
    context.readings.then(store_norms, grads, owners, sizes)


def store_norms(grads: Grads, owners: list[Tracked], sizes: list[float]) -> None:
    _store(grads, owners, brief(owners, sizes))


def _whole(context: Context, grads: Grads, owners: list[Tracked], found: list[Any]) -> None:
    measured = whole(context.readings, owners, found, context.options.tensors)
    for tracked, stats in zip(owners, measured, strict=True):
        if stats.absmax == 0:
            tracked.scale = 1.0
        if stats != tracked.stats:
            grads[tracked.id] = tracked.stats = stats


def _store(grads: Grads, owners: list[Tracked], found: Iterable[Stats]) -> None:
    for tracked, stats in zip(owners, found, strict=True):
        grads[tracked.id] = tracked.stats = stats
        if not stats.absmax:
            tracked.scale = 1.0


def store_cleared(grads: Grads, owners: list[Tracked]) -> None:
    for tracked in owners:
        grads[tracked.id] = tracked.stats = None
        tracked.scale = 1.0


def rescaled(context: Context, params: list[Live], factor: Callable[[], float]) -> Grads:
    """Snapshots after a multiplication, without a second look unless the step is traced.

    `factor` is asked once the readings that are now awaited have arrived.
    """
    if context.traced or context.registry.any_sharded:
        return measure(context, params)
    grads: Grads = {}
    owners = [*changed(context, params)]
    context.readings.then(lambda: store_rescaled(grads, owners, factor()))
    return grads


def store_rescaled(grads: Grads, owners: list[Tracked], factor: float) -> None:
    if factor == 1:
        return
    for tracked in owners:
        if (stats := tracked.stats) is not None and not (stats.unread or stats.zero):
            grads[tracked.id] = tracked.stats = _multiplied(stats, factor)


def _multiplied(stats: Stats, factor: float) -> Stats:
    norm = stats.norm * factor
    if stats.brief or stats.imag_sum is not None:
        return Stats(0.0, norm, norm, True)
    head = tuple(value * factor for value in stats.head)
    return Stats(stats.sum * factor, norm, stats.absmax * factor, head=head)


def grad_of(tensor: Tensor) -> Tensor | None:
    return autograds_grad(tensor) if tensor.is_leaf else None
