"""Whether the next rank's first passes were given the same values."""

from collections import Counter
from typing import Any

from gradlab._capture.context import Evidence
from gradlab._capture.distributed.dtensors import is_dtensor, ranks_of
from gradlab._capture.distributed.exchange import world
from gradlab._capture.hooks import BackwardPass, Output
from gradlab._capture.measure.batches import digest, is_data
from gradlab._capture.patches import Around
from gradlab._capture.torch_internals import RANKS
from gradlab._trace.events import Backward
from gradlab._trace.model import SiteId
from gradlab._trace.progress import PeerInputs

_PASSES = 8
_TENSORS = 16  # of each pass, from loaders and from elsewhere


class PeerDigests(Evidence):
    """Stores the `peer_inputs` of the first passes, which are traced and kept. It waits for nobody.

    It digests what enters the graph and not what is loaded, since each rank may take its own slice.
    Ranks that compute with one DTensor, as in tensor parallelism, must share their batch, and are
    not compared.
    """

    name = "peer_inputs"
    feature = RANKS
    traced_only = True

    def install(self, module: Any) -> None:
        self._passes = 0
        self._shares_batch = False
        self._digests: dict[SiteId | None, int] = {}  # by loader; None for all other tensors
        self._taken: Counter[bool] = Counter()
        self._pending: list[tuple[str, Backward, int, SiteId | None]] = []

    def on_output(self, output: Output) -> None:
        if self._passes >= _PASSES or output.node is None or world()[1] == 1:
            return
        output.repeatable &= not any(is_data(tensor) for tensor, _ in output.operands)
        for tensor, marks in output.operands:
            if not self._shares_batch and is_dtensor(tensor):
                self._shares_batch = self.context.exchange.peer() in ranks_of(tensor)
            loader = marks.batch[0][0] if marks is not None and marks.batch else None
            if is_data(tensor) and tensor.numel() > 1 and self._taken[loader is None] < _TENSORS:
                self._taken[loader is None] += 1
                self._digests[loader] = digest(tensor, self._digests.get(loader, 0))

    def on_backward(self, backward: BackwardPass) -> Around:
        digests, self._digests, self._taken = self._digests, {}, Counter()
        if digests:
            self._passes += 1
            loaders = [loader for loader in digests if loader is not None]
            own = sum(map(digests.__getitem__, loaders)) if loaders else digests[None]
            topic = f"inputs{self._passes}"
            self.context.exchange.post(topic, str(own).encode())
            if not self._shares_batch:
                self._pending.append((topic, backward.event, own, next(iter(loaders), None)))
        yield
        self.before_stop()

    def before_stop(self) -> None:
        for entry in list(self._pending):
            (topic, event, own, loader), peer = entry, self.context.exchange.peer()
            if (other := self.context.exchange.read(topic, peer, wait=False)) is not None:
                event.peer_inputs = PeerInputs(peer, own, int(other), loader)
                self._pending.remove(entry)
