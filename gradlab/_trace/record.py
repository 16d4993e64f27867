"""The whole of a trace as plain data."""

from gradlab._trace.events import Event
from gradlab._trace.model import (
    Data,
    Module,
    ModuleId,
    Node,
    NodeId,
    Optimizer,
    OptimizerId,
    Parameter,
    ParamId,
    Site,
    SiteId,
)


class Record(Data):
    steps: int = 0
    world_size: int = 1
    rank: int = 0
    stopped_early: bool = False  # by a step limit, a signal or an exception
    failure: str | None = None  # the fault inside gradlab that ended the watching
    unseen: dict[str, SiteId | None] = {}  # kinds of code that ran out of sight, and where
    sites: dict[SiteId, Site] = {}
    sources: dict[str, dict[int, str]] = {}  # file -> line number -> text
    modules: dict[ModuleId, Module] = {}
    params: dict[ParamId, Parameter] = {}
    optimizers: dict[OptimizerId, Optimizer] = {}
    nodes: dict[NodeId, Node] = {}
    events: list[Event] = []

    def stack(self, site: SiteId | None) -> list[SiteId]:
        """The site, then its callers."""
        stack = []
        while site is not None:
            stack.append(site)
            site = self.sites[site].caller
        return stack
