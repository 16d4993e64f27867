"""Answers a question about routes. Each answer is the text of a failure, or None."""

import itertools
from collections import deque

from gradlab._analysis.graph import params_among, upstream
from gradlab._analysis.routes import OPAQUE, blocking_cuts
from gradlab._files import working_folder
from gradlab._trace.model import NodeId, ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.prose import short_path
from gradlab._wording import counted, listing, printable
from gradlab.testing._route_question import Question

_CHECKPOINT = "CheckpointFunctionBackward"
_REMEDIES = {
    "CompiledFunctionBackward": "run the test without torch.compile",
    _CHECKPOINT: "pass use_reentrant=False to checkpoint",
}
_WATCH = "For source lines, run the forward pass in gradlab.watch() or with gradlab_trace."
_ENDS = 8  # steps shown at each end of a long path
_LISTED = 5


class _Routes:
    """What the loss surely reaches, and what it may reach."""

    def __init__(self, asked: Question) -> None:
        record = asked.record
        self.nodes = upstream(record, asked.roots)
        self.opaque = sorted({op for n in self.nodes if (op := record.nodes[n].op) in OPAQUE})
        self.came_from = _walk(record, asked.roots, through_opaque=False)
        self.sure = params_among(record, self.came_from)
        self.possible = params_among(record, self.nodes) | asked.unexplained
        if asked.written is not None and self.opaque in ([], [_CHECKPOINT]):
            self.sure = self.possible = asked.written
        elif _CHECKPOINT in self.opaque:  # its node has no edges to what the function closes over
            self.possible = set(record.params)
        self.hides_anything = _CHECKPOINT in self.opaque and asked.written is None

    def may_reach(self, param: ParamId | None) -> bool:
        return self.hides_anything or param in self.possible


def unreached(asked: Question) -> str | None:
    routes = _Routes(asked)
    missing = [(name, key) for name, key in asked.params if key not in routes.sure]
    if not missing:
        return None
    lost = [(name, key) for name, key in missing if not routes.may_reach(key)]
    if not lost:
        return _unknown(asked, routes, [name for name, _ in missing])
    record = asked.record
    cuts = blocking_cuts(record, routes.nodes)
    by_cut: dict[tuple[SiteId | None, str] | None, list[str]] = {}
    for name, key in lost:
        cut = record.nodes[cuts[key]] if key in cuts else None
        by_cut.setdefault(None if cut is None else (cut.site, cut.op), []).append(name)
    lines = [f"{asked.loss} does not reach {_share(asked, len(lost))}"]
    for place, names in by_cut.items():
        lines += ["", f"  {listing(names, _LISTED)}"]
        if place is not None:
            lines.append(f"  cut off by {place[1]}" + (" at" if place[0] is not None else ""))
            lines += _source(record, place[0])
        elif asked.watched:
            lines.append("  no path leads there, and no cut was seen")
        else:
            lines.append("  no path leads there: unused, or behind a cut")
    return _joined(asked, lines)


def leak(asked: Question) -> str | None:
    record, routes = asked.record, _Routes(asked)
    if all(record.nodes[root].kind == "value" for root in asked.roots):
        raise ValueError(
            f"{asked.loss} has no graph and trains nothing at all, so nothing would be checked"
        )
    reached: dict[ParamId | None, str] = {
        key: name for name, key in asked.params if key in routes.sure
    }
    if not reached:
        doubtful = [name for name, key in asked.params if routes.may_reach(key)]
        return _unknown(asked, routes, doubtful) if doubtful else None
    lines = [f"{asked.loss} reaches {_share(asked, len(reached))}"]
    lines += ["", f"  {listing(list(reached.values()), _LISTED)}"]
    for came_from in (routes.came_from, _walk(record, asked.roots, through_opaque=True)):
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


def _unknown(asked: Question, routes: _Routes, names: list[str]) -> str:
    lines = [f"cannot tell whether {asked.loss} reaches {_share(asked, len(names))}"]
    lines += ["", f"  {listing(names, _LISTED)}", ""]
    lines += [f"  {OPAQUE[op]} hides its routes: {_REMEDIES[op]}" for op in routes.opaque]
    if not routes.opaque:
        lines.append("  they got gradient only in backward passes whose graph was not recorded")
    return "\n".join(map(printable, lines))


def _share(asked: Question, count: int) -> str:
    return f"{count} of {counted(len(asked.params), 'trainable parameter')} of {asked.target}"


def _joined(asked: Question, lines: list[str]) -> str:
    return "\n".join(map(printable, lines if asked.watched else [*lines, "", f"  {_WATCH}"]))
