"""Answers a question about routes. Each answer is the text of a failure, or None."""

import itertools
from collections import deque

from gradlab._analysis.reach import OPAQUE, Route
from gradlab._support.files import working_folder
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.model import NodeId, ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.prose import short_path
from gradlab.testing._route_question import Question

_WATCH = "For source lines, run the forward pass in gradlab.watch() or with gradlab_trace."
_ENDS = 8  # steps shown at each end of a long path
_LISTED = 5


def unreached(asked: Question) -> str | None:
    routes = [(name, asked.route(key)) for name, key in asked.params]
    lost = [pair for pair in routes if pair[1].status not in ("reached", "cannot tell")]
    if not lost:
        return _unknown(asked)
    by_cause: dict[tuple[str, ...], list[str]] = {}
    for name, route in lost:
        by_cause.setdefault(tuple(_cause(asked, route)), []).append(name)
    lines = [f"{asked.loss} does not reach {_share(asked, len(lost))}"]
    for cause, names in by_cause.items():
        lines += ["", f"  {listing(names, _LISTED)}", *cause]
    return _joined(asked, lines)


def _cause(asked: Question, route: Route) -> list[str]:
    if route.cut is not None:
        cut = asked.record.nodes[route.cut]
        at = " at" if cut.site is not None else ""
        return [f"  cut off by {cut.op}{at}", *_source(asked.record, cut.site)]
    if route.status == "frozen":
        return ["  frozen: `requires_grad` was False when the loss used them"]
    if route.reason:
        return [f"  {route.reason}"]
    if asked.watched:
        return ["  no path leads there, and no cut was seen"]
    return ["  no path leads there: unused, frozen at the time, or behind a cut"]


def leak(asked: Question) -> str | None:
    record, roots = asked.record, sorted(asked.reach.nodes)
    if all(record.nodes[root].kind == "value" for root in roots):
        raise ValueError(
            f"{asked.loss} has no graph and trains nothing at all, so nothing would be checked"
        )
    reached: dict[ParamId | None, str] = {
        key: name for name, key in asked.params if asked.route(key).status == "reached"
    }
    if not reached:
        return _unknown(asked)
    lines = [f"{asked.loss} reaches {_share(asked, len(reached))}"]
    lines += ["", f"  {listing(list(reached.values()), _LISTED)}"]
    for through_opaque in (False, True):
        came_from = _walk(record, roots, through_opaque)
        leaves = (n for n in came_from if (p := record.nodes[n].param) is not None and p in reached)
        path = list(itertools.islice(leaves, 1))
        if path:
            while (previous := came_from[path[-1]]) is not None:
                path.append(previous)
            end = reached[record.nodes[path[0]].param]
            lines += ["", f"  the shortest path, from {asked.loss} back to {end}:"]
            lines += _steps(record, path[:0:-1])
            break
    return _joined(asked, lines)


def _walk(record: Record, roots: list[NodeId], through_opaque: bool) -> dict[NodeId, NodeId | None]:
    """Each node that gradient reaches, nearest first, and the node that it comes from."""
    came_from: dict[NodeId, NodeId | None] = dict.fromkeys(roots)
    pending = deque(roots)
    while pending:
        key = pending.popleft()
        node = record.nodes[key]
        if node.kind == "op" and (through_opaque or node.op not in OPAQUE):
            for source in node.inputs:
                if source not in came_from and record.nodes[source].kind in ("op", "leaf"):
                    came_from[source] = key
                    pending.append(source)
    return came_from


def _steps(record: Record, path: list[NodeId]) -> list[str]:
    """Operations on one source line make one step."""

    def line_of(key: NodeId) -> object:
        site = record.nodes[key].site
        return key if site is None else (record.sites[site].file, record.sites[site].line)

    steps = []
    for _, group in itertools.groupby(path, line_of):
        nodes = [record.nodes[key] for key in group]
        ops = dict.fromkeys(node.call or node.op.partition("Backward")[0] for node in nodes)
        steps.append(_source(record, nodes[0].site, ", ".join(ops)))
    if len(steps) > 2 * _ENDS + 1:
        steps[_ENDS:-_ENDS] = [[f"    ... {len(steps) - 2 * _ENDS} more steps"]]
    return [line for step in steps for line in step]


def _source(record: Record, key: SiteId | None, ops: str = "") -> list[str]:
    if key is None:
        return [f"    {ops}"] if ops else []
    site = record.sites[key]
    text = record.sources.get(site.file, {}).get(site.line, "").strip()
    place = f"    {short_path(site.file, working_folder())}:{site.line}" + (
        f" ({ops})" if ops else ""
    )
    return [place, f"      {text}"] if text else [place]


def _unknown(asked: Question) -> str | None:
    routes = [(name, asked.route(key)) for name, key in asked.params]
    doubts = [(name, route.reason) for name, route in routes if route.status == "cannot tell"]
    if not doubts:
        return None
    lines = [f"cannot tell whether {asked.loss} reaches {_share(asked, len(doubts))}"]
    lines += ["", f"  {listing([name for name, _ in doubts], _LISTED)}", ""]
    lines += dict.fromkeys(f"  {reason}" for _, reason in doubts)
    return "\n".join(map(printable, lines))


def _share(asked: Question, count: int) -> str:
    return f"{count} of {counted(len(asked.params), 'trainable parameter')} of {asked.target}"


def _joined(asked: Question, lines: list[str]) -> str:
    return "\n".join(map(printable, lines if asked.watched else [*lines, "", f"  {_WATCH}"]))
