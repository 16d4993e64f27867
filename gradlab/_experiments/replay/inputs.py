"""Changes each argument of a model, and each part that no call picks, to see if it counts."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from gradlab._experiments.replay import calls
from gradlab._experiments.replay.bench import Array, Bench, along, on_host
from gradlab._experiments.replay.tape import CannotReplay, ModelCall, Op, Value, substituted
from gradlab._trace.model import SiteId
from gradlab._trace.replays import InputUse

_MOST_RUNS = 8


def measure(bench: Bench, tape: list[Op], proven: set[Value]) -> Iterator[InputUse]:
    """The `tape` also has calls that lead to no loss. `proven` values have changed a prediction."""
    escaped = _escaped(tape)
    wiring, runs, traced, seen = bench.wiring, 0, 0, set()
    reaching = wiring.upstream(wiring.roots)
    targets = wiring.upstream(p.target for p in wiring.predictions if p.target)
    numbers = wiring.upstream(wiring.entries)
    with_layers = {op.model for op in wiring.ops if wiring.is_layer(op)}
    for model in (model for model in wiring.models if model in with_layers):
        for name, value in model.arguments.items():
            if (model.site, name) in seen or not _varies(value):
                continue
            seen.add((model.site, name))
            use = InputUse(name, model.name, model.site, tuple(value.shape))
            use.tokens, use.escaped = not value.dtype.is_floating_point, value in escaped
            if value not in reaching:
                use.escaped |= model in wiring.with_unseen_data
                use.used, use.connected = None if use.escaped else False, False
                use.receiver = model.receivers.get(value, (0, None))[1]
                use.repeated = _read_in_its_place(bench, model, value)
                if (traced := traced + 1) <= _MOST_RUNS:
                    use.last_read, use.next_call = _end_of_trail(tape, model, value)
            elif value not in escaped and (left := _left_out(bench, value)):
                use.axis, unread, use.picked = left
                use.unread = tuple(np.flatnonzero(unread).tolist()[:256])
                use.used = _matters(bench, value, along(unread, use.axis, len(value.shape)))
            elif value in proven or value in targets or not _is_safe(value, numbers):
                use.used = True
            elif (runs := runs + 1) <= _MOST_RUNS:
                use.used = _matters(bench, value, None)
            yield use


def any_unnamed_is_unused(bench: Bench) -> bool:
    """Of the tensors inside an argument, such as a dict, which may hold more than a model needs."""
    wiring = bench.wiring
    inside = {v for model in wiring.models for v in set(model.given) - {*model.arguments.values()}}
    return any(map(_varies, inside - wiring.upstream(wiring.roots)))


def _escaped(tape: list[Op]) -> set[Value]:
    """The data that Python or an unrecorded call may have passed on."""
    found: set[Value] = set()
    for op in reversed(tape):
        found.update(value for value in op.needs if value.escaped and not value.learned)
        if any(v in found or (v.escaped and not v.learned) for v in op.outputs):
            found.update(op.reads)
    given = (v for op in tape if op.model for v in op.model.arguments.values())
    return found.union(value for value in given if value.escaped)


def _end_of_trail(tape: list[Op], model: ModelCall, leaf: Value) -> list[SiteId | None]:
    """The model's last call that has a part in it, and the call after that."""
    reached = {leaf}
    end: list[SiteId | None] = [None, None]
    for op, following in itertools.pairwise(op for op in tape if op.model is model):
        if not reached.isdisjoint(op.reads):
            reached.update(op.outputs)
            end = [op.site, following.site]
    return end


def _read_in_its_place(bench: Bench, model: ModelCall, unused: Value) -> SiteId | None:
    """Where the one argument like it that is read repeatedly is read, in the unused one's turn."""
    kind, readers = (unused.dtype, len(unused.shape)), bench.wiring.readers
    alike = [v for v in model.arguments.values() if (v.dtype, len(v.shape)) == kind]
    unread = [value for value in alike if not readers.get(value)]
    sites = []
    for value in (value for value in alike if value not in unread):
        reads, operands = readers[value], list[Value]()
        substituted([(op.args, op.kwargs) for op in reads], Value, operands.append)
        if 1 < operands.count(value) <= 1 + len(unread) and len({op.name for op in reads}) == 1:
            sites.append(reads[0 if alike.index(unread[0]) < alike.index(value) else -1].site)
    return sites[0] if len(sites) == 1 else None


def _varies(value: Value) -> bool:
    """One that is the same throughout, as a mask that hides nothing, has nothing to say."""
    tensor = value.tensor
    if tensor is None or tensor.layout is not torch.strided or value.size < 2:
        return False
    return bool((tensor != tensor[(0,) * tensor.dim()]).any())


def _is_safe(value: Value, numbers: set[Value]) -> bool:
    """Whether it can be changed. Lengths and edges decide shapes, and count as used."""
    return value in numbers or value.dtype is torch.bool or value.dtype.is_floating_point


def _left_out(bench: Bench, leaf: Value) -> tuple[int, Array, SiteId | None] | None:
    """The axis and the places along it that no slice takes. Each element's number is followed."""
    wiring = bench.wiring

    def only_picks(op: Op, value: Value) -> bool:
        is_fixed = all(other in bench.player.leaves for other in op.needs[1:])
        names = calls.PICKS | calls.KEEP_NUMBERS
        return op.name in names and op.needs[0] is value and is_fixed and not op.outputs[0].learned

    if not all(only_picks(op, leaf) for op in wiring.readers[leaf]):
        return None
    device = bench.player.leaves[leaf].device
    numbered = {leaf: torch.arange(leaf.size, device=device).view(leaf.shape)}
    read, site = np.zeros(leaf.size, bool), None
    for op in wiring.ops:
        for value in (value for value in op.reads if value in numbered):
            if not only_picks(op, value):
                read[on_host(numbered[value]).ravel()] = True
            elif op.name in calls.CASTS:
                numbered[op.outputs[0]] = numbered[value]
            else:
                site = op.site if site is None and op.name in calls.PICKS else site
                operands = bench.player.leaves | {value: numbered[value].contiguous()}
                numbered.update(zip(op.outputs, bench.player.call(op, operands), strict=True))
    for axis in range(len(leaf.shape) - 1, 0, -1):
        others = tuple(other for other in range(len(leaf.shape)) if other != axis)
        unread = ~read.reshape(leaf.shape).any(others)
        if unread.any():
            return axis, np.asarray(unread), site
    return None


def _matters(bench: Bench, leaf: Value, where: Array | None) -> bool | None:
    """None if it could not be changed. Half of the rows change, as a new order may not count."""
    wiring = bench.wiring
    axis = next(axis for axis, size in enumerate(leaf.shape) if size > 1)
    if where is None:
        where = along(np.arange(leaf.shape[axis]) % 2 == 0, axis, len(leaf.shape))
    changes = bench.changed_input(leaf, axis, where)
    if torch.equal(changes[leaf], bench.player.leaves[leaf]):
        return None
    watched = {*wiring.roots, *(prediction.value for prediction in wiring.predictions)}
    try:
        for op, values in bench.player.steps(changes, hold=False):
            for value in watched.intersection(op.outputs):
                if not torch.equal(values[value], bench.plain[value]):
                    return True
    except CannotReplay:
        return True  # it decides a shape
    return False
