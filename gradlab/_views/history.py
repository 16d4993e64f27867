"""A run as plain records and numbers: `Trace.timeline`, `Trace.history` and `Trace.scalars`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from gradlab._analysis.memo import reading
from gradlab._analysis.replay import StepState, replay
from gradlab._analysis.row_tree import Part, name_tree
from gradlab._analysis.shares import Shares, attributed_steps
from gradlab._analysis.vitals import loss_label, passes_at, typical_ratio
from gradlab._trace.events import Attribution, Backward, Clip, Event, Gap, Step, Unscale, ZeroGrad
from gradlab._trace.model import Grads, SiteId, joint_norm
from gradlab._trace.record import Record
from gradlab._views.layers import layer_of


def timeline(record: Record) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for event in record.events:
        match event:
            case Backward():
                effective = event.error is None
                note = event.error or ("micro-step" if event.micro_step else None)
            case Step():
                effective, note = event.effective, event.skipped
            case ZeroGrad():
                effective, note = event.effective, None if event.effective else "accumulating"
            case Clip() | Unscale():
                effective, note = True, None
            case _:
                continue
        site = None if event.site is None else record.sites[event.site]
        rows.append(
            {
                "step": event.step,
                "event": event.__struct_config__.tag,
                "effective": effective,
                "note": note,
                "file": site and site.file,
                "line": site and site.line,
            }
        )
    return rows


@reading()
def history(record: Record) -> list[dict[str, object]]:
    """A record for each step and parameter. All have the same keys."""
    states = replay(record).values()
    sites = {backward.site for state in states for backward in state.passes}
    labels = {site: loss_label(record, passes_at(record, site)) for site in sites}
    losses = {state.step: _mean_losses(state, labels) for state in states}
    shares = {split.step: split for split in attributed_steps(record)}
    blank = dict.fromkeys(key for own in losses.values() for key in own)
    blank |= dict.fromkeys(f"share/{term}" for split in shares.values() for term in split.terms)
    newest = record.by_name(key for key, info in record.params.items() if not info.transient)
    rows = []
    for state in states:
        for name in newest:
            key = state.params.get(name, newest[name])
            stats = state.grads.get(key)
            row: dict[str, object] = {
                "step": state.step,
                "layer": layer_of(record, key),
                "parameter": name,
                "norm": joint_norm([stats]) if stats else None,
                "update_ratio": state.ratios.get(key),
                **blank,
                **losses[state.step],
            }
            if split := shares.get(state.step):
                row |= {f"share/{term}": split.share(term, [key]) for term in split.terms}
            rows.append(row)
    return rows


def _mean_losses(
    state: StepState, labels: Mapping[SiteId | None, tuple[str, float]]
) -> dict[str, float]:
    """Each loss's mean over the step's passes, as `loss/NAME`. `labels` are from `loss_label`."""
    values = defaultdict(list)
    for backward in state.passes:
        if backward.value is not None:
            name, factor = labels[backward.site]
            values[f"loss/{name}"].append(backward.value * factor)
    return {key: sum(own) / len(own) for key, own in values.items()}


class Scalars:
    """Follows one growing record, so that a call reads only the events since the last one."""

    def __init__(self) -> None:
        self._grads: Grads = {}
        self._up_to = -1  # the id of the last event that `_grads` includes
        self._traced: dict[SiteId | None, dict[int, Backward]] = defaultdict(dict)
        self._labels: dict[SiteId | None, tuple[str, float]] = {}

    def latest(self, record: Record, depth: int) -> dict[str, float]:
        unread = self._unread(record.events)
        if (state := self._last_state(record, unread)) is None:
            return {}
        self._label_losses(record, unread)
        lasting = {k for k, info in record.params.items() if info.trainable and not info.transient}
        params = {name: key for name, key in state.params.items() if key in lasting}
        present = {key: stats for key in params.values() if (stats := state.grads[key])}
        found: dict[str, float | None] = {
            "grad/norm": joint_norm(present.values()),
            "grad/parameters": float(len(params)),
            "grad/none": float(len(params) - len(present)),
            "grad/zero": float(sum(stats.zero for stats in present.values())),
            "grad/non_finite": float(sum(not stats.finite for stats in present.values())),
            **_mean_losses(state, self._labels),
            "update/ratio": typical_ratio(record, state.ratios),
        }
        split = (e for e in state.events if isinstance(e, Attribution))
        shares = Shares(state.step, [event for event in split if event.declined is None])
        for part in _modules(name_tree(params), depth):
            module, members = part.name, part.params
            if own := [present[key] for key in members if key in present]:
                found[f"grad_norm/{module}"] = joint_norm(own)
            if ratios := {key: state.ratios[key] for key in members if key in state.ratios}:
                found[f"update_ratio/{module}"] = typical_ratio(record, ratios)
            for term in shares.terms:
                found[f"share/{term}/{module}"] = shares.share(term, members)
        return {key: value for key, value in found.items() if value is not None}

    def _unread(self, events: list[Event]) -> list[Event]:
        start = bisect_right(events, self._up_to, key=lambda event: event.id)
        if start and isinstance(events[start - 1], Gap):
            start -= 1  # thinning may have replaced unread events by it
        return events[start:]

    def _last_state(self, record: Record, unread: list[Event]) -> StepState | None:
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
        earlier = Gap(id=-1, step=-1, loop=last.loop, grads=self._grads)
        return replay(replace(record, events=[earlier, *unread[done:]], steps=0)).get(last.step)

    def _label_losses(self, record: Record, unread: list[Event]) -> None:
        """Name each line's loss by its first and latest traced pass, whose scales may differ."""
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


def _modules(parent: Part, depth: int, level: int = 0, nesting: int = 0) -> Iterator[Part]:
    """The modules down to `depth` levels, and the parameters that belong to none.

    A wrapper of one child counts as no level, and is itself given only within `depth` of the top.
    """
    branches = not nesting or len(parent.children) > 1
    if branches:
        level += 1
    if level > depth:
        return
    for part in parent.children:
        if not nesting or (part.children and (branches or nesting < depth)):
            yield part
        yield from _modules(part, depth, level, nesting + 1)
