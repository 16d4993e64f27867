"""Whether the ranks of a job hold the same weights and gradients."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import msgspec
from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.distributed.exchange import world
from gradlab._capture.hooks import Update
from gradlab._capture.measure.fingerprints import Fingerprint
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import Around
from gradlab._capture.state.registry import Live
from gradlab._capture.torch_internals import FSDP1, RANKS, lacking
from gradlab._trace.events import Comparison, Step
from gradlab._trace.model import ParamId

_AWAITED = 2  # later comparisons take whatever has arrived, and wait for nobody
_EVERY = 100  # steady steps between comparisons
_KEPT = 64
_TOLERANCE = 1e-6

Checksum = tuple[float, float]  # a sum and a norm
Checksums = dict[str, tuple[Checksum, Checksum, Checksum]]  # weights before, gradient, and after


class RankComparisons(Evidence):
    """Emits a `Comparison` with the next rank, for traced steps and for every hundredth.

    A step is kept when a parameter is first found apart.
    """

    name = "ranks"
    feature = RANKS
    keys_from = (Comparison,)

    def install(self, module: Any) -> None:
        self._pending: deque[tuple[str, Step, Checksums, dict[str, ParamId]]] = deque(maxlen=_KEPT)
        self._posted: deque[str] = deque()

    def keys(self, event: Comparison) -> Iterator[Hashable]:
        return ((Comparison, param) for param in event.apart_after)

    def on_step(self, update: Update) -> Around | None:
        loop = self.context.thread.loop
        due = loop.sampling.traced or loop.counter.steps % _EVERY == 0
        return self._post(update) if due and world()[1] > 1 else None

    def _post(self, update: Update) -> Around:
        params = self._replicated(update.params)
        before = [_checksum(weight) for weight, _ in params]
        yield
        event, exchange, (rank, size) = update.event, self.context.exchange, world()
        if not params or not event.effective:
            return
        own, ids = {}, {}
        for (weight, tracked), earlier in zip(params, before, strict=True):
            stats = tracked.stats
            grad = (stats.sum, stats.norm) if stats is not None else (0.0, 0.0)
            key = f"{tracked.info.name}{tracked.info.shape}"
            own[key], ids[key] = (earlier, grad, _checksum(weight)), tracked.id
        topic = f"step{event.step}/{event.optimizer}"
        exchange.post(topic, msgspec.msgpack.encode(own))
        self._posted.append(topic)
        if len(self._posted) > _KEPT:
            exchange.withdraw(self._posted.popleft())
        self._pending.append((topic, event, own, ids))
        self._compare((rank + 1) % size, wait=event.step <= _AWAITED)

    def _replicated(self, params: list[Live]) -> list[Live]:
        """Shards differ from rank to rank by design."""
        modules = self.context.record.modules.values()
        if any(m.type == "FullyShardedDataParallel" for m in modules) and lacking(FSDP1):
            self.context.miss(self.name, "FSDP1's flat shards")
            return []
        return [(w, t) for w, t in params if t.info.trainable and readable(w) and not t.sharded]

    def _compare(self, peer: int, wait: bool) -> None:
        for entry in list(self._pending):
            topic, step, own, ids = entry
            message = self.context.exchange.read(topic, peer, wait)
            if message is None:
                continue
            self._pending.remove(entry)
            other = msgspec.msgpack.decode(message, type=Checksums)
            shared = [key for key in own if key in other]
            event = Comparison(site=step.site, of_step=step.step, peer=peer)
            event.params = tuple(ids[key] for key in shared)
            event.apart_before, event.grads_apart, event.apart_after = (
                tuple(ids[key] for key in shared if _differ(own[key][i], other[key][i]))
                for i in range(3)
            )
            self.context.emit(event)


def _checksum(weight: Tensor) -> Checksum:
    sample = Fingerprint.of(weight, checksum=False).sample.cpu().double()
    # Uneven factors, so that changes of opposite sign do not cancel.
    factors = sample.new_ones(len(sample)).cumsum(0).sin()
    return (sample @ factors).item(), sample.norm().item()


def _differ(own: Checksum, other: Checksum) -> bool:
    """Not bit for bit: unlike machines may round an update differently."""
    if not all(map(math.isfinite, (*own, *other))):
        return False
    return any(
        abs(a - b) > _TOLERANCE * max(own[1], other[1]) for a, b in zip(own, other, strict=True)
    )
