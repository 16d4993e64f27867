"""DistributedDataParallel: what it wraps, when it syncs, and whether the ranks stay equal."""

import math
from collections import deque
from typing import Any

import msgspec
from torch.nn.parallel import DistributedDataParallel

from gradlab._capture.adapters.base import Adapter
from gradlab._capture.exchange import world
from gradlab._capture.fingerprints import Fingerprint
from gradlab._capture.registry import Live
from gradlab._capture.tensors import readable
from gradlab._capture.weak import WeakTable
from gradlab._trace.events import Backward, Comparison, Step, UnfinishedReduction
from gradlab._trace.model import ParamId, SiteId

_UNFINISHED = "Expected to have finished reduction"
_AWAITED = 2  # later comparisons take whatever has arrived, and wait for nobody
_EVERY = 100  # untraced steps between comparisons
_KEPT = 64
_TOLERANCE = 1e-6

Print = tuple[float, float]  # a sum and a norm
Prints = dict[str, tuple[Print, Print, Print]]  # weights before, gradient, weights after


class DataParallel(Adapter):
    def install(self, module: Any) -> None:
        self._wrappers: WeakTable[set[ParamId]] = WeakTable()
        self._before: dict[ParamId, Print] = {}
        self._pending: deque[tuple[str, Step, Prints, dict[str, ParamId]]] = deque()
        self._posted: deque[str] = deque()
        self.probe.patches.around(DistributedDataParallel, "__init__", self._construct)
        self.probe.patches.around(DistributedDataParallel, "_pre_forward", self._pre_forward)

    def _construct(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        with self.recorder.mode.absent():
            original(wrapper, *args, **kwargs)
        self.probe.safely(self._register, wrapper)

    def _register(self, wrapper: Any) -> set[ParamId]:
        synced = self._wrappers.get(wrapper)
        if synced is None:
            self.probe.registry.adopt(wrapper)
            owned = self.probe.registry.own(p for p in wrapper.parameters() if p.requires_grad)
            site: SiteId | None = self.probe.sites.here()
            for tracked in owned:
                tracked.info.wrapped, tracked.info.wrapped_at = True, site
            synced = self._wrappers.set(wrapper, {tracked.id for tracked in owned})
        return synced

    def _pre_forward(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.probe.safely(self._register, wrapper)
        try:
            return original(wrapper, *args, **kwargs)
        except RuntimeError as error:
            if _UNFINISHED in str(error):
                self.probe.safely(self._record_error, wrapper)
            raise

    def _record_error(self, wrapper: Any) -> None:
        frozen = self.probe.registry.own(p for p in wrapper.parameters() if not p.requires_grad)
        self.probe.emit(
            UnfinishedReduction,
            self.probe.sites.here(),
            params=tuple(sorted(self._register(wrapper))),
            frozen=tuple(tracked.id for tracked in frozen),
        )

    def after_backward(self, event: Backward) -> None:
        for wrapper, synced in self._wrappers.items():
            if not wrapper.require_forward_param_sync and not synced.isdisjoint(event.reached):
                event.micro_step = True

    def before_step(self, optimizer: Any, params: list[Live], fields: dict[str, Any]) -> None:
        if (self.probe.deep or self.probe.record.steps % _EVERY == 0) and world()[1] > 1:
            self._before = {t.id: _print(weight) for weight, t in self._replicated(params)}

    def after_step(self, optimizer: Any, params: list[Live], event: Step) -> None:
        if not self._before or not event.effective:
            return
        probe, (rank, size) = self.probe, world()
        prints, ids = {}, {}
        for weight, tracked in self._replicated(params):
            stats = tracked.stats
            grad = (stats.sum, stats.norm) if stats is not None else (0.0, 0.0)
            key = f"{tracked.info.name}{tracked.info.shape}"
            prints[key], ids[key] = (self._before[tracked.id], grad, _print(weight)), tracked.id
        self._before = {}
        topic = f"step{event.step}/{event.optimizer}"
        probe.exchange.post(topic, msgspec.msgpack.encode(prints))
        self._posted.append(topic)
        if len(self._posted) > _KEPT:
            probe.exchange.withdraw(self._posted.popleft())
        self._pending.append((topic, event, prints, ids))
        self._compare((rank + 1) % size, wait=event.step <= _AWAITED)

    def _replicated(self, params: list[Live]) -> list[Live]:
        """Shards differ from rank to rank by design."""
        if any(m.type == "FullyShardedDataParallel" for m in self.probe.record.modules.values()):
            self.probe.record.unseen.setdefault("FSDP1's flat shards", None)
            return []
        return [(w, t) for w, t in params if t.info.trainable and readable(w) and not t.sharded]

    def _compare(self, peer: int, wait: bool) -> None:
        for entry in list(self._pending)[-_KEPT:]:
            topic, step, own, ids = entry
            message = self.probe.exchange.read(topic, peer, wait)
            if message is None:
                continue
            self._pending.remove(entry)
            other = msgspec.msgpack.decode(message, type=Prints)
            shared = [key for key in own if key in other]
            before, grads, after = (
                tuple(ids[key] for key in shared if _differ(own[key][i], other[key][i]))
                for i in range(3)
            )
            self.probe.emit(
                Comparison,
                step.site,
                of_step=step.step,
                peer=peer,
                params=tuple(ids[key] for key in shared),
                apart_before=before,
                grads_apart=grads,
                apart_after=after,
            )
        while len(self._pending) > _KEPT:
            self._pending.popleft()


def _print(weight: Any) -> Print:
    sample = Fingerprint.of(weight, checksum=False).sample.cpu().double()
    # Uneven factors, so that changes of opposite sign do not cancel.
    factors = sample.new_ones(len(sample)).cumsum(0).sin()
    return (sample @ factors).item(), sample.norm().item()


def _differ(own: Print, other: Print) -> bool:
    """Not bit for bit: unlike machines may round an update differently."""
    if not all(map(math.isfinite, (*own, *other))):
        return False
    return any(
        abs(a - b) > _TOLERANCE * max(own[1], other[1]) for a, b in zip(own, other, strict=True)
    )
