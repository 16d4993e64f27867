"""Whether the layers that no optimizer holds began as a copy of trained ones."""

from typing import Any

import torch

from gradlab._capture.context import Observer
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import readable
from gradlab._capture.measure.weight_samples import WeightSample, samples
from gradlab._capture.patches import Around
from gradlab._capture.state.registry import Live
from gradlab._trace.model import ParamId


class Copies(Observer):
    """Stores such a parameter's `copied`, at the first traced pass that gives it a gradient.

    It compares values, so it does not matter how the copy was made. No rule needs it: it only
    softens a finding.
    """

    traced_only = True

    def install(self, module: Any) -> None:
        self._known: set[ParamId] = set()

    def on_backward(self, backward: BackwardPass) -> Around:
        yield
        params = [*self.context.loops.params(self.context.thread.loop)]
        fed = [(w, t) for w, t in params if t.passes and t.id not in self._known]
        self._known.update(tracked.id for _, tracked in fed)
        new = [(w, t) for w, t in fed if not (t.info.plain or t.stepped)]
        optimizers = self.context.registry.optimizers.items() if new else ()
        held = {p for _, key in optimizers for p in self.context.record.optimizers[key].params}
        if unheld := [(w, t) for w, t in new if t.id not in held]:
            shapes = {tracked.info.shape for _, tracked in unheld}
            originals = [(w, t) for w, t in params if t.id in held and t.info.shape in shapes]
            if originals and _are_copies(unheld, originals):
                for _, tracked in unheld:
                    tracked.info.copied = True


def _are_copies(unheld: list[Live], originals: list[Live]) -> bool:
    """Constants alone, such as zero biases, are equal without any copying."""
    weights = [weight for weight, _ in (*unheld, *originals)]
    if not all(readable(weight) and weight.layout == torch.strided for weight in weights):
        return False
    values = samples([WeightSample.of(weight, checksum=False) for weight in weights])
    own, trained = values[: len(unheld)], {value.tobytes() for value in values[len(unheld) :]}
    varies = any((value != value[:1]).any() for value in own)
    return varies and all(value.tobytes() in trained for value in own)
