"""What one loss does to one parameter. The table, `why` and the assertions all ask this."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradlab._analysis.graph.ops import CHECKPOINT, COMPILED
from gradlab._trace.model import NodeId, ParamId, SiteId, TermKey

Status = Literal["reached", "cannot tell", "cut", "frozen", "not reached", "unused"]

# One autograd node stands for a whole region, so each output seems to depend on all that is in it.
OPAQUE = {COMPILED: "a compiled region", CHECKPOINT: "a reentrant checkpoint"}
HIDDEN = {
    COMPILED: "a compiled region hides its routes: run `gradlab check --eager`, or in a watch call"
    ' `torch.compiler.set_stance("force_eager")` first',
    CHECKPOINT: "a reentrant checkpoint hides its routes: pass `use_reentrant=False`",
}
UNRECORDED = "some gradient came from backward passes whose graph was not recorded"
LEFT_NOTHING = "a path leads to the module, but the backward pass left it no gradient"
RELAYED = "through a later pass"
UNSEEN_USE = "it sends the module no gradient; whether it uses the module was not recorded"


class Route(NamedTuple):
    """The answer for one loss and one parameter."""

    status: Status
    cut: NodeId | None = None  # the one nearest the loss
    reason: str = ""  # for "cannot tell" and "not reached", or RELAYED


@dataclass
class Reach:
    """Where one loss's gradient goes over the whole run.

    A parameter may be in several of the sets, from different passes: `route` decides.
    """

    name: str
    stack: list[SiteId] = field(default_factory=list)  # from the line that names it outwards
    weight: float = 1.0  # the latest; NaN where it is not one known number
    keys: list[TermKey] = field(default_factory=list)
    varies: bool = False  # the weight changed during the run
    nodes: list[NodeId] = field(default_factory=list)  # one for each time that it was computed
    passes: dict[SiteId | None, None] = field(default_factory=dict)  # where it was differentiated
    reached: set[ParamId] = field(default_factory=set)
    relayed: set[ParamId] = field(default_factory=set)  # cut, but a later pass goes on to them
    hidden: dict[ParamId, str] = field(default_factory=dict)  # perhaps reached, and why perhaps
    cut: dict[ParamId, NodeId] = field(default_factory=dict)
    lapses: dict[ParamId, NodeId] = field(default_factory=dict)  # reached, but cut in some steps
    frozen: set[ParamId] = field(default_factory=set)
    unreached: dict[ParamId, str] = field(default_factory=dict)  # but not known to be unused

    def route(self, param: ParamId) -> Route:
        if param in self.reached:
            return Route("reached")
        if param in self.relayed:
            return Route("reached", reason=RELAYED)
        if param in self.hidden:
            return Route("cannot tell", reason=self.hidden[param])
        if param in self.cut:
            return Route("cut", self.cut[param])
        if param in self.frozen:
            return Route("frozen")
        if param in self.unreached:
            return Route("not reached", reason=self.unreached[param])
        return Route("unused")

    @property
    def params(self) -> set[ParamId]:
        """All that are not simply unused."""
        return self.reached.union(self.relayed, self.hidden, self.cut, self.frozen, self.unreached)

    def weigh(self, weight: float) -> None:
        """Take the latest weight."""
        self.varies |= abs(weight - self.weight) > 1e-6 * abs(weight)
        self.weight = weight

    def absorb(self, other: "Reach") -> None:
        self.weigh(other.weight)
        self.varies |= other.varies
        self.keys += other.keys
        self.nodes += other.nodes
        self.passes |= other.passes
        self.reached |= other.reached
        self.relayed |= other.relayed
        self.hidden |= other.hidden
        self.cut = other.cut | self.cut
        self.frozen |= other.frozen
        self.unreached |= other.unreached
