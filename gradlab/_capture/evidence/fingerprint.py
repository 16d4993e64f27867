"""A bounded fingerprint of all the steps, and the precision that ran, for `gradlab diff`."""

import math
from array import array
from typing import Any
from zlib import crc32

import torch

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.patches import Around
from gradlab._capture.state.graph import live_nodes
from gradlab._capture.torch_internals import outputs_of
from gradlab._trace.model import SiteId
from gradlab._trace.sketches import Milestone, coarsest

_MOST = 256  # milestones; then every other one goes
_PRODUCTS = ("Addmm", "Mm", "Bmm", "Baddbmm", "Linear", "ScaledDotProduct")


class StepFingerprint(Evidence):
    """Stores the record's `fingerprint` and `precision`, for the first training loop.

    The fingerprint is made of losses and norms that were measured anyway, so it reads no tensor.
    """

    name = "fingerprint"

    def install(self, module: Any) -> None:
        self._losses: list[float] = []
        self._stride = 1
        self._sites: set[SiteId | None] = set()

    def on_backward(self, backward: BackwardPass) -> Around:
        event, loop = backward.event, self.context.thread.loop
        if event.traced and event.site not in self._sites:
            self._sites.add(event.site)
            record = self.context.record
            record.precision = coarsest(record.precision, *_precisions(backward))
        yield
        if event.value is not None and not loop.number and len(self._losses) < _MOST:
            self._losses.append(event.value)

    def on_step(self, update: Update) -> Around:
        traced = self.context.traced
        yield
        event = update.event
        if event.loop:
            return
        losses, self._losses = self._losses, []
        if not event.effective:
            return
        norms = [tracked.stats.norm for _, tracked in update.params if tracked.stats is not None]
        loss, norm, step = sum(losses), math.hypot(*norms), event.step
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
                last.depth_digest + traced * (step + 1),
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
