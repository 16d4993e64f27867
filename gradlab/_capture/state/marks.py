"""What the tracer knows about a live tensor that autograd does not."""

from msgspec import Struct
from torch import Tensor

from gradlab._trace.model import Broadcast, NodeId, Origin, ParamId, SiteId

# Where a DataLoader is built and where it is iterated, and the number of one of its batches.
BatchMark = tuple[tuple[SiteId, SiteId | None], int]


class Marks(Struct, gc=False):
    """The notes on one tensor. They last as long as it does."""

    site: SiteId | None = None  # where it was made
    time: int = 0
    cuts: frozenset[NodeId] = frozenset()  # the cuts that its value came through
    node: NodeId | None = None  # its "value" node, once it has entered a graph
    frozen: int = 0  # the frozen parameters that its value came from, as bits
    from_frozen: bool = False  # a Parameter that was made of such a value
    bit: int | None = None  # its own place among those, once it has been used as one
    initialized: SiteId | None = None
    random: bool = False  # the last write into it was a random draw
    filled: bool = False  # with one number, by a call such as `ones`
    frozen_by: tuple[SiteId | None, int] | None = None  # where and when it was frozen
    uniform: tuple[int, SiteId | None] | None = None  # the one integer that fills it, and whence
    non_finite: Origin | None = None
    unchecked: bool = False  # nothing has looked at its values
    blank: bool = False  # it is memory that a kernel or a transfer may fill unseen
    broadcasts: tuple[Broadcast, ...] = ()
    batch: BatchMark | None = None  # that its value came from, if it has no graph
    axis_added: bool = False  # made by unsqueeze or the like
    grad_of: ParamId | None = None  # it is, or is a view of, this parameter's `.grad`
    weights_of: ParamId | None = None  # it shares this parameter's memory


Operand = tuple[Tensor, Marks | None]
