"""Observes backward passes, at the one function that all three backward APIs go through."""

import math
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, ne
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from gradlab._analysis.graph import upstream
from gradlab._capture import hooks
from gradlab._capture.context import Observer
from gradlab._capture.distributed.dtensors import as_plain
from gradlab._capture.loops import Loop, OpenPass
from gradlab._capture.measure.norms import SMALLEST
from gradlab._capture.measure.snapshots import awaited_norms, has_odd_gradient
from gradlab._capture.measure.tensors import all_summable
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.feeds import Fetched
from gradlab._capture.state.graph import grad_fn, leaves_behind
from gradlab._capture.state.outline import outline
from gradlab._capture.state.registry import Live, Tracked, describe
from gradlab._capture.step_log import Known
from gradlab._capture.torch_internals import (
    FOLDER,
    RUN_BACKWARD,
    running_backward_id,
    sequence_number,
)
from gradlab._capture.training import gradients
from gradlab._capture.training.in_backward import note_removed_gradients, record_what_hooks_did
from gradlab._capture.training.tensor_names import TensorNames
from gradlab._capture.training.user_changes import catch_up, remember_weights
from gradlab._support.secrets import masked
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId, SiteId

_FADING = 0.02  # of a pass's highest loss and norm, with each later one
_SOON = 4  # updates
_ID = attrgetter("id")


class BackwardObserver(Observer):
    """Produces the `Backward` events, and runs the `on_backward` hooks around each pass."""

    def install(self, module: Any) -> None:
        self._reached: dict[SiteId | None, tuple[ParamId, ...]] = {}  # by each line's last pass
        self._sizes: dict[SiteId | None, tuple[int, int]] = {}  # its gradients and operations
        self._names = TensorNames(self.context)
        self.context.patches.around(
            torch.autograd, RUN_BACKWARD, self._backward, shortcut=self._log
        )

    def _log(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., None] | None:
        """The step log's way: a known pass of one loss needs only its value and its norms."""
        context, roots = self.context, args[0]
        if not context.log.takes_calls() or len(roots) != 1:
            return None
        if type(loss := roots[0]) is not Tensor:
            return None
        if (top := loss.grad_fn) is None or running_backward_id() != -1:
            return None
        facts: list[Hashable] = [Backward, args[2]]
        if accumulates := kwargs.get("accumulate_grad", True):
            facts.append(outline(top))
            for hook in context.hooks.before_logged_pass:
                facts.append(hook(top))
        if (known := context.log.begin(facts, looks=accumulates)) is None:
            return None
        if context.feeds.orders:
            context.feeds.follow(known.event.site)
        return partial(self._append, known, top, context.readings.awaited(loss))

    def _append(self, known: Known, top: Any, value: list[Any], error: Any) -> None:
        context, log, count = self.context, self.context.log, sequence_number(top)
        if error is None and not known.event.accumulates and log.is_open:
            log.entries.append((known, [], (value, count, [], [])))
            return
        before, known.node_count = known.node_count, count
        operations = known.operations if before is None else count - before
        if operations == known.operations:
            known.streak += 1
        else:  # if that lasts, it is to be traced soon
            if known.streak >= _SOON:
                log.updates_left = min(log.updates_left, _SOON)
            known.operations, known.streak = operations, 0
        grads, tokens = log.look()
        changed = [*map(ne, tokens, log.tokens)]
        if error is None and tokens and all_summable(grads := [*compress(grads, changed)]):
            sizes = awaited_norms(context.readings, grads)
            is_usual = context.readings.waiting or _is_usual(known, value[0] or 0.0, sizes)
            if is_usual and changed == known.changed:
                log.entries.append((known, changed, (value, count, sizes, context.feeds.given)))
                log.tokens = tokens
                return
        known.changed = changed
        context.guard.run(self._end_at_once, replace(known.event), top, value, error)

    def _end_at_once(self, event: Backward, top: Any, value: list[Any], error: Any) -> None:
        """For a pass that began in the log, and needs a look at its tensors after all."""
        self.context.log.close()
        self._fill_in(event, value, sequence_number(top))
        self._end(hooks.BackwardPass(event, (), (), [top]), [], error, True, OpenPass())

    def _finish(self, event: Backward, fed: list[Tracked], numbers: Any) -> None:
        context, (value, count, sizes, given), event.grads = self.context, numbers, {}
        self._fill_in(event, value, count)
        if event.accumulates:
            self._note_reached(event, fed)
            context.readings.then(gradients.store_norms, event.grads, fed, sizes)
            context.readings.then(self._after_numbers, event, given, True)
        context.emit(event, logged=True)

    def _fill_in(self, event: Backward, value: list[Any], node_count: int | None) -> None:
        loop = self.context.thread.loop
        self.context.readings.then(lambda: setattr(event, "value", value[0]))
        if node_count is not None:
            event.operations, loop.node_count = max(0, node_count - loop.node_count), node_count

    def _backward(self, call: PatchedCall) -> Around:
        if running_backward_id() != -1:
            return  # a reentrant checkpoint runs its own pass inside the user's
        context = self.context
        roots, seeds, retain_graph, _, inputs = call.args[:5]
        tops = [grad_fn(root) if isinstance(root, Tensor) else root.node for root in roots]
        loop = context.loops.join(partial(self._params_behind, tops), Backward)
        sampling, accumulates = loop.sampling, call.kwargs.get("accumulate_grad", True)
        seen_here = context.mode.placed
        # `autograd.grad` leaves `.grad` alone, so in a steady step there is nothing to look for.
        looks = accumulates or sampling.traced or loop.edits.by_hand
        if looks:
            catch_up(context, thorough=True)  # an update by hand shows only now
        site = context.sites.here()
        loop.counter.stop_before_backward(site)
        event = Backward(
            site=site, traced=False, accumulates=accumulates, retain_graph=bool(retain_graph)
        )
        top = tops[0] if tops else None
        value = context.readings.awaited(as_plain(roots[0]) if len(roots) == 1 else None)
        self._fill_in(event, value, None if top is None else sequence_number(top))
        if accumulates and top is not None:
            event.outline, event.reduced_axes = outline(top)
        has_graph = sampling.traced and sampling.forward_was_traced
        if has_graph:
            event.traced = seen_here
            self._record_graph(event, roots, inputs)
        if accumulates:
            loop.escapes.latest.clear()
        shown = hooks.BackwardPass(event, roots, seeds, tops)
        begun = hooks.begin(context.hooks.on_backward[has_graph], shown)
        context.log.learn(event, self._finish)
        earlier = gradients.references(context.loops.holders(loop)) if looks else []
        loop.open_pass = inside = OpenPass()
        try:
            yield
        finally:
            loop.open_pass = None
            if context.guard.on:
                gradients.forget_freed(earlier)
                self._end(shown, begun, call.error, looks, inside)

    def _end(
        self,
        shown: hooks.BackwardPass,
        begun: list[Around],
        error: Any,
        looks: bool,
        inside: OpenPass,
    ) -> None:
        context, event, loop = self.context, shown.event, self.context.thread.loop
        readings, sampling, reached = context.readings, loop.sampling, self._reached
        context.log.close()
        if error is not None:
            event.error = _error_text(error)
        if looks:
            before = reached.get(event.site)
            self._record_gradients(event, loop, shown.tops, inside)
        if event.roots and event.accumulates and not (event.targets or event.error):
            note_removed_gradients(context, shown)
        if event.roots or (looks and before != event.reached):
            event.graph_size = len(shown.nodes)
        context.emit(event)
        hooks.finish(begun)
        if event.accumulates:
            readings.then(self._after_numbers, event, context.feeds.given, readings.waiting)
        is_odd = event.accumulates and event.site in sampling.odd_passes
        if event.roots and is_odd and not shown.checks_edges:
            # Its graph could not say where the zero or the NaN arose.
            event.traced, event.roots, event.targets = False, (), ()
        sampling.after_backward(loop.counter.steps)
        context.mode.follow_depth()
        if inside.waiting:
            record_what_hooks_did(context, inside)

    def _after_numbers(self, event: Backward, given: list[Fetched], late: bool) -> None:
        """The step in which an odd gradient first comes, or goes, is interpreted at its end."""
        loop, odd = self.context.loops.all[event.loop], has_odd_gradient(event)
        if odd != (event.site in loop.sampling.odd_passes):
            loop.sampling.odd_passes ^= {event.site}
            loop.novelty.unusual = True
        for hook in self.context.hooks.after_backward:
            hook(event, given, late)

    def _params_behind(self, tops: Sequence[Any]) -> list[Live]:
        leaves = (leaf.variable for leaf in leaves_behind(tops))
        return [(t, tracked) for t in leaves if (tracked := self.context.registry.find(t))]

    def _new_params(self, tops: Sequence[Any]) -> list[Live]:
        """Those of a layer that was added since the last traced step."""
        registry, leaves = self.context.registry, (leaf.variable for leaf in leaves_behind(tops))
        new = [t for t in leaves if isinstance(t, nn.Parameter) and registry.find(t) is None]
        return [(tensor, registry.track(tensor)) for tensor in new]

    def _record_graph(self, event: Backward, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        context = self.context
        known = len(context.registry.params)
        event.roots = tuple(self._node(root, event.site) for root in roots)
        event.targets = tuple(self._node(target, event.site) for target in inputs)
        # Only a thread without the mode could have hidden a call of this very step.
        untraced = threading.active_count() > len(context.mode.threads) and context.graph.untraced
        step = context.thread.loop.open_step
        if not event.traced:
            context.miss("calls", "a forward pass in another thread", event.site)
        elif step is not None and not step.closures and event.accumulates:
            context.miss("calls", "a closure that was not passed to `step`", event.site)
        elif untraced and not untraced.isdisjoint(upstream(context.record, event.roots)):
            context.miss("calls", "part of a forward pass", event.site)
        self._names.assign((event.site, event.outline))
        context.registry.settle_modes()
        context.update_names()
        if len(context.registry.params) != known:  # the graph has shown more
            catch_up(context)
        for tensor, tracked in context.loops.params(context.thread.loop):
            tracked.info.trainable |= tensor.requires_grad
            if tracked.read_shards is None:  # else the tensor has only a shard's shape
                describe(tensor, tracked.info)

    def _node(self, source: Any, site: SiteId | None) -> NodeId:
        graph = self.context.graph
        if isinstance(source, Tensor):
            return graph.node_of(source, site)
        return graph.copy(source.node, site)

    def _record_gradients(
        self, event: Backward, loop: Loop, tops: Sequence[Any], inside: OpenPass
    ) -> None:
        context, params = self.context, self.context.loops.params(loop)
        if inside.fed:
            params = (live for live in params if live[1] not in inside.fed)
        changes = gradients.changed(context, params)
        if loop.sampling.measured:
            size = len(changes), event.operations
            if not event.roots and size != self._sizes.get(event.site):
                changes |= gradients.changed(context, self._new_params(tops))
            self._sizes[event.site] = size
        fed = sorted((*changes, *inside.fed), key=_ID) if inside.fed else [*changes]
        if context.registry.any_sharded:
            fed = [tracked for tracked in fed if not tracked.engine_holds_grad]
        self._note_reached(event, fed)
        if event.scale or context.readings.waiting:
            context.readings.then(_pass_on_scale, event, [t for t in fed if t.grad_token])
        event.grads = gradients.snapshots(context, changes)
        for grads in inside.grads:
            context.readings.then(event.grads.update, grads)
        if loop.sampling.measured:
            context.readings.fetch()
        if loop.sampling.traced:
            remember_weights(context)

    def _note_reached(self, event: Backward, fed: list[Tracked]) -> None:
        for tracked in fed:
            tracked.passes += 1
        event.reached = tuple(map(_ID, fed))
        if event.reached != self._reached.get(event.site):
            self._reached[event.site] = event.reached
            for tracked in fed:
                tracked.loop = self.context.thread.loop.number
                tracked.info.transient, tracked.info.trainable = False, True


def _is_usual(known: Known, loss: float, sizes: list[float]) -> bool:
    """False for an odd gradient, or what may be a spike: its batch has to be looked at now."""
    norm, (high_loss, high_norm) = math.hypot(*sizes), known.highs
    fade = _FADING * abs(high_loss)
    if math.isfinite(loss + norm):
        known.highs = max(loss, high_loss - fade), max(norm, high_norm * (1 - _FADING))
    is_low = loss <= high_loss + 10 * fade and norm <= 10 * high_norm
    return is_low and min(sizes, default=0.0) > SMALLEST


def _error_text(error: BaseException) -> str:
    """Rules read torch's own words, which quote no argument but may happen to equal one."""
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    is_torchs = raiser.f_code.co_filename.startswith(FOLDER)
    return masked(str(error), () if is_torchs else None) or type(error).__name__


def _pass_on_scale(event: Backward, fed: list[Tracked]) -> None:
    if event.scale:
        for tracked in fed:
            tracked.scale = event.scale
