"""What live tensors, the caller's variables and a running watch show of a gradient just now."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from gradlab._capture import torch_internals as internals
from gradlab._capture.context import Context, Options, running
from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.measure.tensors import readable, summarize
from gradlab._capture.recorder import bring_up_to_date
from gradlab._capture.source.namespace import Variable, is_a, variables
from gradlab._capture.state.graph import AutogradNode, grad_fn, is_leaf, live_nodes, saved_slots
from gradlab._capture.state.marks import Marks
from gradlab._capture.state.registry import Registry
from gradlab._trace.model import ParamId, Stats

_MOST_LOSSES = 4
_MOST_TENSORS = 32  # among the variables, whose graphs are walked
_FREED = "a second time"


@dataclass
class Subject:
    """One tensor that was asked about."""

    tensor: Tensor
    name: str
    grad: Stats | None
    opaque: bool = False  # it has a gradient that cannot be read here, or an engine holds it
    sharded: bool = False
    param: ParamId | None = None  # in the running watch
    marks: Marks = field(default_factory=Marks)


class Scope:
    """The variables of the user's frames, innermost first. It runs none of the user's code."""

    def __init__(self) -> None:
        frames = Context(Options()).sites.user_frames()
        place = {id(frame): index for index, frame in enumerate(frames)}
        found = sorted(variables(frames, 3), key=lambda v: (v.depth, place[id(v.frame)]))
        self._paths = {id(v.value): v.path for v in reversed(found)}
        self._modules = [v for v in found if is_a(v.value, nn.Module)]
        tensors = (v for v in found if is_a(v.value, Tensor) and v.depth <= 1)
        self._tensors: list[Variable] = [v for v in tensors if self._paths[id(v.value)] == v.path]

    def name(self, value: object) -> str | None:
        if is_a(value, nn.Parameter):
            for module in self._modules:
                for name, param in vars(module.value).get(internals.PARAMETERS, {}).items():
                    if param is value:
                        return f"{module.path}.{name}"
        return self._paths.get(id(value))

    def losses(self) -> list[Tensor]:
        """The single numbers with a graph that are no part of another, nor items of a log."""
        own = (v for v in self._tensors if not v.path.rstrip("]")[-1:].isdigit() or not v.depth)
        found = {id(v.value): v.value for v in own if grad_fn(v.value) and v.value.numel() == 1}
        singles = [*found.values()][:_MOST_TENSORS]
        tops = [grad_fn(loss) for loss in singles]
        parts = set(live_nodes(edge for top in tops for edge, _ in top.next_functions))
        return [loss for loss in singles if grad_fn(loss) not in parts][:_MOST_LOSSES]

    def strays(self, loss: Tensor) -> list[Tensor]:
        """The parameters that the loss reaches, and that no model or variable holds any more."""
        held = {id(v.value) for v in self._tensors}
        models = (v.value for v in self._modules if internals.CHILDREN in vars(v.value))
        held.update(id(param) for model in models for param in nn.Module.parameters(model))
        leaves = (live for live in live_nodes([grad_fn(loss)], leaves=True) if is_leaf(live))
        tensors = (live.variable for live in leaves)
        found = [t for t in tensors if isinstance(t, nn.Parameter) and id(t) not in held]
        # A layer that is alive but has no variable, as in a closure, keeps them in a dict.
        for holder in gc.get_referrers(*found) if found else ():
            held.update(map(id, holder.values()) if type(holder) is dict else ())
        return [tensor for tensor in found if id(tensor) not in held]

    def dead_ends(self, losses: Sequence[Tensor]) -> dict[int, tuple[str, str | None]]:
        """By the id of a leaf: the newest variable that depends on it and that no loss leads to.

        Beside it stands a variable that holds the same memory with no graph, if there is one.
        """
        used = set(live_nodes(map(grad_fn, losses)))
        ends = [v for v in self._tensors if grad_fn(v.value) and grad_fn(v.value) not in used]
        ends.sort(key=lambda v: internals.sequence_number(grad_fn(v.value)))
        bare = [v for v in self._tensors if not grad_fn(v.value)]
        detached = {internals.storage_of(v.value): v.path for v in bare} | {None: None}
        return {
            id(live.variable): (end.path, detached.get(internals.storage_of(end.value)))
            for end in ends[-_MOST_TENSORS:]
            for live in live_nodes([grad_fn(end.value)], leaves=True)
            if is_leaf(live)
        }


def running_watch() -> Context | None:
    """The one that has seen the most, of those that this thread works under."""
    watches = [context for context in list(running) if context.guard.on]
    watches = [context for context in watches if context.thread.inside] or watches
    for context in watches:
        context.guard.run(bring_up_to_date, context)
    return max(watches, key=lambda context: context.registry.clock.now, default=None)


def subject(tensor: Tensor, name: str, watch: Context | None) -> Subject:
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    grad = None if grad is None else local_part(grad)
    opaque = grad is not None and not readable(grad)
    found = Subject(tensor, name, None if grad is None or opaque else summarize(grad), opaque)
    found.sharded = local_part(tensor) is not tensor
    if watch is not None:
        found.marks = watch.registry.marks.get(tensor) or found.marks
        if tracked := watch.registry.find(tensor):
            found.param = tracked.id
            if tracked.engine_holds_grad:
                found.grad, found.opaque = tracked.stats, False
    return found


def was_differentiated(loss: Tensor) -> bool | None:
    """Whether a backward pass has freed its graph. None if the graph holds nothing to free."""
    if internals.lacking(internals.SAVED_TENSORS):
        return None
    states = {state for live in live_nodes([grad_fn(loss)]) for state in _freed(live)}
    return False not in states if states else None


def _freed(live: AutogradNode) -> Iterable[bool]:
    """Unpacks only what is gone, since unpacking could rerun a checkpointed forward."""
    for name, slot in saved_slots(live):
        if internals.unpack_hook_of(slot) or internals.packed_value_of(slot) is not None:
            yield False
            continue
        try:
            getattr(live, internals.SAVED + name, None)
        except RuntimeError as error:
            yield _FREED in str(error)


def recorded_params(registry: Registry, target: nn.Module | Tensor) -> list[ParamId]:
    """The ids of live parameters. Once a watch has ended, it knows them by their modules."""
    tensors = [target] if isinstance(target, Tensor) else [*target.parameters()]
    record = registry.record
    keys = {(info.module, info.name): key for key, info in record.params.items()}
    held = {
        id(param): keys[place]
        for module, key in registry.modules.items()
        for attribute, param in internals.parameters_of(module).items()
        if (place := (key, f"{record.modules[key].name}.{attribute}")) in keys
    }
    found = (known.id if (known := registry.find(t)) else held.get(id(t)) for t in tensors)
    return [key for key in found if key is not None]
