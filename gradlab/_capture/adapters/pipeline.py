"""torch's pipeline parallelism, in which each rank runs some stages of one model."""

from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.torch_internals import (
    INPUT_HALF,
    PIPELINE_STAGES,
    PIPELINES,
    STAGE_BASE,
    STAGE_TRIALS,
    WEIGHT_HALF,
)
from gradlab._capture.training import gradients
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Backward


class Pipeline(Adapter):
    """Notes this rank's stages, so that no other stage's weights are taken for copies of theirs.

    A zero-bubble schedule splits each backward pass in two, one for the stage's inputs and a later
    one for its weights, and adds the results to `.grad` itself. They are recorded as one pass.
    """

    library = PIPELINE_STAGES
    name = "ranks"
    feature = PIPELINES
    dormant = True

    def install(self, module: Any) -> None:
        self._in_first_half = False
        self._latest: Backward | None = None
        self._begun: dict[int, Backward] = {}  # by what the first half leaves for the second
        around = self.context.patches.around
        around(getattr(module, STAGE_BASE), "forward_one_chunk", self._forward)
        around(module, INPUT_HALF, self._first_half)
        around(module, WEIGHT_HALF, self._second_half)
        for name in STAGE_TRIALS:
            around(module.PipelineStage, name, self._trial)

    def _trial(self, call: PatchedCall) -> Around:
        """A stage finds its shapes by a pass over uninitialized memory, which is no training."""
        with self.context.hidden():
            yield

    def _forward(self, call: PatchedCall) -> None:
        exchange = self.context.exchange
        exchange.stages = tuple(sorted({*exchange.stages, call.args[0].stage_index}))

    def on_backward(self, backward: BackwardPass) -> None:
        if self._in_first_half:
            event = self._latest = backward.event
            event.accumulates, event.targets, event.retain_graph = True, (), False

    def _first_half(self, call: PatchedCall) -> Around:
        self.wake()
        self._in_first_half, self._latest = True, None
        try:
            yield
        finally:
            self._in_first_half = False
        if self._latest is not None:
            self._begun[id(call.result[1])] = self._latest
            gradients.credit(self.context, self._latest)

    def _second_half(self, call: PatchedCall) -> Around:
        if (event := self._begun.pop(id(call.argument(1, "param_groups")), None)) is not None:
            catch_up(self.context)
            with self.context.hidden():
                yield
            gradients.credit(self.context, event)
