"""Joins the ranks' parts of sharded gradients into snapshots of the whole."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from gradlab._analysis.facts import grouped
from gradlab._capture.context import Context
from gradlab._capture.distributed.dtensors import Place, is_dtensor, local_part, place_of, ranks_of
from gradlab._capture.distributed.exchange import Ranks, all_ranks
from gradlab._capture.measure import snapshots
from gradlab._capture.measure.norms import SMALLEST, norms
from gradlab._capture.measure.tensors import HEAD, from_raw, is_summable, readable, summarize
from gradlab._capture.state.registry import Live, Tracked
from gradlab._capture.torch_internals import FSDP2, lacking
from gradlab._trace.model import UNREAD, Grads, ParamId, RawTensor, Stats
from gradlab._trace.record import UNREADABLE

Piece = tuple[int, Tensor]  # where it starts in the flattened gradient, and its values
Part = tuple[Place, Stats]
_LARGEST_SUMMAND = 1 << 16  # values. The norm of a sum takes them all, so they go through the store


class SharedParts:
    """Gradients that change a part at a time. Ranks send only the parts that have changed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys: dict[Ranks, list[int]] = defaultdict(list)  # by the ranks that hold them
        self._shapes: list[tuple[int, ...]] = []
        self._parts: dict[int, dict[int, Part]] = defaultdict(dict)  # on the rank that joins them
        self.whole: dict[int, Stats | None] = {}

    def add(self, holders: list[int], shape: tuple[int, ...]) -> int:
        """The key of one more gradient, which these ranks hold between them."""
        self._keys[tuple(sorted(holders))].append(key := len(self._shapes))
        self._shapes.append(shape)
        return key

    def share(self, own: dict[int, Part | None], moment: str) -> set[int]:
        """The keys that have changed on any rank.

        If a rank is missing or is at another call, the watch ends: its part cannot be guessed.
        """
        context, changed = self._context, set[int]()
        kinds = tuple[str, dict[int, Part | None]], dict[int, Stats | None]
        for ranks, keys in self._keys.items():
            message = f"{moment} {len(self._shapes)}", {k: own[k] for k in keys if k in own}
            if (whole := context.exchange.combine(ranks, message, kinds, self._join)) is None:
                context.guard.stand_down(
                    "another rank did not send its shards of FSDP1's gradients"
                )
                return set()
            self.whole |= whole
            changed.update(whole)
        return changed

    def _join(
        self, messages: list[tuple[str, dict[int, Part | None]]]
    ) -> dict[int, Stats | None] | None:
        if len({moment for moment, _ in messages}) > 1:
            return None
        for sender, (_, parts) in enumerate(messages):
            for key, part in parts.items():
                self._parts[key].pop(sender, None)
                if part is not None:
                    self._parts[key][sender] = part
        changed = {key: [*self._parts[key].values()] for _, parts in messages for key in parts}
        return {k: _join(parts, self._shapes[k]) if parts else None for k, parts in changed.items()}

    def clear(self, key: int, to_none: bool) -> None:
        """What `zero_grad` does on every rank."""
        held, whole = self._parts.pop(key, {}), self.whole.pop(key, None)
        if not to_none and whole is not None:
            self._parts[key] = {rank: (place, _zeroed(s)) for rank, (place, s) in held.items()}
            self.whole[key] = _zeroed(whole)


def _zeroed(stats: Stats) -> Stats:
    raw = stats.raw and RawTensor(stats.raw.dtype, stats.raw.shape, bytes(len(stats.raw.data)))
    return Stats(0.0, 0.0, 0.0, head=(0.0,) * len(stats.head), raw=raw)


def flat_place(tracked: Tracked, start: int, values: Tensor) -> Place:
    return Place((math.prod(tracked.info.shape),), (start,), (values.numel(),))


def whole_gradients(context: Context, pieces: list[tuple[Tracked, Piece]]) -> Grads:
    """For an engine that spreads flat gradients over all the ranks."""
    blocks = {t: (flat_place(t, start, values), values) for t, (start, values) in pieces}
    return _joined(context, all_ranks(), blocks)


def whole_dtensors(context: Context, grads: dict[Tracked, Tensor]) -> Grads:
    """Each is joined within its own mesh: another stage of a pipeline may use the same names."""
    found: Grads = {}
    meshes: dict[Ranks, dict[Tracked, tuple[Place, Tensor]]] = defaultdict(dict)
    for tracked, grad in grads.items():
        place, values = None if lacking(FSDP2) else place_of(grad), local_part(grad)
        if place and readable(values) and not (place.summand and grad.numel() > _LARGEST_SUMMAND):
            meshes[ranks_of(grad)][tracked] = place, values
        else:
            found[tracked.id] = UNREAD
            context.miss("gradients", UNREADABLE)
    for ranks, blocks in meshes.items():
        found |= _joined(context, ranks, blocks)
    return found


def _joined(context: Context, ranks: Ranks, blocks: dict[Tracked, tuple[Place, Tensor]]) -> Grads:
    """Every rank must call this at the same point. If one does not, this rank's part stands in."""
    context.update_names()
    filled = {tracked: block for tracked, block in blocks.items() if block[1].numel()}
    summands = {t: summarize(v, True, t.scale) for t, (p, v) in filled.items() if p.summand}
    rest = [tracked for tracked in filled if tracked not in summands]
    measured = _at_depth(context, rest, [filled[tracked][1] for tracked in rest])
    found = summands | dict(zip(rest, measured, strict=True))
    own = {t.info.name: (t.info.shape, (filled[t][0], stats)) for t, stats in found.items()}
    join = partial(_join_by_name, context.options.tensors)
    kinds = dict[str, tuple[tuple[int, ...], Part]], dict[str, Stats]
    if (whole := context.exchange.combine(ranks, own, kinds, join)) is None:
        context.miss("gradients", "other ranks' shards")
        whole = join([own])
    return {t.id: whole.get(t.info.name) or Stats(0.0, 0.0, 0.0) for t in blocks}


def _at_depth(context: Context, owners: list[Tracked], parts: list[Tensor]) -> list[Stats]:
    """In a steady step, only the norm of each ordinary part."""
    known: list[Stats | None] = [None] * len(parts)
    if not context.thread.loop.sampling.measured and all(map(is_summable, parts)):
        for index, norm in enumerate(norms(context.readings, parts)):
            if SMALLEST < norm < math.inf:
                known[index] = Stats(0.0, size := norm / owners[index].scale, size, True)
    rest = [index for index, stats in enumerate(known) if stats is None]
    owners, parts = [owners[index] for index in rest], [parts[index] for index in rest]
    detailed = iter(snapshots.whole(context.readings, owners, parts, context.options.tensors))
    return [stats or next(detailed) for stats in known]


def moved_anywhere(
    context: Context, sharded: list[Live], ratios: dict[ParamId, float] | None
) -> dict[ParamId, float] | None:
    """The update ratios, with those of parameters that moved only in other ranks' shards.

    None, given or returned, says that some rank was in a steady step and did not measure.
    """
    everyone, kind = all_ranks(), dict[str, float] | None
    meshes = grouped(sharded, lambda live: ranks_of(live[0]) if is_dtensor(live[0]) else everyone)
    for ranks, params in meshes.items():
        ids, own = {tracked.info.name: tracked.id for _, tracked in params}, None
        if ratios is not None:
            own = {name: ratios[param] for name, param in ids.items() if param in ratios}
        anywhere = context.exchange.combine(ranks, own, (kind, kind), _first_of_each)
        if anywhere is None and context.exchange.answered:
            ratios = None
        elif ratios is not None and anywhere:
            ratios = ratios | {ids[name]: anywhere[name] for name in ids if name in anywhere}
    return ratios


def _first_of_each(messages: list[dict[str, float] | None]) -> dict[str, float] | None:
    if None in messages:
        return None
    return {name: ratio for own in reversed(messages) for name, ratio in (own or {}).items()}


def _join_by_name(
    keep_values: bool, messages: list[dict[str, tuple[tuple[int, ...], Part]]]
) -> dict[str, Stats]:
    sent = grouped((item for message in messages for item in message.items()), lambda item: item[0])
    whole = {name: _join([p for _, (_, p) in own], own[0][1][0]) for name, own in sent.items()}
    return whole if keep_values else {name: replace(s, raw=None) for name, s in whole.items()}


def _join(sent: list[Part], shape: tuple[int, ...]) -> Stats:
    blocks = [*map(_one_block, grouped(sent, lambda part: part[0].offset).values())]
    parts = [stats for _, stats in blocks]
    sizes = [part.absmax for part in parts]
    norm = math.hypot(*(part.norm for part in parts))
    if any(part.brief for part in parts) and all(map(math.isfinite, sizes)):
        return Stats(0.0, norm, norm, True)
    first = {
        index: value
        for place, stats in blocks
        for index, value in zip(_first_indexes(place), stats.head, strict=False)
    }
    return Stats(
        sum=sum(part.sum for part in parts),
        norm=norm,
        absmax=math.nan if any(map(math.isnan, sizes)) else max(sizes),
        head=tuple(first[index] for index in range(HEAD) if index in first),
        raw=_values(blocks, shape),
    )


def _one_block(parts: list[Part]) -> Part:
    """Adds up its summands. Of replicas one will do, and one that is not finite comes first."""
    distinct = {part[0].summand: part for part in sorted(parts, key=lambda p: not p[1].finite)}
    if () in distinct:
        return distinct[()]
    summands = [from_raw(s.raw) * place.factor for place, s in distinct.values() if s.raw]
    return parts[0][0], summarize(sum(summands[1:], summands[0]), keep_values=True)


def _first_indexes(place: Place) -> list[int]:
    """Where the block's first values are in the flattened whole."""
    if not place.size:
        return [0]
    local = np.unravel_index(np.arange(min(HEAD, math.prod(place.size))), place.size)
    moved = [axis + offset for axis, offset in zip(local, place.offset, strict=True)]
    indexes: list[int] = np.ravel_multi_index(moved, place.whole, mode="clip").tolist()
    return indexes


def _values(blocks: list[Part], shape: tuple[int, ...]) -> RawTensor | None:
    """None unless all of them were kept."""
    kept = [(place, stats.raw) for place, stats in blocks if stats.raw is not None]
    if not kept or sum(math.prod(place.size) for place, _ in kept) != math.prod(shape):
        return None
    place, raw = kept[0]
    whole = np.empty(place.whole, f"V{len(raw.data) // math.prod(place.size)}")
    for place, raw in kept:
        block = tuple(map(slice, place.offset, np.add(place.offset, place.size)))
        whole[block] = np.frombuffer(raw.data, whole.dtype).reshape(place.size)
    return RawTensor(raw.dtype, shape, whole.tobytes())
