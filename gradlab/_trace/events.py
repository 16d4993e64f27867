"""What happened to the gradients, in order."""

from typing import Any, Literal

from gradlab._trace.model import (
    Data,
    Grads,
    ModuleId,
    NodeId,
    OptimizerId,
    ParamId,
    SiteId,
    TermKey,
)
from gradlab._trace.observations import Drift, ModeUse
from gradlab._trace.progress import Batch, PeerInputs, Spike


class BaseEvent(Data, kw_only=True, tag_field="event"):
    """What every event has. Capture fills in `id`, `step`, `loop` and `in_closure` as it emits."""

    id: int = 0
    # The training step that the event belongs to. A new step begins when a parameter is updated
    # again after another backward pass, so the optimizers of one iteration share a number.
    step: int = 0
    loop: int = 0  # threads that train different parameters at once count their steps apart
    site: SiteId | None = None
    grads: Grads = {}  # the gradients that changed, as they were just afterwards
    in_closure: bool = False  # ran inside optimizer.step
    evidence: dict[str, Any] = {}  # plain data, by kind, of the kinds that have no field


class ZeroGrad(BaseEvent, kw_only=True, tag="zero_grad"):
    """Gradients were set to None or to zero."""

    params: tuple[ParamId, ...] = ()
    by: Literal["optimizer", "module", "hand"] = "optimizer"
    effective: bool = True  # False where a wrapper swallowed the request


class Overwrite(Data):
    """A tensor that `node` saved for backward, and the write that spoiled it."""

    node: NodeId
    saved_as: str
    shape: tuple[int, ...]
    param: ParamId | None = None
    source: NodeId | None = None
    op: str | None = None
    site: SiteId | None = None


class Wrapper(Data):
    """A DistributedDataParallel whose parameters a pass reached, as it was then."""

    params: tuple[ParamId, ...]
    called: bool = True  # its forward had run, with grad, since the last pass that reached them
    hook: SiteId | None = None  # where it was given a communication hook
    recast: dict[ParamId, SiteId | None] = {}  # where they first changed dtype or device under it


class Backward(BaseEvent, kw_only=True, tag="backward"):
    """A backward pass, by any of autograd's functions. Only a traced one has `roots`."""

    roots: tuple[NodeId, ...] = ()
    reached: tuple[ParamId, ...] = ()  # parameters whose `.grad` it wrote
    value: float | None = None
    traced: bool = True  # False if the forward pass's calls were not seen
    # Cheap to read at any depth: the kinds of node at the top of the graph, and how many nodes
    # autograd made since the last pass.
    outline: tuple[str, ...] = ()
    reduced_axes: int = 0  # the axes longer than 1 that are reduced on the way to those, in all
    operations: int = 0
    graph_size: int | None = None  # counted when traced, or when other parameters were reached
    accumulates: bool = True  # False for autograd.grad
    targets: tuple[NodeId, ...] = ()  # the `inputs` argument
    # If traced, the ids of earlier passes whose gradient stopped at a cut and goes on in this one.
    relays: tuple[int, ...] = ()
    retain_graph: bool = False
    scale: float | None = None  # a scaler's factor, already divided out of `value` and `grads`
    micro_step: bool = False  # a wrapper was still accumulating, and did not sync
    window: int | None = None  # the accumulation count that Accelerate was given
    engine_divides: bool = False  # by its accumulation count, perhaps in a hook and not the graph
    alone: bool = False  # Accelerate ran it as the only process
    wrappers: tuple[Wrapper, ...] = ()  # in a steady step, only those not called, or recast
    error: str | None = None
    overwrite: Overwrite | None = None
    # Edges (node, input) that carried only zeros although the node received some gradient.
    zero_edges: tuple[tuple[NodeId, NodeId], ...] = ()
    # Nodes that turned a finite gradient into NaN or Inf, in the order that they ran.
    poisoning: tuple[NodeId, ...] = ()
    spike: Spike | None = None
    batches: tuple[Batch, ...] = ()  # only of the first passes that spike or are not finite
    peer_inputs: PeerInputs | None = None
    modes: tuple[ModeUse, ...] = ()  # if traced: each model's last call that depends on its mode
    in_eval: tuple[ModuleId, ...] = ()  # at any depth: those of such models now in eval mode


class Clip(BaseEvent, kw_only=True, tag="clip"):
    """A call of one of torch's two clipping functions."""

    params: tuple[ParamId, ...] = ()
    by: Literal["norm", "value"] = "norm"
    limit: float = 0.0
    measured: float = 0.0  # the total norm, or the largest magnitude, before clipping
    scaled: bool = False  # the gradients still carried a scaler's factor


class Unscale(BaseEvent, kw_only=True, tag="unscale"):
    """A scaler divided its factor out of the gradients."""

    params: tuple[ParamId, ...] = ()


class Read(BaseEvent, kw_only=True, tag="read"):
    """The user's code computed something from `.grad`; with no `params`, an activation's."""

    params: tuple[ParamId, ...] = ()
    whole: bool = False  # kept every element, rather than a summary such as a norm


class MissingGrad(BaseEvent, kw_only=True, tag="missing_grad"):
    """The last torch call of the watch read a `.grad` that was None."""

    param: ParamId | None = None
    leaf: bool = True
    requires_grad: bool = True
    made: SiteId | None = None  # where the tensor was computed


class Edit(BaseEvent, kw_only=True, tag="edit"):
    """`.grad` changed outside backward, zero_grad, clipping and the optimizer."""

    replaced: bool = False  # assigned or overwritten, rather than adjusted


class Write(BaseEvent, kw_only=True, tag="write"):
    """Weights changed, and not by applying their gradient: a copy, a clamp, an average."""

    params: tuple[ParamId, ...] = ()


class Step(BaseEvent, kw_only=True, tag="step"):
    """An update of the weights from their gradients, or a request for one that was skipped."""

    optimizer: OptimizerId | None = None  # None for a hand-written update
    params: tuple[ParamId, ...] = ()
    measured: bool = True  # whether `moved` was looked at
    moved: tuple[ParamId, ...] = ()
    update_ratios: dict[ParamId, float] = {}  # |change| / |weight|, from a sample of elements
    effective: bool = True  # False where a wrapper or a scaler skipped the request
    skipped: Literal["accumulating", "overflow"] | None = None
    scaled: bool = False  # the gradients still carried a scaler's factor
    paused: tuple[ParamId, ...] = ()  # in a group whose learning rate was zero
    resized: bool = False  # steady, and has settled on a count of operations that none traced had
    drifts: tuple[Drift, ...] = ()


class Retention(BaseEvent, kw_only=True, tag="retention"):
    """Graphs of finished steps were still alive in one variable. `site` made what it holds."""

    graphs: int = 0
    holder: str | None = None
    chained: bool = False  # one tensor links them all, rather than a container
    stores: tuple[SiteId, ...] = ()  # statements that put items into it, the nearest first


class Comparison(BaseEvent, kw_only=True, tag="comparison"):
    """This rank against another, around one optimizer step."""

    of_step: int
    peer: int
    params: tuple[ParamId, ...] = ()  # those that both ranks have
    apart_before: tuple[ParamId, ...] = ()
    grads_apart: tuple[ParamId, ...] = ()
    apart_after: tuple[ParamId, ...] = ()
    agreed_at_backward: tuple[ParamId, ...] = ()  # of `grads_apart`, those equal until after it
    # Of those apart, where either rank did this since the optimizer's previous step:
    reduced: dict[ParamId, SiteId] = {}  # gave the gradient to a collective
    edited: dict[ParamId, SiteId] = {}  # changed the gradient, after the last backward pass
    written: dict[ParamId, SiteId] = {}  # changed the weights


class UnfinishedReduction(BaseEvent, kw_only=True, tag="unfinished_reduction"):
    """DDP refused a forward pass, as it was still waiting for some of the last one's gradients."""

    params: tuple[ParamId, ...] = ()  # all that it expects
    frozen: tuple[ParamId, ...] = ()


class Resume(BaseEvent, kw_only=True, tag="resume"):
    """An optimizer's first step on weights read from a file. `site` is where they were loaded."""

    optimizer: OptimizerId | None = None
    params: tuple[ParamId, ...] = ()
    saved_state: dict[str, int | None] = {}  # optimizer state saved with them: parameter counts
    state_restored_at: SiteId | None = None
    restored_rate: float | None = None  # the highest among its groups, as they were loaded
    had_state: bool = False
    keeps_state: bool = False
    scheduler: str | None = None
    scheduler_site: SiteId | None = None
    schedule_position: int = 0


class Attribution(BaseEvent, kw_only=True, tag="attribution"):
    """The gradient that the next step applies, split by loss term."""

    terms: tuple[str, ...] = ()
    keys: tuple[TermKey, ...] = ()  # one for each term, to find it in the routes
    # For each parameter, the terms that reach it, as indexes into `terms`, and the inner products
    # of their weighted gradients, row by row. Any module's norms and cosines follow from these.
    reach: dict[ParamId, tuple[int, ...]] = {}
    products: dict[ParamId, tuple[float, ...]] = {}
    rank_local: bool = False  # this rank's batch, before any averaging
    declined: str | None = None  # why there are no figures


class Gap(BaseEvent, kw_only=True, tag="gap"):
    """Stands for dropped events that showed nothing new. `grads` is their net effect."""

    backwards: int = 0


Event = (
    ZeroGrad
    | Backward
    | Clip
    | Unscale
    | Read
    | MissingGrad
    | Edit
    | Write
    | Step
    | Retention
    | Comparison
    | UnfinishedReduction
    | Resume
    | Attribution
    | Gap
)
