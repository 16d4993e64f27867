"""Which of a DataLoader's batches a backward pass was given.

It need not be the latest, as Accelerate fetches one ahead and a trainer may fetch a whole window.
Traced steps show which it is. Steady steps assume the order that those showed, or name no batch.
"""

import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from gradlab._capture.measure.tensors import readable
from gradlab._trace.model import SiteId

FeedKey = tuple[SiteId, SiteId | None]  # where the loader is built, and where it is iterated

_WAITING = 64  # batches that are remembered until a pass uses them
_HELD = 8  # and of those, how many with their tensors


@dataclass(slots=True)
class Fetched:
    """One call of a loader's `__next__`."""

    loader: SiteId
    number: int  # among its feed's
    ended: bool = False  # it gave no batch
    indices: Any = None
    subset: "weakref.ref[Subset] | None" = None
    _tensors: dict[str, Callable[[], Tensor | None]] = field(default_factory=dict)

    def remember(self, tensors: Iterable[tuple[str, Tensor]], copy: bool = False) -> None:
        """For as long as the user holds them. `--dump` needs them for longer, and so a `copy`."""
        self._tensors = {
            name: repeat(tensor.clone()).__next__ if copy else weakref.ref(tensor)
            for name, tensor in tensors
        }

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """By the expression that leads to each. Empty unless all can still be read."""
        found = {prefix + name: held() for name, held in self._tensors.items()}
        alive = {name: t for name, t in found.items() if t is not None and readable(t)}
        return alive if len(alive) == len(found) else {}

    def samples(self) -> tuple[int, ...]:
        """The indices into the dataset beneath any `Subset`. Empty if they are no integers."""
        try:
            samples = [operator.index(index) for index in self.indices]
            dataset: Any = self.subset and self.subset()
            if self.subset and dataset is None:
                return ()
            while type(dataset) is Subset:
                samples = [operator.index(dataset.indices[index]) for index in samples]
                dataset = dataset.dataset
        except (TypeError, IndexError):
            return ()
        return tuple(samples)


@dataclass(slots=True)
class Feed:
    """The batches that one line takes from the loaders of another."""

    count: int = 0
    trains: bool = False
    recent: deque[Fetched] = field(default_factory=lambda: deque(maxlen=_WAITING))

    def add(self, fetched: Fetched) -> None:
        self.count = fetched.number
        self.recent.append(fetched)
        if len(self.recent) > _HELD:
            self.recent[-_HELD - 1].remember(())

    def after(self, number: int) -> int | None:
        """The number of the next batch."""
        for fetched in self.recent:
            if fetched.number > number and not fetched.ended:
                return fetched.number
        return None

    def take(self, number: int) -> Fetched | None:
        """Forget those before it, which no pass will use now."""
        recent = self.recent
        while recent and recent[0].number < number:
            recent.popleft()
        return recent[0] if recent and recent[0].number == number and not recent[0].ended else None


@dataclass(slots=True)
class BatchOrder:
    """How the passes on one line have taken a feed's batches, in every traced step."""

    last: int
    lag: int | None  # always this many fetches behind the latest
    in_turn: bool = True  # always the next

    def learn(self, feed: Feed, number: int) -> None:
        self.lag = self.lag if self.lag == feed.count - number else None
        self.in_turn &= feed.after(self.last) == number
        self.last = number

    def follow(self, feed: Feed) -> Fetched | None:
        """The batch of a steady pass. None unless all that was learned points to one new batch."""
        by_turn = feed.after(self.last) if self.in_turn else None
        number = by_turn if self.lag is None else feed.count - self.lag
        if number is None or number <= self.last:
            return None
        self.last, fetched = number, feed.take(number)
        return fetched if by_turn in (None, number) else None


class Feeds:
    """What the observer of loaders knows, for those that name, compare or save a batch."""

    def __init__(self) -> None:
        self.given: list[Fetched] = []  # to the pass that is running
        self.on_fetch: Callable[[], object] = bool
        self.by_key: dict[FeedKey, Feed] = defaultdict(Feed)
        self.orders: dict[SiteId | None, dict[FeedKey, BatchOrder]] = {}  # by the line of the pass

    def follow(self, site: SiteId | None) -> None:
        """Name the batches of a pass that is not traced."""
        self.given = []
        if orders := self.orders.get(site):
            found = [order.follow(self.by_key[key]) for key, order in orders.items()]
            self.given = [fetched for fetched in found if fetched is not None]
