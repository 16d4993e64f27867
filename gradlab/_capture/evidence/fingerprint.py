"""A bounded fingerprint of all the steps, and the precision that ran, for `gradlab diff`."""

import math
from array import array
from operator import attrgetter
from typing import Any, get_args
from zlib import crc32

import torch

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.state.graph import live_nodes
from gradlab._capture.torch_internals import outputs_of
from gradlab._trace.events import Backward, Event, Step
from gradlab._trace.model import Grads, SiteId
from gradlab._trace.sketches import Milestone, coarsest

_MOST = 256  # milestones; then every other one goes
_NORM = attrgetter("norm")
_PRODUCTS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Linear", "ScaledDotProduct")


class StepFingerprint(Evidence):
    """Stores the record's `fingerprint` and `precision`, for the first training loop.

    The fingerprint is made of losses and norms that were measured anyway, so it reads no tensor.
    """

    name = "fingerprint"
    traced_only = True
    events = get_args(Event)

    def install(self, module: Any) -> None:
        self._losses: list[float] = []
        self._stride = 1
        self._sites: set[SiteId | None] = set()
        self._grads: Grads = {}  # as the events so far have left them

    def on_backward(self, backward: BackwardPass) -> None:
        event, record = backward.event, self.context.record
        if event.traced and event.site not in self._sites:
            self._sites.add(event.site)
            record.precision = coarsest(record.precision, *_precisions(backward))

    def on_event(self, event: Event) -> None:
        if event.loop:
            return
        self._grads.update(event.grads)
        if type(event) is Backward and event.value is not None and len(self._losses) < _MOST:
            self._losses.append(event.value)
        elif type(event) is Step and event.effective and event.optimizer is not None:
            self._add(event)

    def _add(self, event: Step) -> None:
        losses, self._losses = self._losses, []
        norms = [*map(_NORM, filter(None, map(self._grads.get, event.params)))]
        loss, norm, step = sum(losses), math.hypot(*norms), event.step
        if len(self._grads) > 2 * len(params := self.context.record.params):
            self._grads = {param: s for param, s in self._grads.items() if param in params}
        marks = self.context.record.fingerprint
        last = marks[-1] if marks else Milestone()
        if marks and (last.steps > step or last.steps % self._stride):
            marks.pop()
        marks.append(
            Milestone(
                step + 1,
                last.loss + (loss if math.isfinite(loss) else 0.0),
                last.norm + (norm if math.isfinite(norm) else 0.0),
                last.loss_digest + crc32(array("d", losses), step),
                last.norm_digest + crc32(array("d", norms), step),
                last.depth_digest + (step + 1 if event.measured else 0),
            )
        )
        if len(marks) > _MOST:
            self._stride *= 2
            marks[:-1] = [mark for mark in marks[:-1] if not mark.steps % self._stride]


def _precisions(backward: BackwardPass) -> set[str]:
    found = set()
    for live in live_nodes(backward.tops, leaves=True):
        for output in outputs_of(live):
            found.add(str(output.dtype.to_real()).removeprefix("torch."))
            if output.dtype is torch.float32 and _may_use_tf32(type(live).__name__):
                found.add("tf32")
    return found


def _may_use_tf32(op: str) -> bool:
    """No dtype shows it. torch 2.9 has new switches, and raises if the old ones are then read."""
    if not torch.cuda.is_initialized():
        return False
    cudnn: Any = torch.backends.cudnn
    if op.startswith(_PRODUCTS):
        switches: Any = torch.backends.cuda.matmul
    elif op.startswith(("Convolution", "CudnnRnn")):
        switches = getattr(cudnn, "conv" if op.startswith("Convolution") else "rnn", cudnn)
    else:
        return False
    newer = getattr(switches, "fp32_precision", None)
    return bool(switches.allow_tf32) if newer is None else newer == "tf32"
