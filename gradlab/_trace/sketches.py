"""What runs are compared by: every trace's fingerprint, and the sketches of `gradlab diff`."""

from typing import Literal

from msgspec import Struct

from gradlab._trace.model import Data, ModuleId, ParamId, SiteId

Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = ("float64", "float32", "tf32", "float16", "bfloat16")
BUCKETS = 31  # a prime, so that a column of the usual even-width matrix visits them all
# A fixed random projection. It is linear, and keeps lengths and distances to about 15%.
Sketch = tuple[float, ...]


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


class ParamSketch(Data):
    """One parameter in one step, or this rank's shard of it. Shards add up."""

    start: int = 0  # of the shard, among the real numbers of the flattened whole
    weights: Sketch = ()
    grad: Sketch = ()  # as the optimizer found it; empty for None
    after: Sketch = ()  # the weights after an optimizer's update
    # The weights times the gradient, element by element, before and after the update. Adam turns a
    # gradient of pure rounding noise into a full-size update, which has no weight here.
    product: Sketch = ()
    product_after: Sketch = ()
    bits: tuple[int, int, int] = (0, 0, 0)  # checksums of `weights`, `grad` and `after`


class Flow(Data):
    """Tensors summed over all axes but the last, so that micro-batches and ranks add up."""

    sketch: Sketch
    squares: float
    count: int  # of elements


class Tap(Data, kw_only=True):
    """One input or output of a module, over all the passes of a step."""

    module: ModuleId
    call: int  # which of the module's calls within one call of the model
    side: Literal["in", "out"]
    position: int  # among that side's tensors
    width: int  # of the last axis
    value: Flow
    grad: Flow | None = None
    arrival: int = 0  # orders the gradients in time. The taps of one tensor share it
    caller: ModuleId | None = None
    is_data: bool = False  # given to the model, and computed from no parameter
    site: SiteId | None = None  # of the module's call
    node: int | None = None  # not a NodeId: an unused node may have been dropped


class StepSketch(Data):
    """One step. Only a traced one has taps other than the data."""

    params: dict[ParamId, ParamSketch] = {}
    repeated: list[ParamId] = []  # left out of `params`, as their last entry still holds
    taps: list[Tap] = []  # in the order of the forward pass
    loss: float | None = None  # summed over the passes
    backward: SiteId | None = None
    update: SiteId | None = None
    random: tuple[int, ...] = ()  # a checksum of each global generator, or 0 if it is untouched
