"""Whether the ranks of a job hold the same weights and gradients, and where they gather tensors."""

import math
import os
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gradlab._capture.context import Evidence, Observer
from gradlab._capture.distributed.exchange import world
from gradlab._capture.hooks import COMPILED_STEP, Update
from gradlab._capture.measure.snapshots import whole
from gradlab._capture.measure.tensors import readable
from gradlab._capture.measure.weight_samples import WeightSample, samples
from gradlab._capture.patches import Around
from gradlab._capture.state.calls import GATHERS, Call
from gradlab._capture.state.registry import Live
from gradlab._capture.torch_internals import FSDP1, RANKS, lacking
from gradlab._capture.training.gradients import grad_of
from gradlab._trace.events import Backward, Clip, Comparison, Edit, Gap, Step, Write
from gradlab._trace.model import ParamId, Site, SiteId
from gradlab._trace.record import UNREADABLE, Record

_AWAITED = 2  # later comparisons take whatever has arrived, and wait for nobody
_AS_IT_IS = SimpleNamespace(scale=1.0)
_EVERY = 100  # steady steps between comparisons
_KEPT = 64
_TOLERANCE = 1e-6

_REDUCING = ("all_reduce", "all_reduce_coalesced", "reduce")

Checksum = tuple[float | None, float]  # a sum, if it was measured, and a norm


class _History(Struct, array_like=True):
    """What a rank did to one parameter on the way to a step. Its sites are the last first."""

    at_backward: Checksum | None = None
    reduced: list[SiteId] = []
    edited: list[SiteId] = []
    written: list[SiteId] = []


class _Place(Struct, array_like=True):
    """A site without its callers, and the text of its statement."""

    site: Site
    lines: dict[int, str]

    @property
    def key(self) -> tuple[str, int, int]:
        """The same on every machine."""
        return os.path.basename(self.site.file), self.site.line, self.site.column


class _Report(msgspec.Struct, array_like=True):
    """One rank's account of one parameter in one step."""

    before: Checksum
    grad: Checksum
    after: Checksum
    history: _History


class _Message(msgspec.Struct, array_like=True):
    """One rank's account of one step. Ids differ by rank, so parameters go by stage and name."""

    reports: dict[str, _Report]
    places: dict[SiteId, _Place]  # those of the histories


class RankComparisons(Evidence):
    """Emits a `Comparison` with the next rank, for traced steps and for every hundredth.

    A step is kept when a parameter is first found apart.
    """

    name = "ranks"
    feature = RANKS
    may_be_skipped = True  # the step log is not used where there are other ranks
    events = (Comparison,)
    calls = _REDUCING

    def install(self, module: Any) -> None:
        self._pending: deque[tuple[str, Step, _Message, dict[str, ParamId]]] = deque(maxlen=_KEPT)
        self._posted: deque[str] = deque()
        self._reduced: dict[ParamId, SiteId] = {}  # until their next step

    def on_event(self, event: Comparison) -> Iterator[Hashable]:
        return ((Comparison, param) for param in event.apart_after)

    def after_call(self, call: Call) -> None:
        if (site := self.context.sites.here()) is not None:
            for marks in map(self.context.registry.marks.get, call.inputs()):
                if marks is not None and marks.grad_of is not None:
                    self._reduced[marks.grad_of] = site

    def on_step(self, update: Update) -> Around | None:
        loop = self.context.thread.loop
        due = loop.sampling.traced or loop.counter.steps % _EVERY == 0
        if not (due and world()[1] > 1):
            return None
        if update.is_over:
            self.context.miss(self.name, COMPILED_STEP)
            return None
        return self._post(update)

    def before_stop(self) -> None:
        if self._pending and world()[1] > 1:  # the next rank may have caught up by now
            self._compare(wait=False)

    def _post(self, update: Update) -> Around:
        params = self._replicated(update.params)
        before, grads = _checksums(params), self._grad_checksums(params)
        yield
        event, exchange = update.event, self.context.exchange
        if not params or not event.effective:
            return
        record, own, ids = self.context.record, _Message({}, {}), {}
        past = _histories(record, event, self._reduced)
        self._reduced = {param: site for param, site in self._reduced.items() if param not in past}
        checksums = zip(before, grads, _checksums(params), strict=True)
        for (_, tracked), (earlier, grad, later) in zip(params, checksums, strict=True):
            key = f"{exchange.stages}/{tracked.info.name}{tracked.info.shape}"
            history = past[tracked.id]
            own.reports[key] = _Report(earlier, grad, later, history)
            ids[key] = tracked.id
            for site in {*history.reduced, *history.edited, *history.written} - own.places.keys():
                own.places[site] = _place_of(record, site)
        topic = f"step{event.step}/{event.optimizer}"
        exchange.post(topic, msgspec.msgpack.encode(own))
        self._posted.append(topic)
        if len(self._posted) > _KEPT:
            exchange.withdraw(self._posted.popleft())
        self._pending.append((topic, event, own, ids))
        self._compare(wait=event.step <= _AWAITED)

    def _grad_checksums(self, params: list[Live]) -> list[Checksum]:
        """Measured again, since a collective changes a gradient and leaves no sign of it."""
        held = {t.id: g for w, t in params if (g := grad_of(w)) is not None and readable(g)}
        found = whole(self.context.readings, [_AS_IT_IS] * len(held), [*held.values()])
        now = dict(zip(held, found, strict=True))
        snapshots = (now.get(tracked.id) or tracked.stats for _, tracked in params)
        return [
            (0.0, 0.0) if s is None else (None if s.brief else s.sum, s.norm) for s in snapshots
        ]

    def _replicated(self, params: list[Live]) -> list[Live]:
        """Shards differ from rank to rank by design."""
        modules = self.context.record.modules.values()
        if any(m.type == "FullyShardedDataParallel" for m in modules) and lacking(FSDP1):
            self.context.miss(self.name, "FSDP1's flat shards")
            return []
        copies = [(w, t) for w, t in params if t.info.trainable and not t.sharded]
        comparable = [(weight, tracked) for weight, tracked in copies if readable(weight)]
        if len(comparable) < len(copies):
            self.context.miss(self.name, UNREADABLE)
        return comparable

    def _compare(self, wait: bool) -> None:
        peer = self.context.exchange.peer()
        for entry in list(self._pending):
            topic, step, own, ids = entry
            message = self.context.exchange.read(topic, peer, wait)
            if message is None:
                continue
            self._pending.remove(entry)
            event = Comparison(site=step.site, of_step=step.step, peer=peer)
            self._fill(event, own, msgspec.msgpack.decode(message, type=_Message), ids)
            if event.params:  # else the next rank holds another part of the model
                self.context.emit(event)

    def _fill(
        self, event: Comparison, own: _Message, other: _Message, ids: dict[str, ParamId]
    ) -> None:
        def note(
            sites: dict[ParamId, SiteId], param: ParamId, ours: list[SiteId], theirs: list[SiteId]
        ) -> None:
            """A line that only one of the ranks ran, or else the last that both did."""
            here, there = {own.places[s].key for s in ours}, {other.places[s].key for s in theirs}
            only_here = [site for site in ours if own.places[site].key not in there]
            only_there = [other.places[s] for s in theirs if other.places[s].key not in here]
            if only_there and not only_here:
                sites[param] = _site_of(self.context.record, only_there[0])
            elif ours:
                sites[param] = (only_here or ours)[0]

        pairs = {
            ids[k]: (a, other.reports[k]) for k, a in own.reports.items() if k in other.reports
        }
        event.params = tuple(pairs)
        event.apart_before = tuple(p for p, (a, b) in pairs.items() if _differ(a.before, b.before))
        event.grads_apart = tuple(p for p, (a, b) in pairs.items() if _differ(a.grad, b.grad))
        event.apart_after = tuple(p for p, (a, b) in pairs.items() if _differ(a.after, b.after))
        past = {param: (a.history, b.history) for param, (a, b) in pairs.items()}
        event.agreed_at_backward = tuple(p for p in event.grads_apart if _agreed(*past[p]))
        for param in event.grads_apart:
            note(event.reduced, param, *(history.reduced for history in past[param]))
            note(event.edited, param, *(history.edited for history in past[param]))
        for param in event.apart_before:
            note(event.written, param, *(history.written for history in past[param]))


class Gathers(Observer):
    """Stores the record's `gathers`. One of a detached tensor leaves no cut of its own."""

    calls = GATHERS

    def after_call(self, call: Call) -> None:
        site, known = self.context.sites.here(), self.context.record.observations.gathers
        if site is not None and site not in known:
            known.append(site)


def _agreed(own: _History, other: _History) -> bool:
    ours, theirs = own.at_backward, other.at_backward
    return ours is not None and theirs is not None and not _differ(ours, theirs)


def _checksums(params: list[Live]) -> list[Checksum]:
    """NaN, which differs from nothing, for a weight that cannot be read."""
    found = samples([WeightSample.of(weight, checksum=False) for weight, _ in params])
    found = [sample if len(sample) else np.array([math.nan]) for sample in found]
    with np.errstate(all="ignore"):
        # Uneven factors, so that changes of opposite sign do not cancel.
        return [(float(s @ np.sin(np.arange(len(s)) + 1)), math.sqrt(s @ s)) for s in found]


def _differ(own: Checksum, other: Checksum) -> bool:
    """Not bit for bit: unlike machines may round an update differently."""
    pairs = [(a, b) for a, b in zip(own, other, strict=True) if a is not None and b is not None]
    if not all(math.isfinite(a) and math.isfinite(b) for a, b in pairs):
        return False
    return any(abs(a - b) > _TOLERANCE * max(own[1], other[1]) for a, b in pairs)


def _histories(
    record: Record, step: Step, reduced: Mapping[ParamId, SiteId]
) -> dict[ParamId, _History]:
    """Those of the step's parameters, back to its optimizer's previous step."""
    found = {param: _History() for param in step.params}
    for param in found.keys() & reduced.keys():
        found[param].reduced.append(reduced[param])
    for event in reversed(record.events):
        if event is step or event.loop != step.loop:
            continue
        if isinstance(event, Gap) or (isinstance(event, Step) and _precedes(event, step)):
            break
        if isinstance(event, Write) and event.site is not None:
            for param in found.keys() & event.params:
                found[param].written.append(event.site)
        for param in found.keys() & event.grads.keys():
            history, stats = found[param], event.grads[param]
            if history.at_backward is not None or stats is None:
                continue
            if isinstance(event, Backward):
                history.at_backward = None if stats.brief else stats.sum, stats.norm
            elif isinstance(event, Edit | Clip) and event.site is not None:
                history.edited.append(event.site)
    return found


def _precedes(earlier: Step, step: Step) -> bool:
    return earlier.effective and earlier.optimizer == step.optimizer


def _place_of(record: Record, site: SiteId) -> _Place:
    """The innermost of the user's own lines on the site's stack."""
    stack = [record.sites[key] for key in record.stack(site)]
    info = next((info for info in stack if not info.library), stack[0])
    (first, last), text = info.lines, record.sources.get(info.file, {})
    lines = {number: text[number] for number in range(first, last + 1) if number in text}
    return _Place(replace(info, caller=None), lines)


def _site_of(record: Record, place: _Place) -> SiteId:
    """Another rank's place as a site of this record, so that both ranks mark the same line."""
    site = next((key for key, info in record.sites.items() if info == place.site), None)
    if site is None:
        record.sites[site := SiteId(len(record.sites))] = place.site
        record.sources[place.site.file] = place.lines | record.sources.get(place.site.file, {})
    return site
