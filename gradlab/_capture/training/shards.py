"""Joins the ranks' parts of sharded gradients into snapshots of the whole."""

import math
from collections import defaultdict

import msgspec
from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.measure.tensors import HEAD, summarize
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
    keep_values = context.options.tensors
    own = {
        tracked.info.name: (start, summarize(values, keep_values, tracked.scale))
        for tracked, (start, values) in pieces
    }
    messages = context.exchange.gather(msgspec.msgpack.encode(own))
    if messages is None:
        context.miss("gradients", "other ranks' shards")
    ranks = [msgspec.msgpack.decode(m, type=dict[str, tuple[int, Stats]]) for m in messages or ()]
    parts: dict[str, dict[int, Stats]] = defaultdict(dict)
    for rank in ranks or [own]:
        for name, (start, stats) in rank.items():
            if stats.head:
                parts[name][start] = stats  # replicas hold the same part
    grads: Grads = {}
    for tracked, _ in pieces:
        ordered = [stats for _, stats in sorted(parts[tracked.info.name].items())]
        grads[tracked.id] = _join(ordered, tracked.info.shape, whole=messages is not None)
    return grads


def moved_anywhere(
    context: Context, sharded: list[Tracked], ratios: dict[ParamId, float]
) -> dict[ParamId, float]:
    """The update ratios, with those of parameters that moved only in other ranks' shards."""
    own = {tracked.info.name: ratios[tracked.id] for tracked in sharded if tracked.id in ratios}
    anywhere: dict[str, float] = {}
    for message in context.exchange.gather(msgspec.msgpack.encode(own)) or ():
        anywhere = msgspec.msgpack.decode(message, type=dict[str, float]) | anywhere
    return ratios | {t.id: anywhere[t.info.name] for t in sharded if t.info.name in anywhere}


def _join(parts: list[Stats], shape: tuple[int, ...], whole: bool) -> Stats:
    sizes = [part.absmax for part in parts]
    raws = [part.raw for part in parts if part.raw is not None]
    return Stats(
        sum=sum(part.sum for part in parts),
        norm=math.hypot(*(part.norm for part in parts)),
        absmax=math.nan if any(map(math.isnan, sizes)) else max(sizes, default=0.0),
        head=tuple(value for part in parts for value in part.head)[:HEAD],
        raw=RawTensor(raws[0].dtype, shape, b"".join(r.data for r in raws))
        if raws and whole
        else None,
    )
