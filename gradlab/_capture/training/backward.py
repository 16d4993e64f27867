"""Observes backward passes, at the one function that all three backward APIs go through."""

import threading
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlab._analysis.graph import upstream
from gradlab._capture import hooks
from gradlab._capture.context import Observer
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.names import loss_variables
from gradlab._capture.source.namespace import is_a
from gradlab._capture.state.graph import grad_fn, leaves_behind, node_behind
from gradlab._capture.state.registry import Live, describe
from gradlab._capture.torch_internals import FOLDER, RUN_BACKWARD, running_backward_id
from gradlab._capture.training import gradients
from gradlab._capture.training.user_changes import catch_up, remember_weights
from gradlab._support.secrets import masked
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, SiteId


class BackwardObserver(Observer):
    """Produces the `Backward` events, and runs the `on_backward` hooks around each pass."""

    def install(self, module: Any) -> None:
        self.context.patches.around(torch.autograd, RUN_BACKWARD, self._backward)

    def _backward(self, call: PatchedCall) -> Around:
        if running_backward_id() != -1:
            return  # a reentrant checkpoint runs its own pass inside the user's
        context = self.context
        roots, seeds, retain_graph, _, inputs = call.args[:5]
        tops = [grad_fn(root) if isinstance(root, Tensor) else root.node for root in roots]
        loop = context.loops.join(lambda: self._params_behind(tops), Backward)
        seen_here = context.mode.placed
        catch_up(context, thorough=True)  # an update by hand shows only now, and may be the last
        site = context.sites.here()
        loop.counter.stop_before_backward(site)
        event = Backward(
            site=site,
            traced=False,
            accumulates=call.kwargs.get("accumulate_grad", True),
            retain_graph=bool(retain_graph),
        )
        if len(roots) == 1:
            context.readings.number(roots[0], partial(setattr, event, "value"))
        has_graph = loop.sampling.traced and loop.sampling.forward_was_traced
        if has_graph:
            event.traced = seen_here
            self._record_graph(event, roots, inputs)
        if event.accumulates:
            loop.escapes.latest.clear()
        shown = hooks.BackwardPass(event, roots, seeds, tops)
        begun = hooks.begin(context.hooks.on_backward[has_graph], shown)
        earlier = gradients.references(context.loops.params(loop))
        try:
            yield
        finally:
            if context.guard.on:
                if call.error is not None:
                    event.error = _error_text(call.error)
                gradients.forget_freed(earlier)
                self._record_gradients(event)
                context.emit(event)
                hooks.finish(begun)
                loop.sampling.after_backward(loop.counter.steps)
                context.mode.follow_depth()

    def _params_behind(self, tops: Sequence[Any]) -> list[Live]:
        leaves = (leaf.variable for leaf in leaves_behind(tops))
        return [(t, tracked) for t in leaves if (tracked := self.context.registry.find(t))]

    def _record_graph(self, event: Backward, roots: Sequence[Any], inputs: Sequence[Any]) -> None:
        context = self.context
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
        self._name_tensors()
        context.registry.settle_modes()
        context.update_names()
        catch_up(context)  # with the parameters that the graph has just shown
        for tensor, tracked in context.loops.params(context.thread.loop):
            tracked.info.trainable |= tensor.requires_grad
            if tracked.read_shards is None:  # else the tensor has only a shard's shape
                describe(tensor, tracked.info)

    def _node(self, source: Any, site: SiteId | None) -> NodeId:
        graph = self.context.graph
        if isinstance(source, Tensor):
            return graph.node_of(source, site)
        return graph.copy(source.node, site)

    def _name_tensors(self) -> None:
        """Call each tensor by the variable it was assigned to, or else by any that holds it."""
        context, record = self.context, self.context.record
        for variable in loss_variables(context.sites):
            if not is_a(variable.value, Tensor):
                continue
            if grad_fn(variable.value) is not None:
                key = context.graph.id_of(node_behind(variable.value))
            else:
                marks = context.registry.marks.get(variable.value)
                key = marks.node if marks is not None else None
            node = record.nodes.get(key) if key is not None else None
            if node is not None:
                targets = {record.sites[site].target for site in record.stack(node.site)}
                if node.name is None or (variable.path in targets and node.name not in targets):
                    node.name = variable.path

    def _record_gradients(self, event: Backward) -> None:
        context, loop = self.context, self.context.thread.loop
        changes, reached = gradients.changed(context, context.loops.params(loop)), []
        for tracked, _ in changes:
            if not tracked.engine_holds_grad:
                reached.append(tracked.id)
                tracked.passes += 1
                tracked.info.transient, tracked.info.trainable = False, True
        context.readings.then(partial(_pass_on_scale, event, changes))
        event.grads, event.reached = gradients.snapshots(context, changes), tuple(reached)
        context.readings.fetch()
        if loop.sampling.traced:
            remember_weights(context)


def _error_text(error: BaseException) -> str:
    """Rules read torch's own words, which quote no argument but may happen to equal one."""
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    is_torchs = raiser.f_code.co_filename.startswith(FOLDER)
    return masked(str(error), () if is_torchs else None) or type(error).__name__


def _pass_on_scale(event: Backward, changes: list[gradients.Change]) -> None:
    for tracked, grad in changes if event.scale else ():
        if grad is not None and not tracked.engine_holds_grad:
            tracked.scale = event.scale or 1.0
