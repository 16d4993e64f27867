"""Tells a helper that cuts the graph wrongly from a wrong call of one that is right."""

from collections.abc import Iterable
from functools import cached_property

from gradlab._analysis.facts import Facts, grouped
from gradlab._analysis.graph import cuts_feeding, graph_of
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId, SiteId


class WrongCalls:
    """A helper is right if another call of it makes a harmless stop gradient in some loss.

    `harmful` are the cuts known to do harm, and `starved` the parameters that lack a gradient.
    """

    def __init__(
        self, run: Facts, passes: list[Backward], harmful: Iterable[NodeId], starved: set[ParamId]
    ) -> None:
        self._run, self._passes, self._starved = run, passes, starved
        self._harmful = {run.record.nodes[cut].site for cut in harmful}

    def site_of(self, cut: NodeId) -> SiteId | None:
        """The cut's own site or, if its helper is right, the innermost call that only it has."""
        record = self._run.record
        site = record.nodes[cut].site
        if site is None or record.sites[site].caller is None:
            return site
        right = {
            self._place(call)
            for other, cuts in self._cuts_by_site.items()
            if other is not None and self._place(other) == self._place(site)
            if other not in self._harmful and self._are_harmless(cuts)
            for call in record.stack(other)
        }
        return next((call for call in record.stack(site) if self._place(call) not in right), site)

    @cached_property
    def _cuts_by_site(self) -> dict[SiteId | None, list[NodeId]]:
        record = self._run.record
        cuts = (cuts_feeding(record, graph_of(record, backward)) for backward in self._passes)
        return grouped(set().union(*cuts), lambda cut: record.nodes[cut].site)

    def _are_harmless(self, cuts: list[NodeId]) -> bool:
        """Whether they hide weights that learn all the same. A teacher's would prove nothing.

        Nor would a value that the user went on to take out of torch, which needed no such cut.
        """
        nodes = self._run.record.nodes
        hidden = [self._run.sources.behind(cut) for cut in cuts if not nodes[cut].asked]
        learn = any(not self._run.stepped.isdisjoint(params) for params in hidden)
        return learn and all(self._starved.isdisjoint(params) for params in hidden)

    def _place(self, key: SiteId) -> tuple[str, int, int, int]:
        site = self._run.record.sites[key]
        return site.file, site.line, site.column, site.end_column
