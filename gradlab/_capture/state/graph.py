"""Copies the autograd graph into the record, stamping each live node with its copy's id."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradlab._capture import torch_internals as internals
from gradlab._capture.measure.readings import Readings
from gradlab._capture.source.namespace import is_a
from gradlab._capture.state.marks import Marks
from gradlab._capture.state.registry import Registry
from gradlab._capture.torch_internals import AccumulateGrad, saved_attributes
from gradlab._trace.model import ModuleId, Node, NodeId, SiteId

AutogradNode = Any
_graph_numbers = itertools.count()
_INTEGER = {int}
_MOST_DEPTH = 24
_MAY_PASS_THROUGH = frozenset({*internals.PASS_THROUGH, "BroadcastBackward"})


class Generation:
    """Held by the stamps of one step, so that it lives exactly as long as that step's graph."""

    def __init__(self, owner: object, step: int) -> None:
        self.owner, self.step = owner, step


class Stamp(Struct):
    """What a live autograd node carries, to say which recorded node is its copy."""

    node: NodeId
    generation: Generation


class Graph:
    """Writes the record's nodes, and finds the one that stands for a live node or tensor."""

    def __init__(
        self, registry: Registry, readings: Readings, generation: Callable[[], Generation]
    ) -> None:
        self._registry, self._readings = registry, readings
        self._record = registry.record
        self._key = f"gradlab.{next(_graph_numbers)}"
        self._generation = generation
        self.untraced: set[NodeId] = set()  # results of torch's own calls that were not traced
        self._inner_cuts: set[NodeId] = set()  # made in the `forward` of a custom Function

    def add(self, node: Node) -> NodeId:
        node_id = NodeId(self._registry.clock.tick())
        self._record.nodes[node_id] = node
        if node.kind == "cut" and _in_custom_function():
            self._inner_cuts.add(node_id)
        return node_id

    def stamp_of(self, live: AutogradNode) -> Stamp | None:
        return live.metadata.get(self._key)

    def id_of(self, live: AutogradNode) -> NodeId | None:
        if type(live) is AccumulateGrad:
            return self.leaf(live.variable)
        stamp = live.metadata.get(self._key)
        return stamp.node if stamp is not None and stamp.node in self._record.nodes else None

    def node_of(self, tensor: Tensor, site: SiteId | None = None) -> NodeId:
        """The node for any tensor, with or without a graph."""
        live = grad_fn(tensor)
        if live is not None:
            if (source := node_behind(tensor)) is not live:
                self._registry.marks_of(tensor).cuts = frozenset()
                return self.copy(source, site)
            known = self.id_of(live)
            return known if known is not None else self._copy_unseen(tensor, site)
        if tensor.requires_grad:
            return self.leaf(tensor)
        marks = self._registry.marks_of(tensor)
        if marks.node not in self._record.nodes:
            marks.node = self.value(marks.cuts, site if marks.site is None else marks.site, tensor)
        assert marks.node is not None
        return marks.node

    def has_history(self, value: Any) -> bool:
        """Whether it is a tensor that is known not to come straight from outside torch."""
        if not is_a(value, Tensor):
            return False
        marked = self._registry.marks.get(value) not in (None, Marks())
        return marked or grad_fn(value) is not None or isinstance(value, torch.nn.Parameter)

    def value(self, cuts: Iterable[NodeId], site: SiteId | None, operand: object) -> NodeId:
        shape = shape_of(operand) if isinstance(operand, Tensor) else ()
        node = Node("value", "", self._known(cuts), site, shape=shape)
        self._readings.number(operand, partial(setattr, node, "value"))
        return self.add(node)

    def leaf(self, tensor: Tensor) -> NodeId:
        tracked = self._registry.params.get(tensor) or self._registry.track(tensor)
        if tracked.leaf not in self._record.nodes:
            marks = self._registry.marks.get(tensor)
            cuts = self._known(marks.cuts) if marks is not None else ()
            info = tracked.info
            node = Node("leaf", "", cuts, info.created, shape=shape_of(tensor), param=tracked.id)
            tracked.leaf = self.add(node)
        assert tracked.leaf is not None
        return tracked.leaf

    def end_at(self, live: AutogradNode, param: Tensor, shape: tuple[int, ...]) -> None:
        """Let a live node stand for a parameter, and leave out all that lies behind it."""
        node = self.leaf(param) if param.requires_grad else self.add(Node("value"))
        self._record.nodes[node].shape = shape
        live.metadata[self._key] = Stamp(node, self._generation())

    def copy(
        self,
        top: AutogradNode,
        site: SiteId | None,
        module: ModuleId | None = None,
        call: str | None = None,
        values: tuple[NodeId, ...] = (),
    ) -> NodeId:
        """Copy `top` and its unstamped ancestors, inputs first. `values` also enter `top`."""
        if (copied := self.id_of(top)) is not None:
            return copied
        notes, pending = (site, module, call, self._generation()), [top]
        while pending:  # in stretches, since a graph may be deeper than Python's stack
            live = pending[-1]
            copied = self.id_of(live) or self._copy(
                live, notes, pending, values if live is top else ()
            )
            if copied is not None:
                pending.pop()
        assert copied is not None
        return copied

    def copy_result(
        self, tensor: Tensor, site: SiteId | None, module: ModuleId | None, call: str
    ) -> NodeId:
        """`copy`, for what a call has just made. Its shape is slow to read from its node."""
        live, notes = tensor.grad_fn, (site, module, call, self._generation())
        shape = None if tensor.output_nr else shape_of(tensor)
        copied = self.id_of(live) or self._copy(live, notes, [], shape=shape)
        return copied or self.copy(live, site, module, call)

    def _copy(
        self,
        live: AutogradNode,
        notes: tuple[SiteId | None, ModuleId | None, str | None, Generation],
        deeper: list[AutogradNode],
        values: tuple[NodeId, ...] = (),
        depth: int = 0,
        shape: tuple[int, ...] | None = None,
    ) -> NodeId | None:
        """None if some ancestors lie too deep. Those are added to `deeper`, to be copied first."""
        if depth > _MOST_DEPTH:
            deeper.append(live)
            return None
        key, nodes, inputs, hooked = self._key, self._record.nodes, [], False
        for edge, output in live.next_functions:
            if edge is None:
                continue
            if (name := type(edge).__name__) in _MAY_PASS_THROUGH:
                edge, hooked = _past_wrappers(edge, output), hooked or name == internals.HOOK
            if type(edge) is AccumulateGrad:
                inputs.append(self.leaf(edge.variable))
            elif (stamp := edge.metadata.get(key)) is not None and stamp.node in nodes:
                inputs.append(stamp.node)
            elif (copied := self._copy(edge, notes, deeper, (), depth + 1)) is not None:
                inputs.append(copied)
            else:
                return None
        site, module, call, generation = notes
        kind: type = type(live)
        shape = output_shape(live) if shape is None else shape
        node = Node("op", internals.operation_name(kind), (*inputs, *values), site, module, shape)
        node.call, node.saves, node.hooked = call, bool(saved_attributes(kind)), hooked
        nodes[copied := self._registry.clock.tick()] = node
        live.metadata[key] = Stamp(copied, generation)
        return copied

    def _copy_unseen(self, tensor: Tensor, site: SiteId | None) -> NodeId:
        """A node that no traced call returned, such as a custom Function's."""
        marks = self._registry.marks.get(tensor)
        if marks is None or not marks.cuts:
            node = self.copy(grad_fn(tensor), site)
            if marks is None and not isinstance(grad_fn(tensor), BackwardCFunction):
                self.untraced.add(node)
            return node
        # Its forward ran without grad, and looked like a cut until autograd attached the node.
        hidden: tuple[NodeId, ...] = ()
        if type(grad_fn(tensor)).__name__ == "CheckpointFunctionBackward":
            hidden = self._checkpointed_leaves(marks.cuts)
        elif cuts := self._cuts_of_operands(marks.cuts):
            hidden = (self.value(cuts, self._record.nodes[max(cuts)].site, None),)
        marks.cuts = frozenset()
        node = self.copy(grad_fn(tensor), marks.site, values=hidden)
        info = self._record.nodes[node]
        self._readings.then(lambda: setattr(info, "non_finite", marks.non_finite))
        return node

    def _cuts_of_operands(self, cuts: Iterable[NodeId]) -> set[NodeId]:
        """Of the cuts behind a custom Function's result, those that came before its call."""
        nodes, found, pending = self._record.nodes, set(), list(self._known(cuts))
        while pending:
            if (cut := pending.pop()) not in found and nodes[cut].kind == "cut":
                found.add(cut)
                pending += self._known(nodes[cut].inputs) if cut in self._inner_cuts else ()
        return found - self._inner_cuts

    def _checkpointed_leaves(self, cuts: Iterable[NodeId]) -> tuple[NodeId, ...]:
        """Parameters that a reentrant checkpoint reaches although its node has no edge to them."""
        nodes, found = self._record.nodes, set()
        pending = list(self._known(cuts))
        while pending:
            node = pending.pop()
            if node not in found and nodes[node].op == "checkpoint":
                pending += nodes[node].inputs
            found.add(node)
        return tuple(sorted(node for node in found if nodes[node].kind == "leaf"))

    def _known(self, nodes: Iterable[NodeId]) -> tuple[NodeId, ...]:
        return tuple(sorted(node for node in nodes if node in self._record.nodes))


def grad_fn(tensor: Tensor) -> AutogradNode:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view made under no_grad whose base has since changed
        return None


def _in_custom_function() -> bool:
    """Whether the `forward` of one is running, also if it has enabled grad. True if unknown."""
    return internals.forward_grad_is_on is None or not internals.forward_grad_is_on()


def edges_of(live: AutogradNode) -> list[AutogradNode]:
    """The nodes that it sends gradient to, with None for an operand that takes none."""
    return [edge and _past_wrappers(edge, output) for edge, output in live.next_functions]


def node_behind(tensor: Tensor) -> AutogradNode:
    live = grad_fn(tensor)
    return live and _past_wrappers(live, tensor.output_nr)


def _past_wrappers(live: AutogradNode, output: int) -> AutogradNode:
    """DDP, DataParallel and backward hooks pass several tensors through one node, unmixed."""
    while type(live).__name__ in _MAY_PASS_THROUGH:
        edges = live.next_functions
        if type(live) is internals.BroadcastBackward:  # it has all its inputs once for each device
            output %= len(edges)
        elif type(live).__name__ not in internals.PASS_THROUGH:
            break  # the user's Function of that name
        # Outputs that are not tensors have a number, but no edge.
        elif output and len(edges) != len(internals.outputs_of(live)):
            break
        if edges[output][0] is None:
            break
        live, output = edges[output]
    return live


def is_leaf(live: AutogradNode) -> bool:
    return type(live) is AccumulateGrad


def live_nodes(tops: Iterable[AutogradNode], leaves: bool = False) -> Iterator[AutogradNode]:
    """Every operation behind the given ones, each once; with `leaves`, the parameters' too."""
    pending = [top for top in dict.fromkeys(tops) if top is not None]
    seen = set(pending)
    while pending:
        live = pending.pop()
        if leaves or type(live) is not AccumulateGrad:
            yield live
        for edge, _ in live.next_functions:
            if edge is not None and edge not in seen:
                seen.add(edge)
                pending.append(edge)


def leaves_behind(tops: Iterable[AutogradNode]) -> list[AutogradNode]:
    return [live for live in live_nodes(tops, leaves=True) if is_leaf(live)]


def saved_slots(live: AutogradNode) -> Iterator[tuple[str, Any]]:
    """What the node saved, still packed: unpacking would rerun a checkpointed forward."""
    kind: type = type(live)
    for name in saved_attributes(kind):
        try:
            saved = getattr(live, internals.RAW_SAVED + name)
        except RuntimeError:  # already freed
            continue
        for slot in saved if isinstance(saved, tuple) else (saved,):
            if slot is not None:
                yield name, slot


def raw_saved(live: AutogradNode) -> Iterator[tuple[str, Tensor]]:
    """The node's saved tensors that no hook has packed."""
    if internals.lacking(internals.SAVED_TENSORS):
        return
    for name, slot in saved_slots(live):
        value = internals.packed_value_of(slot)
        if internals.unpack_hook_of(slot) is None and isinstance(value, Tensor):
            yield name, value


def shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    """None for a lazy, ragged or symbolic shape."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    sizes = tuple(tensor.shape)
    return sizes if _INTEGER.issuperset(map(type, sizes)) else None


def output_shape(live: AutogradNode) -> tuple[int, ...] | None:
    try:
        sizes = tuple(internals.outputs_of(live)[0].shape)
    except (RuntimeError, IndexError, AttributeError):  # nested tensors have no plain shape
        return None
    return sizes if _INTEGER.issuperset(map(type, sizes)) else None
