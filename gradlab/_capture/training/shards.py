"""Joins the ranks' parts of sharded gradients into snapshots of the whole."""

import math
from collections import defaultdict

import msgspec
from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.measure import snapshots
from gradlab._capture.measure.norms import SMALLEST, norms
from gradlab._capture.measure.tensors import HEAD, is_summable
from gradlab._capture.state.registry import Tracked
from gradlab._trace.model import Grads, ParamId, RawTensor, Stats

Piece = tuple[int, Tensor]  # where it starts in the flattened gradient, and its values
Part = tuple[int, Stats | None]  # where it starts, and its snapshot


class SharedParts:
    """Every rank's latest part of each gradient. Ranks send only the parts that have changed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._parts: list[dict[int, Part]] = []  # for each gradient, by rank

    def add(self, holders: list[int]) -> int:
        """The key of one more gradient, which these ranks hold between them."""
        self._parts.append(dict.fromkeys(holders, (0, None)))
        return len(self._parts) - 1

    def share(self, own: dict[int, Part], moment: str) -> set[int]:
        """The keys that have changed on any rank.

        If a rank is missing or is at another call, the watch ends: its part cannot be guessed.
        """
        context, place = self._context, f"{moment} {len(self._parts)}"
        sent = context.exchange.gather(msgspec.msgpack.encode((place, own)))
        messages = [_decode_parts(message) for message in sent or ()]
        if not messages or any(other != place for other, _ in messages):
            context.guard.stand_down("another rank did not send its shards of FSDP1's gradients")
            return set()
        changed = set()
        for rank, (_, parts) in enumerate(messages):
            for key, part in parts.items():
                if rank in self._parts[key]:
                    self._parts[key][rank] = part
                    changed.add(key)
        return changed

    def clear(self, key: int, to_none: bool) -> None:
        """What `zero_grad` does on every rank."""
        for rank, (start, stats) in self._parts[key].items():
            self._parts[key][rank] = start, None if to_none or stats is None else _zeroed(stats)

    def whole(self, key: int, shape: tuple[int, ...]) -> Stats | None:
        held = sorted((start, rank, s) for rank, (start, s) in self._parts[key].items() if s)
        parts = [stats for _, _, stats in held]
        size = sum(math.prod(part.raw.shape) for part in parts if part.raw)
        return _join(parts, shape, whole=size == math.prod(shape)) if parts else None


def _zeroed(stats: Stats) -> Stats:
    raw = stats.raw and RawTensor(stats.raw.dtype, stats.raw.shape, bytes(len(stats.raw.data)))
    return Stats(0.0, 0.0, 0.0, head=(0.0,) * len(stats.head), raw=raw)


def _decode_parts(message: bytes) -> tuple[str, dict[int, Part]]:
    return msgspec.msgpack.decode(message, type=tuple[str, dict[int, Part]])


def whole_gradients(context: Context, pieces: list[tuple[Tracked, Piece]]) -> Grads:
    """Every rank must call this at the same point. If one does not, this rank's part stands in."""
    context.update_names()
    filled = [(tracked, piece) for tracked, piece in pieces if piece[1].numel()]
    found = _at_depth(context, [t for t, _ in filled], [values for _, (_, values) in filled])
    own = {
        t.info.name: (start, stats) for (t, (start, _)), stats in zip(filled, found, strict=True)
    }
    messages = context.exchange.gather(msgspec.msgpack.encode(own))
    if messages is None:
        context.miss("gradients", "other ranks' shards")
    ranks = [msgspec.msgpack.decode(m, type=dict[str, tuple[int, Stats]]) for m in messages or ()]
    parts: dict[str, dict[int, Stats]] = defaultdict(dict)
    for rank in ranks or [own]:
        for name, (start, stats) in rank.items():
            parts[name][start] = stats  # replicas hold the same part
    grads: Grads = {}
    for tracked, _ in pieces:
        ordered = [stats for _, stats in sorted(parts[tracked.info.name].items())]
        grads[tracked.id] = _join(ordered, tracked.info.shape, whole=messages is not None)
    return grads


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
    context: Context, sharded: list[Tracked], ratios: dict[ParamId, float] | None
) -> dict[ParamId, float] | None:
    """The update ratios, with those of parameters that moved only in other ranks' shards.

    None, given or returned, says that some rank was in a steady step and did not measure.
    """
    own = None
    if ratios is not None:
        own = {t.info.name: ratios[t.id] for t in sharded if t.id in ratios}
    anywhere: dict[str, float] = {}
    for message in context.exchange.gather(msgspec.msgpack.encode(own)) or ():
        if (theirs := msgspec.msgpack.decode(message, type=dict[str, float] | None)) is None:
            return None
        anywhere = theirs | anywhere
    elsewhere = {t.id: anywhere[t.info.name] for t in sharded if t.info.name in anywhere}
    return None if ratios is None else ratios | elsewhere


def _join(parts: list[Stats], shape: tuple[int, ...], whole: bool) -> Stats:
    sizes = [part.absmax for part in parts]
    norm = math.hypot(*(part.norm for part in parts))
    if any(part.brief for part in parts) and all(map(math.isfinite, sizes)):
        return Stats(0.0, norm, norm, True)
    raws = [part.raw for part in parts if part.raw is not None]
    return Stats(
        sum=sum(part.sum for part in parts),
        norm=norm,
        absmax=math.nan if any(map(math.isnan, sizes)) else max(sizes, default=0.0),
        head=tuple(value for part in parts for value in part.head)[:HEAD],
        raw=RawTensor(raws[0].dtype, shape, b"".join(r.data for r in raws))
        if raws and whole
        else None,
    )
