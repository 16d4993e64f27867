"""Follows a value that left torch (`.item()`, `.numpy()`) to where it comes back.

Python numbers and arrays cannot carry a mark without changing their type. So the run says which
calls led to the two places, and their syntax says whether data flows from one to the other.
"""

import ast
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from gradlab._capture.source.data_flow import Flow, evaluated, share_a_function
from gradlab._capture.source.namespace import variables
from gradlab._capture.source.sites import Sites
from gradlab._trace.model import NodeId, Site, SiteId
from gradlab._trace.record import Record

_MAX_ESCAPES = 16


@dataclass
class _Escape:
    """What left torch at one site: the cuts behind it and, if it was one float, that object."""

    cuts: frozenset[NodeId]
    value: object


class _Level(NamedTuple):
    """One function on the way to a site, by the expression that was running in it."""

    site: SiteId
    syntax: ast.AST | None


class EscapedValues:
    """Remembers the latest values that left torch, and tells which of them feed a later call."""

    def __init__(self, record: Record, sites: Sites) -> None:
        self._record = record
        self._sites = sites
        self._links: dict[tuple[SiteId, SiteId], bool] = {}
        self.latest: dict[SiteId, _Escape] = {}

    def leave(self, site: SiteId, cuts: frozenset[NodeId], value: object) -> None:
        earlier = self.latest.pop(site, None)
        if earlier is not None and len(earlier.cuts) < _MAX_ESCAPES:
            cuts |= earlier.cuts
        self.latest[site] = _Escape(cuts, value if isinstance(value, float) else None)
        if len(self.latest) > _MAX_ESCAPES:
            del self.latest[next(iter(self.latest))]

    def cuts_entering(
        self, site: SiteId, value: object, is_traced: Callable[[object], bool]
    ) -> frozenset[NodeId]:
        """The cuts behind a number, array or unknown tensor that is used at this site.

        A variable whose value `is_traced` has its own history, and passes no escaped value on.
        """

        def traced_in(info: Site) -> set[str]:
            return {v.path for v in variables(_frames_at(info), depth=1) if is_traced(v.value)}

        cuts: frozenset[NodeId] = frozenset()
        for origin, escape in self.latest.items():
            if (origin, site) not in self._links:
                pair = origin, site, escape.value is not None
                # The look at the variables is the costly part.
                self._links[origin, site] = self._feeds(*pair) and self._feeds(*pair, traced_in)
            if self._links[origin, site] or value is escape.value:
                cuts |= escape.cuts
        return cuts

    def _feeds(
        self,
        origin: SiteId,
        use: SiteId,
        is_float: bool,
        barred: Callable[[Site], set[str]] = lambda site: set(),
    ) -> bool:
        """Whether data flows up one site's calls to a function that both share, and down again."""
        up, down = self._levels(origin), self._levels(use)
        while up and down and up[0].site == down[0].site:
            del up[0], down[0]
        if not up or not down:
            return origin == use  # one call took the value out, and brought it back
        sources = [level.syntax for level in up if level.syntax is not None]
        sinks = [level.syntax for level in down if level.syntax is not None]
        if len(sources + sinks) < len(up + down) or not share_a_function(sources[0], sinks[0]):
            return False
        flow: Flow | None = Flow(sources[-1])
        for call in reversed(sources[:-1]):
            flow = flow and flow.returned_to(call)
        if flow is None:
            return False
        for level, (call, inside) in zip(down, itertools.pairwise(sinks), strict=False):
            flow.barred = barred(self._record.sites[level.site])
            flow = flow.passed_to(call, inside)
        flow.barred = barred(self._record.sites[use])
        # In one function, a float's identity answers exactly, whichever branches ran.
        exact = is_float and len(up) == len(down) == 1
        return flow.reaches_changed(sinks[-1]) if exact else flow.reaches(sinks[-1])

    def _levels(self, site: SiteId) -> list[_Level]:
        """Outermost first. A comprehension has a frame, but is part of the function around it."""
        levels: list[_Level] = []
        for key in reversed(self._record.stack(site)):
            node = self._sites.syntax.get(key)
            if levels and self._record.sites[key].function.endswith(("comp>", "genexpr>")):
                outer = levels[-1].syntax
                if node is not None and (outer is None or share_a_function(outer, node)):
                    levels.pop()
            levels.append(_Level(key, node and evaluated(node)))
        return levels


def _frames_at(site: Site) -> list[FrameType]:
    """The running frame that is at this site."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        first, last = site.lines
        if frame.f_code.co_name == site.function and first <= (frame.f_lineno or 0) <= last:
            return [frame]
        frame = frame.f_back
    return []
