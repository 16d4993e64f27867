"""The things that events refer to: source lines, parameters, graph nodes and gradients.

Field names are the saved format. See docs/trace-format.md before changing one.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal, NewType

from msgspec import Struct

SiteId = NewType("SiteId", int)
ParamId = NewType("ParamId", int)
ModuleId = NewType("ModuleId", int)
OptimizerId = NewType("OptimizerId", int)
# Nodes and events take their ids from one clock, so ids also say what came first.
NodeId = NewType("NodeId", int)
# What a loss term keeps from pass to pass: its name, its site, and its number among those alike.
TermKey = tuple[str, SiteId | None, int]
FROZEN_EVIDENCE = "frozen"  # without this kind, an empty `Node.frozen` says nothing
# Keys of a node's `evidence`.
LOG_PROB = "log_prob"  # a distribution's `log_prob` made it
READ = "read"  # the user's code took its value
DIVISOR = "divisor"  # it is one number, divided by a tensor that held this integer


class Data(Struct, omit_defaults=True):
    """The base of the schema's types. A field at its default is left out of the file."""


class Site(Data):
    """An expression in the user's code, with the user's call that led to it."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0  # on `line`; columns count characters from 0
    lines: tuple[int, int] = (0, 0)  # the first and last line of its statement
    function: str = ""
    code: str = ""
    target: str | None = None  # the name that the expression is assigned to
    caller: SiteId | None = None
    key: str | None = None  # the literal key that it is stored under in a dict
    returned: bool = False  # its value is what the function returns
    library: bool = False  # in an installed library, which the user's code called
    returned_at: int | None = None  # its value's position in the tuple that the function returns
    targets: tuple[str | None, ...] = ()  # the names that its value is unpacked into


class Module(Data):
    """An `nn.Module`. `parent` follows its name, and `holder` the way that it was built."""

    name: str  # the user's dotted name, without wrapper prefixes
    type: str
    parent: ModuleId | None = None
    training: bool = True  # at its last traced backward pass or step
    holder: ModuleId | None = None
    collection: bool = False  # a ModuleList or a ModuleDict
    written_by: Literal["user", "library"] | None = None  # its `forward`; None for a container


class Parameter(Data):
    """A tensor that can collect `.grad`: an `nn.Parameter` or a plain leaf."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    seen: int  # clock time of discovery
    plain: bool = False  # not an nn.Parameter
    trainable: bool = True  # required grad at some backward pass
    module: ModuleId | None = None
    created: SiteId | None = None
    created_at: int = 0
    container: SiteId | None = None  # makes the plain list or dict in which a module keeps it
    initialized: SiteId | None = None  # the last write before training
    cast: SiteId | None = None  # the `.to()` or `.half()` that gave it its dtype
    frozen_by: SiteId | None = None  # what had turned `requires_grad` off, at a traced pass
    frozen_at: int = 0
    from_frozen: bool = False  # it was made of a frozen parameter's values
    wrapped: bool = False  # DistributedDataParallel averages its gradient
    wrapped_at: SiteId | None = None
    zero_filled: bool = False  # a data-parallel wrapper gave it zeros where no pass reached it
    transient: bool = False  # made and dropped inside one pass, like an input
    owned: bool = False  # by a module, by an optimizer, or given to the watch
    aliases: tuple[str, ...] = ()  # its other names, where modules share it
    symmetric: bool = False  # its rows started equal and received equal gradients
    # Its values changed during the training, while nothing applied a gradient to it.
    updated_by: Literal["loading", "writing"] | None = None
    copied: bool = False  # at its first gradient it was in no optimizer, and equal to one that was


class Optimizer(Data):
    """An optimizer, with the parameters that it last held."""

    name: str
    type: str
    params: tuple[ParamId, ...] = ()
    created: SiteId | None = None
    created_at: int = 0
    engine: SiteId | None = None  # where a DeepSpeed engine took it over
    paused_by: SiteId | None = None  # the scheduler that set all its rates to zero when built
    bases: tuple[str, ...] = ()  # its class and those it derives from, except the user's own


class RawTensor(Data):
    """A dense tensor as little-endian bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Stats(Data, gc=False):  # one for each parameter and step; the collector need not visit
    """One gradient in a few numbers. For complex values `sum` and `head` are real parts."""

    sum: float
    norm: float
    absmax: float
    brief: bool = False  # only `norm` was measured; `absmax` repeats it
    head: tuple[float, ...] = ()
    imag_sum: float | None = None
    imag_head: tuple[float, ...] = ()
    raw: RawTensor | None = None
    unread: bool = False  # it exists, and nothing else is known: it is neither zero nor non-finite

    @property
    def zero(self) -> bool:
        return self.absmax == 0

    @property
    def finite(self) -> bool:
        return self.unread or math.isfinite(self.absmax)


UNREAD = Stats(math.nan, math.nan, math.nan, brief=True, unread=True)
Grads = dict[ParamId, Stats | None]


def joint_norm(grads: Iterable[Stats]) -> float | None:
    """None if one of them could not be read."""
    parts = [*grads]
    return None if any(s.unread for s in parts) else math.hypot(*(s.norm for s in parts))


class Origin(Struct, frozen=True):
    """Where a forward NaN or Inf first appeared."""

    op: str
    site: SiteId | None
    value: Literal["NaN", "Inf"]
    # made: computed from finite inputs; given: already in an input; asked: a literal, as in a mask;
    # weights: already in a parameter; skimmed: made at or before `site`, by skimmed calls;
    # unread: the same, from a tensor that could not be read
    how: Literal["made", "given", "asked", "weights", "skimmed", "unread"] = "made"


class Broadcast(Struct, frozen=True):
    """A call that broadcast two tensors against each other, and what became of the result."""

    op: str
    site: SiteId | None
    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]
    # Of the operand with more axes:
    axis_added: bool = False  # it came straight from `unsqueeze` or the like,
    axis_added_at: SiteId | None = None  # only in format 2, which must load whole
    one_source: bool = False  # and is a view of the same tensor as the other
    both_trained: bool = False  # both operands require grad
    mapped_by: tuple[str, ...] = ()  # the calls since that kept the result's shape, each once
    reduced_by: tuple[str, ...] = ()  # and those that took axes away
    met_table: bool = False  # one of them had another operand of the result's shape


class Values(Data):
    """The range of a loss's argument, and of the totals of its first rows over the classes."""

    low: float
    high: float
    sums_to_one: bool = False
    mass: float = 0.0  # the largest logsumexp, which is 0 for log-probabilities


class LossInputs(Data):
    """What one of torch's losses was given. The node's `call` names the loss."""

    source: NodeId | None = None  # of its first argument
    input: Values | None = None
    target: Values | None = None
    options: tuple[str, ...] = ()  # those of `log_input`, `log_target` and `weight` that were on
    count: int | None = None  # the labels that were not ignored
    start: int | None = None  # where its first argument begins, if that is a slice of a tensor


class Node(Data):
    """A vertex of the forward graph. `inputs` point upstream, towards the parameters.

    op:    an autograd node; `op` is its class name, such as "AddmmBackward0".
    leaf:  a parameter. It has inputs only if it was wrapped around a cut value.
    cut:   a place where the value went on without its graph; `op` says how: "detach", "data",
           "item", "numpy", "no_grad", "checkpoint", "constructor", "integer", "grad", "gather",
           "deepcopy", "opaque", or a distribution's "sample" ("draw" if it has no `rsample`).
           Cuts in one no_grad block form a chain, each an input of the next.
    value: a tensor or number with no graph that came from cuts, which are its inputs.

    Gradient flows only from an op to its op and leaf inputs.
    """

    kind: Literal["op", "leaf", "cut", "value"]
    op: str = ""
    inputs: tuple[NodeId, ...] = ()
    site: SiteId | None = None
    module: ModuleId | None = None
    shape: tuple[int, ...] | None = None
    name: str | None = None  # the user's variable, if one held this tensor at a backward pass
    call: str | None = None  # the torch function that the user's code called
    param: ParamId | None = None
    value: float | None = None  # of a "value" node that is one number
    asked: bool = False  # a cut whose value the user's code then detached, or took out of torch
    reduction: Literal["mean", "sum"] | None = None  # how it reduced a batch to one number
    saves: bool = False  # keeps tensors for backward, so a backward pass frees it
    # If the node is linear in its inputs, their coefficients (NaN where one is a tensor).
    weights: tuple[float, ...] | None = None
    factors: tuple[float, ...] = ()  # the constant vector that multiplies a stack of losses
    gaps: tuple[int, ...] = ()  # in a stack, the positions of the operands with no graph
    frozen: tuple[ParamId, ...] = ()  # frozen parameters whose values enter the graph here
    hooked: bool = False  # a module's backward hook sees what it sends on
    non_finite: Origin | None = None
    ignored_labels: tuple[int, SiteId | None] | None = None  # if all were: the index, and whence
    loss: LossInputs | None = None
    broadcasts: tuple[Broadcast, ...] = ()  # those whose result it is, or sums up
    evidence: dict[str, Any] = {}  # plain data, by kind, of the kinds that have no field
