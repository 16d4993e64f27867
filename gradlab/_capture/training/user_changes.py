"""Makes events of what the user's own code did to gradients and weights since the last event."""

from collections import defaultdict

from gradlab._capture.context import Context
from gradlab._capture.distributed.exchange import world
from gradlab._capture.measure.weight_samples import WeightSample, changes
from gradlab._capture.state.registry import Live, Tracked
from gradlab._capture.state.user_edits import Access
from gradlab._capture.training import gradients
from gradlab._capture.training.steps import after_update, count_update, steps_on_the_stack
from gradlab._trace.events import Edit, Read, Step, Write, ZeroGrad
from gradlab._trace.model import Grads, ParamId, SiteId
from gradlab._trace.record import UNREADABLE


def catch_up(context: Context, own: list[Live] | None = None, thorough: bool = False) -> None:
    """Compare `.grad` and the weights with their last known state. It precedes every event.

    A call that concerns only its `own` parameters looks at no others, unless the user's code was
    seen to touch some. In a steady step an update by hand is costly to see, and is looked for only
    when `thorough`.
    """
    loop, registry = context.thread.loop, context.registry
    edits, traced = loop.edits, loop.sampling.traced
    context.log.close()
    registry.params.report_deaths()
    if loop.open_step is not None and not steps_on_the_stack():
        loop.abandon_step()
    if loop.open_pass is not None and (open_pass := loop.around_this_call()):
        found = gradients.changed(context, context.loops.params(loop) if own is None else own)
        arrived: gradients.Changes = {
            t: g for t, g in found.items() if g is not None and t not in open_pass.fed
        }
        open_pass.fed.update(arrived)
        open_pass.grads.append(gradients.snapshots(context, arrived))
        _record_edits(context, {t: g for t, g in found.items() if t not in arrived}, {})
        return
    if thorough:
        if traced and (ranks := world())[1] > 1:
            context.record.rank, context.record.world_size = ranks
        context.update_names()
    if not edits.by_hand and (not traced or (own is not None and not edits.any())):
        if registry.freed and not traced:
            _take_freed(context)
        if own is None:
            own = [*context.loops.params(loop)] if edits.assigns else context.loops.holders(loop)
        if own and (edited := gradients.changed(context, own)):
            _record_edits(context, edited, {})
        return
    context.readings.fetch()
    params = [*context.loops.params(loop)]
    if not traced and not thorough:
        params = [live for live in params if not live[1].by_hand]  # their step may be half done
    elif not traced:
        _suspect_data_writes(context, params)
    for access, read in _by_access(edits.grads_read).items():
        context.emit(Read(site=access.site, params=read, whole=access.whole))
    if edits.activation_read is not None:
        context.emit(Read(site=edits.activation_read.site, whole=True))
    _record_writes(context, params, _take_freed(context) if traced or thorough else [])
    accesses = dict(edits.grads_edited)
    _record_edits(context, gradients.changed(context, params), accesses)
    if loop.sampling.traced or thorough:
        edits.clear()


def remember_weights(context: Context) -> None:
    """Start looking out for updates that no optimizer announces."""
    for tensor, tracked in context.loops.params(context.thread.loop):
        unannounced = tracked.passes and tracked.stats and not (tracked.stepped or tracked.sharded)
        if unannounced and tracked.weights is None:
            tracked.weights = WeightSample.of(tensor)


def _take_freed(context: Context) -> list[Tracked]:
    freed, own = context.registry.freed, (None, context.thread.loop.number)
    taken = [tracked for tracked in freed if tracked.loop in own]
    freed[:] = [tracked for tracked in freed if tracked.loop not in own]
    return taken


def _suspect_data_writes(context: Context, params: list[Live]) -> None:
    """In a steady step, `grad.data.zero_()` leaves no sign but the values."""
    fed = [(t, gradients.grad_of(w)) for w, t in params if t.stats is not None and not t.stats.zero]
    held = [(tracked, grad) for tracked, grad in fed if grad is not None]
    looks = context.readings.conditions([grad for _, grad in held])
    context.readings.fetch()
    for (tracked, _), look in zip(held, looks, strict=True):
        if look() == "zero":
            tracked.grad_token = gradients.UNKNOWN


def _record_edits(
    context: Context, edited: gradients.Changes, accesses: dict[ParamId, Access]
) -> None:
    if not edited:
        return
    context.thread.loop.is_plain = False
    if context.readings.waiting and all(grad is None for grad in edited.values()):
        # `p.grad = None` needs no number, so it need not wait for a device.
        ids, grads = tuple(t.id for t in edited), gradients.snapshots(context, edited)
        context.emit(ZeroGrad(params=ids, by="hand", grads=grads))
        return
    context.readings.fetch()
    had = {tracked.id: tracked.stats for tracked in edited}
    found = gradients.snapshots(context, edited)
    context.readings.fetch()
    context.thread.loop.edits.assigns |= None in had.values()
    groups: dict[tuple[bool, Access], Grads] = defaultdict(dict)
    for param, stats in found.items():
        cleared = had[param] is not None and (stats is None or stats.zero)
        groups[cleared, accesses.get(param, Access(None, whole=had[param] is None))][param] = stats
    for (cleared, access), grads in groups.items():
        if cleared:
            context.thread.loop.edits.by_hand |= any(grads.values())  # zeroed, and not removed
            context.emit(ZeroGrad(site=access.site, params=tuple(grads), by="hand", grads=grads))
        else:
            context.emit(Edit(site=access.site, replaced=access.whole, grads=grads))


def _record_writes(context: Context, params: list[Live], freed: list[Tracked]) -> None:
    loop = context.thread.loop
    edits = loop.edits
    written: dict[ParamId, Access] = {}
    applied: list[Tracked] = []
    site: SiteId | None = None
    watched = [(w, t) for w, t in params if t.weights and (loop.sampling.traced or t.by_hand)]
    now = [(tracked, WeightSample.of(weight)) for weight, tracked in watched]
    now += [
        (tracked, edits.updated[tracked.id]) for tracked in freed if tracked.id in edits.updated
    ]
    ratios, unknown = _moved(now)
    if not loop.sampling.traced:  # such a loop has ended, and is taken to have made its last update
        unknown.update((tracked.id, True) for tracked in freed if tracked.by_hand)
    may_have_changed = ratios or unknown or edits.weights_written
    candidates = [*(tracked for _, tracked in params), *freed] if may_have_changed else []
    for tracked in candidates:
        if tracked.engine_holds_grad and not tracked.read_shards:  # it swaps its weights in and out
            continue
        access = edits.weights_written.get(tracked.id)
        if not tracked.passes and access is not None and not loop.counter.steps:
            tracked.info.initialized = access.site
            continue
        if access is None and tracked.id not in ratios and not unknown.get(tracked.id):
            continue
        was_read = tracked.id in edits.grads_read
        if access is not None and unknown.get(tracked.id) is False and not was_read:
            continue  # offloaded weights that come back
        if not tracked.stepped and was_read:
            tracked.by_hand = edits.by_hand = True
        if tracked.by_hand and tracked.stats is not None:
            applied.append(tracked)
            tracked.applied_passes, tracked.info.transient = tracked.passes, False
            site = access.site if access is not None else site
        else:
            written[tracked.id] = access or Access(None)
    for access, changed in _by_access(written).items():
        context.emit(Write(site=access.site, params=changed))
    if any(t.by_hand and not sample.readable for t, sample in now):
        context.miss("weight_changes", UNREADABLE)
    if applied:
        held = tuple(tracked.id for tracked in applied)
        step = Step(site=site, params=held, measured=unknown.keys().isdisjoint(held))
        step.update_ratios = {param: ratios[param] for param in held if param in ratios}
        step.moved = tuple(step.update_ratios)
        count_update(context, step)
        after_update(context, by_hand=True)


def _moved(
    now: list[tuple[Tracked, WeightSample]],
) -> tuple[dict[ParamId, float], dict[ParamId, bool]]:
    """Compare each with its last sample, which is renewed.

    Gives the size of each change and, for weights that cannot be read, whether there was a write.
    """
    pairs, unknown = {}, {}
    for tracked, sample in now:
        before = tracked.weights
        if before is not None and (tracked.read_shards or not tracked.engine_holds_grad):
            tracked.weights = sample
            if before.readable and sample.readable:
                pairs[tracked.id] = before, sample
            else:
                unknown[tracked.id] = before.version != sample.version
    found = zip(pairs, changes([*pairs.values()]), strict=True)
    return {param: ratio for param, ratio in found if ratio is not None}, unknown


def _by_access(accesses: dict[ParamId, Access]) -> dict[Access, tuple[ParamId, ...]]:
    groups = defaultdict(list)
    for param, access in accesses.items():
        groups[access].append(param)
    return {access: tuple(params) for access, params in groups.items()}
