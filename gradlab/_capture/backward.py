"""Observes backward passes, at the one function that all three backward APIs go through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradlab._capture.flow import FlowWatch
from gradlab._capture.gradients import grad_of
from gradlab._capture.graph import grad_fn, live_nodes, outline
from gradlab._capture.linear import number
from gradlab._capture.namespace import is_a, variables
from gradlab._capture.overwrites import IN_PLACE_ERROR, find_overwrite
from gradlab._capture.registry import Live, describe
from gradlab._capture.tensors import readable, rows_equal
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId, SiteId

if TYPE_CHECKING:
    from gradlab._capture.recorder import Recorder

Listener = Callable[[Sequence[Tensor]], None]


@dataclass
class _OpenPass:
    site: SiteId | None
    tops: list[Any]
    fields: dict[str, Any]
    flow: FlowWatch | None
    held: list[Tensor | None]  # so that no new gradient can take an old one's address


class Backwards:
    def __init__(self, recorder: "Recorder", listener: Listener | None) -> None:
        self._recorder = recorder
        self._probe = recorder.probe
        self._gradients = recorder.gradients
        self._listener = listener
        self._routine = recorder.routine
        self._reached: dict[SiteId | None, tuple[ParamId, ...]] = {}

    def install(self) -> None:
        self._probe.patches.around(torch.autograd, "_engine_run_backward", self._run)

    def _run(self, engine: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A reentrant checkpoint runs its own pass inside the user's.
        if torch._C._current_graph_task_id() != -1:
            return engine(roots, *args, **kwargs)
        accumulates = kwargs.get("accumulate_grad", True)
        if self._routine.listening and self._routine.expects(
            Backward, (len(roots), args[1], len(args[3]), accumulates)
        ):
            return self._run_as_routine(engine, roots, args, kwargs)
        self._recorder.catch_up()
        opened = self._probe.safely(self._begin, roots, args, accumulates)
        if opened is None:
            return engine(roots, *args, **kwargs)
        failure = None
        try:
            if self._listener is not None and accumulates:
                self._listener(roots)
            return engine(roots, *args, **kwargs)
        except BaseException as error:
            failure = str(error) or type(error).__name__
            raise
        finally:
            if opened.flow is not None:
                opened.flow.remove()
            self._probe.safely(self._end, opened, failure)

    def _run_as_routine(self, engine: Any, roots: Any, args: Any, kwargs: Any) -> Any:
        failure = None
        try:
            return engine(roots, *args, **kwargs)
        except BaseException as error:
            failure = str(error) or type(error).__name__
            raise
        finally:
            if failure is not None or not self._routine.followed_backward(roots[0]):
                self._probe.safely(lambda: self._end(self._begin(roots, args, True), failure))

    def _begin(self, roots: Sequence[Any], args: Sequence[Any], accumulates: bool) -> _OpenPass:
        probe = self._probe
        seeds, retain_graph, _, inputs = args[:4]
        site = probe.sites.here()
        tops = [grad_fn(root) if isinstance(root, Tensor) else root.node for root in roots]
        recorder = self._recorder
        if not recorder.mode.present_here():
            probe.record.unseen.setdefault("a forward pass in another thread", site)
        has_graph = probe.deep and recorder.depth.forward_was_seen
        fields: dict[str, Any] = {
            "traced": has_graph and recorder.mode.present_here(),
            "value": number(roots[0]) if len(roots) == 1 else None,
            "retain_graph": bool(retain_graph),
            "accumulates": accumulates,
        }
        if tops and tops[0] is not None:
            made = recorder.counter.nodes_since(tops[0]._sequence_nr())
            fields |= {"outline": outline(tops[0]), "operations": made}
        if has_graph:
            fields["roots"] = tuple(self._node(root, site) for root in roots)
            fields["targets"] = tuple(self._node(target, site) for target in inputs)
            self._name_tensors()
            probe.registry.settle_modes()
            probe.update_names()
            self._gradients.reconcile()
        recorder.retention.check(tops)
        params = probe.registry.params.items()
        for tensor, tracked in params if has_graph else ():
            tracked.info.trainable |= tensor.requires_grad
            describe(tensor, tracked.info)
        for adapter in self._recorder.adapters.active:
            adapter.before_backward(tops, fields)
        if fields.get("scale") and fields["value"] is not None:
            fields["value"] /= fields["scale"]
        if fields["traced"]:
            coming = Backward(id=probe.clock.now, step=probe.record.steps, site=site, **fields)
            for adapter in recorder.adapters.active:
                adapter.before_engine(roots, seeds, coming)
        if accumulates:
            probe.tracer.host.escapes.clear()
        flow = FlowWatch(probe.graph, tops) if accumulates and has_graph else None
        return _OpenPass(site, tops, fields, flow, [grad_of(tensor) for tensor, _ in params])

    def _node(self, source: Any, site: SiteId | None) -> NodeId:
        graph = self._probe.graph
        return (
            graph.node_of(source, site)
            if isinstance(source, Tensor)
            else graph.copy(source.node, site)
        )

    def _name_tensors(self) -> None:
        """Call each tensor by the variable it was assigned to, or else by any that holds it."""
        probe = self._probe
        record = probe.record
        for variable in variables(probe.sites.user_frames(), depth=1):
            if not is_a(variable.value, Tensor):
                continue
            if grad_fn(variable.value) is not None:
                key = probe.graph.id_of(grad_fn(variable.value))
            else:
                marks = probe.registry.marks.get(variable.value)
                key = marks.node if marks is not None else None
            node = record.nodes.get(key) if key is not None else None
            if node is not None:
                targets = {record.sites[site].target for site in record.stack(node.site)}
                if node.name is None or (variable.path in targets and node.name not in targets):
                    node.name = variable.path

    def _end(self, opened: _OpenPass, failure: str | None) -> None:
        probe = self._probe
        params = probe.registry.params.items()
        changes = [c for c in self._gradients.changed(params) if not c[0].engine_holds_grad]
        scale = opened.fields.get("scale")
        for tracked, _ in changes:
            tracked.scale = scale or tracked.scale
            tracked.passes += 1
            tracked.info.transient, tracked.info.trainable = False, True
        grads = self._gradients.snapshots(changes)
        reached = tuple([tracked.id for tracked, _ in changes])
        if probe.deep or self._reached.get(opened.site) != reached:
            self._reached[opened.site] = reached
            opened.fields["graph_size"] = sum(1 for _ in live_nodes(opened.tops))
        probe.tracer.handling.in_hand.update((t.id, w) for w, t in params if t.by_hand)
        if probe.deep:
            self._look_closer([(w, t) for w, t in params if t.passes and t.stats is not None])
        event = probe.emit(
            Backward,
            opened.site,
            reached=reached,
            grads=grads,
            error=failure,
            **opened.fields,
        )
        for adapter in self._recorder.adapters.active:
            adapter.after_backward(event)
        if opened.flow is not None:
            event.zero_edges = tuple(opened.flow.zero_edges)
            event.poisoning = tuple(opened.flow.poisoning)
        if failure is not None and IN_PLACE_ERROR in failure:
            event.overwrite = find_overwrite(probe, opened.tops)
        self._recorder.depth.after_backward()

    def _look_closer(self, params: list[Live]) -> None:
        self._gradients.remember_weights(params)
        for tensor, tracked in params:
            if not tracked.symmetry_known and tracked.stats and not tracked.stats.zero:
                tracked.symmetry_known = True
                tracked.info.symmetric = all(
                    t is not None and readable(t) and rows_equal(t) for t in (tensor, tensor.grad)
                )
