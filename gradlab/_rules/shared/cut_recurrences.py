"""Finds a recurrent state that is cut at every time step, within one forward pass.

Its weights still get a gradient, from the last step or from each step's own loss. Truncated
backpropagation cuts between passes, or once in many steps, and is not found here.
"""

from collections import Counter
from collections.abc import Iterator

from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import (
    cuts_feeding,
    graph_of,
    operand_params,
    ops,
    params_among,
    upstream,
)
from gradlab._rules.finding import Finding
from gradlab._rules.shared.described_run import DescribedRun
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId, SiteId

_TIME_STEPS = 4  # in a row
_LAYERS = ops.PRODUCTS | ops.RECURRENCES


def cut_recurrences(run: DescribedRun, passes: list[Backward]) -> Iterator[tuple[NodeId, Finding]]:
    """A note for each such line, with one of its cuts."""
    record, nodes = run.record, run.record.nodes
    seen: set[SiteId | None] = set()
    previous = dict(zip((b.id for b in run.backwards[1:]), run.backwards, strict=False))
    for backward in {backward.site: backward for backward in passes}.values():
        began = previous[backward.id].id if backward.id in previous else 0
        cuts = (c for c in cuts_feeding(record, graph_of(record, backward)) if c > began)
        stops = (cut for cut in cuts if nodes[cut].op in ("detach", "data"))
        for site, own in grouped(stops, lambda cut: nodes[cut].site).items():
            if site not in seen and (params := _recurrent(run, max(own), began)):
                seen.add(site)
                yield max(own), _finding(run, backward, site, params)


def _recurrent(run: DescribedRun, cut: NodeId, began: int) -> set[ParamId]:
    """The trained weights of each time step, if no gradient passes from one to the one before."""
    record, nodes = run.record, run.record.nodes
    params: set[ParamId] | None = None
    for _ in range(_TIME_STEPS - 1):
        graph = upstream(record, nodes[cut].inputs)
        earlier = [c for c in cuts_feeding(record, graph) if nodes[c].site == nodes[cut].site]
        layers = (key for key in graph if ops.kind(nodes[key]) in _LAYERS)
        uses = Counter(param for key in layers for param in operand_params(record, key))
        own = params_among(record, graph) & run.stepped
        # A weight that is used twice on the way shows another state, which keeps its graph.
        if not earlier or max(earlier) < began or set(uses.values()) != {1}:
            return set()
        if params not in (None, own):  # a stack of layers, each of which learns by itself
            return set()
        cut, params = max(earlier), own
    return params or set()


def _finding(
    run: DescribedRun, backward: Backward, site: SiteId | None, params: set[ParamId]
) -> Finding:
    return Finding(
        severity="note",  # a fixed-point iteration may mean to train only its last round
        message=f"{run.loss(backward)} cannot teach {run.names(params)} what to remember: its"
        " state is cut at every time step",
        help="keep the state's graph within a sequence, and detach it only after a backward pass",
        site=site,
        label="no gradient goes back past this",
        related=run.other_lines(site, (backward.site, "reaches back one time step only")),
        params=tuple(sorted(params)),
        evidence=(f"it cuts {_TIME_STEPS} or more time steps in a row of one forward pass",),
        step=backward.step,
    )
