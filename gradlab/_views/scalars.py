"""The latest step's losses, gradients and updates as flat numbers, for a dashboard."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradlab._analysis.shares import Shares
from gradlab._analysis.vitals import loss_label, typical_ratio
from gradlab._trace.events import Attribution, Backward, Event, Gap
from gradlab._trace.model import Grads, ParamId, SiteId, joint_norm
from gradlab._trace.record import Record
from gradlab._views.history import Moment, replay


class Scalars:
    """Follows one growing record, so that a call reads only the events since the last one."""

    def __init__(self) -> None:
        self._grads: Grads = {}
        self._up_to = -1  # the id of the last event that `_grads` includes
        self._traced: dict[SiteId | None, dict[int, Backward]] = defaultdict(dict)
        self._labels: dict[SiteId | None, tuple[str, float]] = {}

    def latest(self, record: Record, depth: int) -> dict[str, float]:
        unread = self._unread(record.events)
        if (moment := self._last_moment(record, unread)) is None:
            return {}
        self._label_losses(record, unread)
        grads = moment.grads
        kept = {key for key, info in record.params.items() if info.trainable and not info.transient}
        # An older namesake still has the gradient that it was dropped with.
        params = record.by_name(kept) | record.by_name(kept & grads.keys())
        present = {key: stats for key in params.values() if (stats := grads.get(key))}
        found: dict[str, float | None] = {
            "grad/norm": joint_norm(present.values()),
            "grad/parameters": float(len(params)),
            "grad/none": float(len(params) - len(present)),
            "grad/zero": float(sum(stats.zero for stats in present.values())),
            "grad/non_finite": float(sum(not stats.finite for stats in present.values())),
            **moment.losses(self._labels),
            "update/ratio": typical_ratio(record, moment.ratios),
        }
        split = (e for e in unread if isinstance(e, Attribution) and e.step == moment.step)
        shares = Shares(moment.step, [event for event in split if event.declined is None])
        for module, members in _modules(params, depth).items():
            if own := [present[key] for key in members if key in present]:
                found[f"grad_norm/{module}"] = joint_norm(own)
            if ratios := {key: moment.ratios[key] for key in members if key in moment.ratios}:
                found[f"update_ratio/{module}"] = typical_ratio(record, ratios)
            for term in shares.terms:
                found[f"share/{term}/{module}"] = shares.share(term, members)
        return {key: value for key, value in found.items() if value is not None}

    def _unread(self, events: list[Event]) -> list[Event]:
        start = bisect_right(events, self._up_to, key=lambda event: event.id)
        if start and isinstance(events[start - 1], Gap):
            start -= 1  # thinning may have folded unread events into it
        return events[start:]

    def _last_moment(self, record: Record, unread: list[Event]) -> Moment | None:
        if (last := next(_passes(reversed(unread)), None)) is None:
            return None
        done = 0
        # One step stays unread, as a second optimizer can still add the last pass to it.
        while unread[done].step < last.step - 1:
            self._grads.update(unread[done].grads)
            self._up_to = unread[done].id
            done += 1
        if record.folded:
            self._grads = {key: stats for key, stats in self._grads.items() if key in record.params}
        return next(m for m in replay(record, unread[done:], self._grads) if m.step == last.step)

    def _label_losses(self, record: Record, unread: list[Event]) -> None:
        """By the first traced pass on each line and the latest, which may be rescaled unalike."""
        news = {}
        for backward in _passes(unread):
            traced = self._traced[backward.site]
            if backward.roots and backward.id > max(traced, default=-1):
                if len(traced) > 1:
                    traced.popitem()
                traced[backward.id] = news[backward.site] = backward
            elif backward.site not in self._labels:
                news.setdefault(backward.site, backward)
        for site, backward in news.items():
            self._labels[site] = loss_label(record, [*self._traced[site].values()] or [backward])


def _passes(events: Iterable[Event]) -> Iterator[Backward]:
    return (event for event in events if isinstance(event, Backward) and event.accumulates)


def _modules(params: dict[str, ParamId], depth: int) -> dict[str, list[ParamId]]:
    """Those down to `depth` levels, and those that are if a wrapper of one child is no level."""
    paths = {key: name.split(".") for name, key in params.items()}
    children = defaultdict(set)
    for path in paths.values():
        for end in range(1, len(path)):
            children[*path[:end]].add(path[end])
    modules = defaultdict(list)
    for key, path in paths.items():
        level = 0
        for end in range(1, max(2, len(path))):
            branches = end == 1 or len(children[*path[: end - 1]]) > 1
            level += branches
            if level > depth:
                break
            if branches or end <= depth:
                modules[".".join(path[:end])].append(key)
    return modules
