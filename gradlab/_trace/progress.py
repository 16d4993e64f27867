"""How the training went: curves that count every step, spikes, and where batches came from."""

from typing import Literal

from gradlab._trace.model import Data, OptimizerId, SiteId

CurveKind = Literal["loss", "rate", "hand_rate", "clip"]
# The key of an update by hand's `evidence`: the rates of the objects that made it, by their class.
UPDATERS = "updaters"


class Span(Data, array_like=True):
    """A stretch of a curve's finite values, in a few numbers."""

    step: int  # of its first value
    count: int
    total: float
    squares: float
    low: float
    high: float


class Curve(Data):
    """Every value of one quantity, in a bounded number of spans.

    loss: the value of the backward passes at `site`.
    rate: the highest learning rate among the groups of `optimizer`, which steps at `site`.
    hand_rate: the same for the objects of the class `updater`, which is no optimizer of torch's.
    clip: the factor by which the clipping at `site` shrank the gradient, or its largest element.
    """

    kind: CurveKind
    site: SiteId | None
    optimizer: OptimizerId | None
    first: float
    last: float = 0.0
    last_step: int = 0
    non_finite: int = 0  # values that are in no span
    bites: int = 0  # of a clip: the calls that shrank the gradient
    width: int = 1  # values to a full span
    spans: list[Span] = []
    updater: str = ""


class Tally(Data):
    """The curves of one training loop. Thinning drops events only after they are counted here."""

    up_to: int = -1  # the id of the last event that is counted
    curves: list[Curve] = []


class Spike(Data):
    """A loss or a gradient norm far above the range of the passes before it."""

    of: Literal["loss", "gradient"]
    value: float
    low: float
    high: float
    passes: int  # how many that range covers


class Outlier(Data):
    """The row of a batch with the value that stands out most."""

    tensor: str  # a variable, or a place in what the loader gave, such as `batch[1]`
    row: int
    value: float
    others: float | None = None  # the largest magnitude in a typical row


class Batch(Data):
    """What a pass was given. With no `loader`, it is the tensors in the loop's variables."""

    loader: SiteId | None = None  # the key in the record's `loaders`
    samples: tuple[int, ...] = ()  # by row, the indices into the dataset beneath any `Subset`
    outlier: Outlier | None = None


class Loader(Data):
    """The DataLoaders that are built on one line."""

    iterated: SiteId | None = None
    workers: int = 0
    trains: bool = False  # a batch of it was seen to enter a backward pass
    epochs: int = 0  # how often it ran out
    digests: list[int] = []  # of its first batches, in order, if it has several workers


class PeerInputs(Data):
    """A digest of what entered a pass's graph, on this rank and on another."""

    peer: int
    own: int
    other: int
    loader: SiteId | None = None  # if it gave them


class Schedule(Data):
    """One of torch's learning-rate schedulers."""

    optimizer: OptimizerId
    type: str
    created: SiteId | None = None
    steps: int = 0  # calls of its `step`
    stepped: SiteId | None = None  # the first of them
    last_step: int = 0  # of the training loop, at the last of them
    rates: tuple[float, float] | None = None  # the lowest and the highest that it had set by then


class Dump(Data):
    """A folder that `--dump` wrote, or failed to."""

    folder: str
    step: int
    cause: str
    models: dict[str, str] = {}  # name -> file
    has_batch: bool = False
    error: str | None = None
