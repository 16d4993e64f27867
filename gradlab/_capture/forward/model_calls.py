"""Notices each call of a model, at the first layer that runs in it."""

from typing import Any

from gradlab._capture.context import Observer
from gradlab._capture.hooks import ModelCall
from gradlab._capture.source.module_calls import notes_of
from gradlab._capture.source.replicas import frames_from, module_in
from gradlab._capture.source.wrappers import unwrapped
from gradlab._capture.state.calls import Call
from gradlab._capture.state.registry import form_of, has_weights
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import MODULE_CALL

_LAYERS = (
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding"
    " embedding_bag lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
    " batch_norm multi_head_attention_forward matmul __matmul__ mm addmm einsum"
)


class ModelCalls(Observer):
    """Runs the `on_model_call` hooks. A model is a module that no other module called."""

    calls = frozenset(_LAYERS.split())

    def install(self, module: Any) -> None:
        self._forms: WeakTable[int] = WeakTable()

    def after_call(self, call: Call) -> None:
        for outermost in reversed(frames_from(call.caller)):
            if outermost.f_code is MODULE_CALL:
                break
        else:
            return
        if self in (notes := notes_of(outermost)):
            return
        notes[self], module = True, unwrapped(module_in(outermost))
        if (form := self._forms.get(module)) is None:
            form = self._forms.set(module, form_of(module) if has_weights(module) else 0)
        if form:
            shown = ModelCall(module, form, outermost, self.context.sites.locate(outermost)[0])
            for hook in self.context.hooks.on_model_call:
                hook(shown)

    on_glance = after_call
