"""FSDP2 computes with a gathered twin of each parameter, and keeps `.grad` on a DTensor shard."""

from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.torch_internals import (
    FSDP2,
    FSDP_FINISH,
    FSDP_GATHER,
    FSDP_PARAMS,
    FSDP_STATES,
    gathered_twin_of,
)
from gradlab._capture.training import gradients


class FullySharded(Adapter):
    """Makes each gathered twin stand for its sharded parameter in the graph."""

    library = FSDP_PARAMS
    name = "gradients"
    feature = FSDP2

    def install(self, module: Any) -> None:
        self.context.patches.around(module.FSDPParam, FSDP_GATHER, self._gather)
        self.context.when_imported(FSDP_STATES, self._install_in_states)

    def _install_in_states(self, module: Any) -> None:
        self.context.patches.around(module.FSDPState, FSDP_FINISH, self._finish)

    def _finish(self, call: PatchedCall) -> Around:
        """A pipeline has the gradients reduced after its last pass, and not inside it."""
        context = self.context
        if context.thread.loop.open_pass is None:
            with context.mode.absent():
                yield
            if last := gradients.last_pass(context):
                gradients.credit(context, last)

    def _gather(self, call: PatchedCall) -> None:
        registry, param = self.context.registry, call.args[0]
        (tracked,) = registry.own([param.sharded_param])
        registry.twins.set(gathered_twin_of(param), tracked)
