"""ZeRO moves gradients out of `.grad` into flat shards, and steps on those.

So the engine's own steps are recorded in place of its optimizer's, and the gradients are read at
the only moment when they are complete: just before the step that ends an accumulation window.
"""

from typing import Any

from torch import Tensor

from gradlab._capture.adapters.base import Adapter
from gradlab._capture.fingerprints import fingerprints, update_ratios
from gradlab._capture.registry import Live
from gradlab._capture.shards import Piece, moved_anywhere, whole_gradients
from gradlab._capture.weak import WeakTable
from gradlab._trace.events import Backward, Step, ZeroGrad
from gradlab._trace.model import Optimizer, OptimizerId, ParamId


class DeepSpeed(Adapter):
    needs = "deepspeed.runtime.engine"

    def install(self, module: Any) -> None:
        self._engines: WeakTable[tuple[OptimizerId, set[ParamId]]] = WeakTable()
        self._reached: dict[ParamId, None] = {}
        self._hooks: list[Any] = []
        self.probe.patches.around(module.DeepSpeedEngine, "__init__", self._construct)
        self.probe.patches.around(module.DeepSpeedEngine, "forward", self._forward)
        self.probe.patches.around(module.DeepSpeedEngine, "step", self._step)
        self.probe.patches.on_undo(self._unhook)

    def _construct(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        with self.recorder.mode.absent(), self.probe.looking_away():
            original(engine, *args, **kwargs)
        self.probe.safely(self._register, engine)

    def _forward(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.probe.safely(self._register, engine)  # it may be older than the watch
        return original(engine, *args, **kwargs)

    def _register(self, engine: Any) -> None:
        optimizer = getattr(engine, "basic_optimizer", None)
        if self._engines.get(engine) or optimizer is None or not engine.zero_optimization():
            return
        registry, optimizers = self.probe.registry, self.probe.record.optimizers
        registry.adopt(engine)
        params = registry.live([p for p in engine.module.parameters() if p.requires_grad])
        for _, tracked in params:
            tracked.sharded = tracked.engine_holds_grad = True
        key = registry.optimizers.get(optimizer)
        if key is None:
            key = registry.optimizers.set(optimizer, OptimizerId(len(optimizers)))
            kind = type(optimizer).__name__
            optimizers[key] = Optimizer(kind, kind, (), self.probe.sites.here())
        optimizers[key].engine = self.probe.sites.here()
        registry.needs_names = True
        flat = engine.optimizer
        groups = getattr(flat, "fp16_groups", None) or getattr(flat, "bit16_groups", None)
        held = (
            registry.own(p for group in groups for p in group) if groups else [t for _, t in params]
        )
        optimizers[key].params = tuple(tracked.id for tracked in held)
        self._engines.set(engine, (key, set(optimizers[key].params)))

    def before_backward(self, tops: list[Any], fields: dict[str, Any]) -> None:
        self._reached.clear()
        for tensor, tracked in self.probe.registry.params.items():
            if tracked.engine_holds_grad and tensor.requires_grad:
                self._hooks.append(
                    tensor.register_post_accumulate_grad_hook(
                        lambda _, param=tracked.id: self._reached.update({param: None})
                    )
                )

    def after_backward(self, event: Backward) -> None:
        self._unhook()
        event.reached += tuple(self._reached)
        for engine, (_, held) in self._engines.items():
            if not held.isdisjoint(self._reached):
                event.micro_step = not engine.is_gradient_accumulation_boundary()
                if engine.fp16_enabled():
                    event.scale = float(engine.optimizer.loss_scale)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _step(self, original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        opened = self.probe.safely(self._begin_step, engine)
        if opened is None:
            return original(engine, *args, **kwargs)
        with self.recorder.mode.absent(), self.probe.looking_away():
            result = original(engine, *args, **kwargs)
        self.probe.safely(self._end_step, engine, *opened)
        self.recorder.counter.stop_after_step()
        return result

    def _begin_step(self, engine: Any) -> tuple[list[Live], Any] | None:
        known = self._engines.get(engine)
        if known is None:
            return None
        probe, (key, held) = self.probe, known
        if not engine.is_gradient_accumulation_boundary():
            return [], None
        self.recorder.counter.stop_before(key, probe.sites.here())
        params = [(w, t) for w, t in probe.registry.params.items() if t.id in held]
        passes = []
        for event in reversed(probe.record.events):
            if (
                isinstance(event, Step)
                and event.optimizer == key
                and event.skipped != "accumulating"
            ):
                break
            if isinstance(event, Backward) and not held.isdisjoint(event.reached):
                passes.append(event)
        reached = {param for backward in passes for param in backward.reached}
        for _, tracked in params:
            tracked.scale = (passes[0].scale or 1.0) if passes else 1.0
        pieces = [(t, _piece(weight)) for weight, t in params if t.id in reached]
        grads = whole_gradients(probe, pieces, self.recorder.gradients.keep_values)
        if passes:
            passes[0].grads = passes[0].grads | grads
        return params, fingerprints(params)

    def _end_step(self, engine: Any, params: list[Live], before: Any) -> None:
        probe, known = self.probe, self._engines.get(engine)
        assert known is not None
        site, key = probe.sites.here(), known[0]
        if not params:
            probe.emit(Step, site, optimizer=key, effective=False, skipped="accumulating")
            return
        held = tuple(tracked.id for _, tracked in params)
        ratios = moved_anywhere(probe, [t for _, t in params], update_ratios(params, before))
        event = probe.emit(
            Step, site, optimizer=key, params=held, moved=tuple(ratios), update_ratios=ratios
        )
        if engine.was_step_applied():
            self.recorder.count_step(event)
        else:
            event.effective, event.skipped = False, "overflow"
        probe.emit(ZeroGrad, site, params=held, grads=dict.fromkeys(held))


def _piece(param: Any) -> Piece:
    """Read without DeepSpeed's own getters, which run collectives."""
    if hasattr(param, "ds_id"):
        optimizer = param._z3_optimizer
        values: Tensor = optimizer.get_local_fp32_grad_for_param(param).flatten()
        start = optimizer._get_param_partition_group(param).rank() * len(values)
        return start, values[: max(0, param.ds_numel - start)]
    mapping = param._hp_mapping
    if mapping is None:  # all of it is in other ranks' shards
        return 0, param.new_empty(0)
    place = mapping.lp_fragment_address
    values = mapping.get_lp_grad_fragment(param._index_in_param_group).flatten()
    if len(values) == param.numel():
        values = values.narrow(0, place.start, place.numel)
    return place.start, values
