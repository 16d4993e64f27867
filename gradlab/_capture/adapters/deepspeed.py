"""ZeRO moves gradients out of `.grad` into flat shards, and steps on those.

So the engine's own steps are recorded in place of its optimizer's, and the gradients are read at
the only moment when they are complete: just before the step that ends an accumulation window.
Without ZeRO, a half-precision engine leaves them in `.grad`, and steps on float32 copies.
"""

from functools import partial
from typing import Any

from torch import Tensor

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import number
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.graph import AutogradNode
from gradlab._capture.state.registry import Held
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import SAVED, running_backward_id
from gradlab._capture.training import gradients
from gradlab._capture.training.scales import set_scale
from gradlab._capture.training.shards import Piece, whole_gradients
from gradlab._capture.training.steps import after_update, record_update
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Backward, Step, ZeroGrad
from gradlab._trace.model import UNREAD, ParamId


class DeepSpeed(Adapter):
    """Records such an engine's steps, and which of its parameters each pass reached."""

    library = "deepspeed.runtime.engine"
    dormant = True

    def install(self, module: Any) -> None:
        self._engines: WeakTable[Held] = WeakTable()
        self._window: dict[int, list[Backward]] = {}  # by optimizer: the passes since its last step
        self.context.patches.around(module.DeepSpeedEngine, "__init__", self._construct)
        self.context.patches.around(module.DeepSpeedEngine, "forward", self._register)
        self.context.patches.around(module.DeepSpeedEngine, "step", self._step)
        self.context.patches.around(module.DeepSpeedEngine, "allreduce_gradients", self._average)
        self.context.patches.on_undo(self._engines.clear)

    def _construct(self, call: PatchedCall) -> Around:
        with self.context.hidden():
            yield
        self._register(call)

    def _register(self, call: PatchedCall) -> None:
        """Also at each forward pass, since the engine may be older than the watch."""
        engine, registry = call.args[0], self.context.registry
        optimizer = getattr(engine, "basic_optimizer", None)
        if self._engines.get(engine) or optimizer is None:
            return
        flat = engine.optimizer
        groups = getattr(flat, "fp16_groups", None) or getattr(flat, "bit16_groups", None)
        if not (groups or engine.zero_optimization()):
            return  # the optimizer steps on the parameters themselves
        self.wake()
        registry.adopt(engine)
        params = [p for p in engine.module.parameters() if p.requires_grad]
        if engine.zero_optimization():
            registry.any_sharded = True
            for tracked in registry.own(params):
                tracked.sharded = tracked.engine_holds_grad = True
        site = self.context.sites.here()
        held = registry.optimizer(optimizer, site, [p for g in groups or [params] for p in g])
        self.context.record.optimizers[held.key].engine = site
        self._engines.set(engine, held)

    def on_backward(self, backward: BackwardPass) -> Around:
        event, context = backward.event, self.context
        for engine, _ in self._engines.items():
            if engine.fp16_enabled() and not engine.zero_optimization():
                scale = float(engine.optimizer.loss_scale)
                if any(_multiplies_by(top, scale) for top in backward.tops):  # as some versions do
                    context.readings.then(set_scale, event, scale)
        reached: dict[ParamId, Tensor] = {}
        handles = [
            tensor.register_post_accumulate_grad_hook(partial(reached.__setitem__, tracked.id))
            for tensor, tracked in context.registry.params.items()
            if tracked.engine_holds_grad and tensor.requires_grad
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        event.reached += tuple(reached)
        for engine, held in self._engines.items():
            if not set(event.reached).isdisjoint(held.ids):
                self._window.setdefault(held.key, []).append(event)
                event.micro_step = not engine.is_gradient_accumulation_boundary()
                if engine.fp16_enabled() and engine.zero_optimization():
                    context.readings.then(set_scale, event, float(engine.optimizer.loss_scale))

    def _average(self, call: PatchedCall) -> Around:
        """Without ZeRO, `.grad` is averaged after the pass, and None becomes zeros."""
        context, engine = self.context, call.args[0]
        if engine.zero_optimization() or running_backward_id() != -1:
            return
        params = context.registry.live([p for p in engine.module.parameters() if p.requires_grad])
        without = [(weight, tracked) for weight, tracked in params if weight.grad is None]
        with self.context.hidden():
            yield
        for weight, tracked in without:
            tracked.info.zero_filled |= weight.grad is not None
        if last := gradients.last_pass(context):
            grads = gradients.measure(context, params, force=True)
            context.readings.then(lambda: last.grads.update(grads))

    def _step(self, call: PatchedCall) -> Around:
        context, engine = self.context, call.args[0]
        if engine.gradient_accumulation_steps() > 1 and (last := gradients.last_pass(context)):
            last.engine_divides = True
        if (held := self._engines.get(engine)) is None:
            return
        if not engine.is_gradient_accumulation_boundary():
            with self.context.hidden():
                yield
            site = context.sites.here()
            context.emit(
                Step(site=site, optimizer=held.key, effective=False, skipped="accumulating")
            )
            return
        event, passes = Step(measured=False), self._window.pop(held.key, [])
        if not (sharded := engine.zero_optimization()):
            for _, tracked in held.params:
                tracked.stepped, tracked.weights = True, None
            catch_up(context)
        next(rest := record_update(context, engine.basic_optimizer, held, event))
        if sharded:
            self._read_gradients(held, passes)
        with self.context.hidden():
            yield
        if not engine.was_step_applied():
            event.effective, event.skipped = False, "overflow"
        next(rest, None)
        if event.effective:
            after_update(context)
        if not sharded:
            gradients.measure(context, held.params)  # or it would look like the user's clearing
        context.emit(ZeroGrad(site=event.site, params=held.ids, grads=dict.fromkeys(held.ids)))
        context.thread.loop.counter.stop_after_step()

    def _read_gradients(self, held: Held, passes: list[Backward]) -> None:
        """The whole window's gradients are put on its first pass."""
        self.context.readings.fetch()  # for their scale
        reached = {param for backward in passes for param in backward.reached}
        for _, tracked in held.params:
            tracked.scale = (passes[0].scale or 1.0) if passes else 1.0
        pieces, unread = [], {}
        for weight, tracked in held.params:
            if tracked.id in reached:
                try:
                    pieces.append((tracked, _piece(weight)))
                except AttributeError as error:
                    what = f"ZeRO's gradients (this DeepSpeed has no `{error.name}`)"
                    self.context.miss("gradients", what)
                    unread[tracked.id] = UNREAD
        grads = whole_gradients(self.context, pieces) | unread
        if passes:
            passes[0].grads = passes[0].grads | grads


def _multiplies_by(live: AutogradNode, factor: float) -> bool:
    is_product = type(live).__name__.startswith("MulBackward")
    return is_product and number(getattr(live, f"{SAVED}other", None)) == factor


def _piece(param: Any) -> Piece:
    """Read without DeepSpeed's own getters, which run collectives."""
    if hasattr(param, "ds_id"):
        optimizer = param._z3_optimizer
        # The public getter would copy it to float32.
        values: Tensor = optimizer._get_fp32_grad_state_partition(param, True)[0].flatten()
        if optimizer.swap_optimizer:  # its buffer has been given back
            values = values.clone()
        start = param.ds_process_group.rank() * len(values)
        return start, values[: max(0, param.ds_numel - start)]
    mapping = param._hp_mapping
    if mapping is None:  # all of it is in other ranks' shards
        return 0, param.new_empty(0)
    place = mapping.lp_fragment_address
    values = mapping.get_lp_grad_fragment(param._index_in_param_group).flatten()
    if len(values) == param.numel():
        values = values.narrow(0, place.start, place.numel)
    return place.start, values
