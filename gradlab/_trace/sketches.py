"""What runs are compared by: every trace's fingerprint, and the sketches of `gradlab diff`."""

from typing import Literal, NamedTuple

from msgspec import Struct

from gradlab._trace.model import Data, ModuleId, ParamId, SiteId

Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = ("float64", "float32", "tf32", "float16", "bfloat16")
BUCKETS = 31  # a prime, so that a column of the usual even-width matrix visits them all
# A sketch is a fixed random projection. It is linear, and keeps lengths and distances to about 15%.
# A tensor has one for each of these parts: its values as the step begins, its gradient as the
# optimizer finds it, its values after the update, and each of those values times the gradient.
WEIGHTS, GRAD, AFTER, PRODUCT, PRODUCT_AFTER = PARTS = range(5)


def coarsest(*names: str | None) -> Precision | None:
    """Names that are no floating-point precision are passed over."""
    return next((known for known in reversed(PRECISIONS) if known in names), None)


class Milestone(Struct, array_like=True, gc=False):
    """Running totals after so many steps. The difference of two describes the steps between."""

    steps: int = 0
    loss: float = 0.0  # of the finite values that `backward` was called on
    norm: float = 0.0  # of the finite gradient norms that the updates applied
    loss_digest: int = 0  # sums of checksums, which any change of a bit shows in
    norm_digest: int = 0
    depth_digest: int = 0  # of which updates were traced: their norms are more exact


class Variant(NamedTuple):
    """How a further run of a comparison differs from the user's own."""

    steps: int | None = None  # after which it is stopped
    close: int | None = None  # a step that is looked at as closely as the first ones
    precision: Precision | None = None  # the coarsest that it may compute in
    stored: Precision | None = None  # that its first weights are rounded to, as the other run's are
    dropout_off: int | None = None  # from this step on

    @property
    def deep(self) -> range:
        """That step, with its neighbours."""
        return range(0) if self.close is None else range(max(0, self.close - 3), self.close + 2)


class RerunFailed(Exception):
    """A further run ended in an error. The text says which."""


class TensorSketch(Data, array_like=True, gc=False):
    """One tensor in one step, or this rank's shard of it. Shards add up."""

    start: int  # of the shard, among the real numbers of the flattened whole
    unit: float  # the relative spacing of its dtype's numbers
    bits: tuple[int, ...]  # checksums, in the order of the parts. 0 where one was not taken
    sums: bytes  # a float64 sketch for each part
    turn: int = 0  # which of the step's optimizers stepped it, counting those with passes before


class Buffer(Data):
    """A tensor of a module's `state_dict` that is no parameter."""

    module: ModuleId
    attribute: str
    shape: tuple[int, ...]


class Dropout(Data):
    """One place in the forward pass that drops values."""

    rate: float
    after: ModuleId | None  # the last layer with parameters that was called before it
    site: SiteId | None


class Digests(Data, array_like=True, gc=False):
    """Checksums of one step. Each is a sum over tensors, so their order does not matter."""

    weights: int = 0  # of the parameters that are trained, as the step begins
    grads: int = 0
    after: int = 0
    state: int = 0  # of the other parameters, and the buffers
    data: int = 0  # of the models' inputs, in any order and any split
    batches: int = 0  # of the same, as they came
    # Of its state as the step begins, at first and after a `state_dict`. Else 1 if it has any.
    optimizer: int = 0
    schedule: int = 0  # of the schedulers' positions
    generators: int = 0  # as the first model is called
    # Of the kinds of operation in each pass, but for reshapes and those on the loss itself.
    operations: int = 0


class Flow(Data):
    """The sum of some rows of tensors, so that micro-batches and ranks add up."""

    sketch: tuple[float, ...]
    squares: float
    count: int  # of elements

    def __add__(self, other: "Flow") -> "Flow":
        sums = tuple(a + b for a, b in zip(self.sketch, other.sketch, strict=True))
        return Flow(sums, self.squares + other.squares, self.count + other.count)


class Tap(Data, kw_only=True):
    """An input or output of a module, or a result of a torch call in it, over a step's passes."""

    module: ModuleId
    call: int  # which of the module's calls within one call of the model
    side: Literal["in", "op", "out"]
    position: str  # a keyword or a key, or else a number
    width: int  # of the last axis, or 0 if that varies
    value: Flow
    live: Flow | None = None  # of the rows that get gradient, so without padding
    scored: Flow | None = None  # of those that get it at the model's end
    grad: Flow | None = None
    arrival: int = 0  # orders the gradients in time. The taps of one tensor share it
    turn: int = 0  # of the optimizer that it led to
    grad_turn: int = 0  # and of the one that its gradient did
    calls: int = 1  # that were added up
    caller: ModuleId | None = None
    is_data: bool = False  # given to the model, perhaps handed on, and computed from no parameter
    site: SiteId | None = None  # of the call
    node: int | None = None  # not a NodeId: an unused node may have been dropped


class StepSketch(Data, kw_only=True):
    """One step. The one after the last has only the tensors, as the training left them."""

    digests: Digests
    trained: TensorSketch  # the sum of all those, of which each rank has its share
    state: TensorSketch
    copies: TensorSketch | None = None  # of the weights, in plain tensors; `start` counts them
    copied_at: SiteId | None = None
    copied_size: int = 0  # their elements
    settings: dict[str, tuple[float, ...]] = {}  # the optimizers', each with its distinct values
    loss: float | None = None  # summed over the passes
    passes: int = 0
    draws: bool = False  # a forward pass drew random numbers
    restored: bool = False  # torch's generator had been given a state
    backward: SiteId | None = None
    update: SiteId | None = None
    # Only in the steps that are sketched tensor by tensor:
    params: dict[ParamId, TensorSketch] = {}
    buffers: dict[int, TensorSketch] = {}
    repeated: list[ParamId] = []  # left out of `params`, as their last entry still holds
    new_buffers: dict[int, Buffer] = {}  # the first step with one says what it is
    taps: list[Tap] = []  # in the order of the forward pass; only of steps that were looked at
    dropouts: list[Dropout] = []  # if it was turned off
