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
