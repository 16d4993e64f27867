"""Follows a value that left torch (`.item()`, `.numpy()`) to where it comes back.

Python numbers and arrays cannot carry a mark without changing their type. So the run says which
calls led to the two places, and their syntax says whether data flows from one to the other.
"""

import ast
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gradlab._capture.source.data_flow import ValueFlow, evaluated, share_a_function
from gradlab._capture.source.namespace import variables
from gradlab._capture.source.sites import Sites
from gradlab._trace.model import NodeId, Site, SiteId
from gradlab._trace.record import Record

_MAX_ESCAPES = 16


@dataclass
class Escape:
    """What left torch at one site: where it came from and, if it was one float, that object."""

    value: object
    cuts: frozenset[NodeId] = frozenset()
    frozen: int = 0  # as in a tensor's marks


class _Level(NamedTuple):
    """One function on the way to a site, by the expression that was running in it."""

    site: SiteId
    syntax: ast.AST | None


class EscapedValues:
    """Remembers the latest values that left torch, and tells which of them feed a later call."""

    def __init__(self, record: Record, sites: Sites, is_traced: Callable[[object], bool]) -> None:
        """A value that `is_traced` has its own history, and passes no escaped value on."""
        self._record, self._sites, self._is_traced = record, sites, is_traced
        self._links: dict[tuple[SiteId, SiteId], bool] = {}
        self.latest: dict[SiteId, Escape] = {}

    def leave(self, site: SiteId, value: object) -> Escape:
        """The site's entry, for the caller to say where the value came from."""
        escape = self.latest[site] = self.latest.pop(site, Escape(None))
        escape.value = value if isinstance(value, float) else None
        if len(escape.cuts) >= _MAX_ESCAPES:
            escape.cuts = frozenset()
        if len(self.latest) > _MAX_ESCAPES:
            del self.latest[next(iter(self.latest))]
        return escape

    def entering(self, operand: object, site: SiteId | None) -> Iterator[Escape]:
        """Those that went into a number, array or unknown tensor that is used at this site."""
        if not self.latest or site is None or not self._is_foreign(operand):
            return
        for origin, escape in self.latest.items():
            if (origin, site) not in self._links:
                pair = origin, site, escape.value is not None
                # The look at the variables is the costly part.
                self._links[origin, site] = self._feeds(*pair) and self._feeds(*pair, self._traced)
            if self._links[origin, site] or operand is escape.value:
                yield escape

    def _is_foreign(self, operand: object) -> bool:
        if isinstance(operand, Tensor):
            return not self._is_traced(operand)
        if isinstance(operand, list | tuple):
            return bool(operand) and not isinstance(operand[0], Tensor | int | slice)
        if not isinstance(operand, float | np.ndarray | np.floating):
            return False
        frame = next(iter(self._sites.user_frames()), None) or sys._getframe()
        return not any(operand is literal for literal in frame.f_code.co_consts)

    def _traced(self, site: Site) -> set[str]:
        return {v.path for v in variables(_frames_at(site), depth=1) if self._is_traced(v.value)}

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
        flow: ValueFlow | None = ValueFlow(sources[-1])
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
