"""Turns live objects, or names in a trace, into one question about a recorded graph."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from gradlab._analysis.reach import HIDDEN, Reach, Route
from gradlab._analysis.routes import Routes
from gradlab._analysis.sources import CHECKPOINT
from gradlab._capture.distributed.dtensors import is_dtensor
from gradlab._capture.live import record_loss
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record
from gradlab.testing._arguments import checked_trace


@dataclass(frozen=True)
class Question:
    """Whether one loss reaches some parameters, with the recorded graph that answers it."""

    record: Record
    loss: str
    reach: Reach
    target: str
    params: list[tuple[str, ParamId | None]]  # trainable; None for one that the record lacks
    watched: bool = True

    def route(self, param: ParamId | None) -> Route:
        if param is not None:
            return self.reach.route(param)
        hidden = HIDDEN[CHECKPOINT] in self.reach.hidden.values()
        return Route("cannot tell", reason=HIDDEN[CHECKPOINT]) if hidden else Route("unused")


def question(loss: object, target: object, trace: object) -> Question:
    several = isinstance(target, Iterable) and not isinstance(target, str | Tensor | nn.Module)
    targets: list[object] = list(target) if several else [target]  # type: ignore[call-overload]
    if not targets:
        raise ValueError("target is empty, so nothing would be checked")
    asked = _live(loss, targets) if trace is None else _recorded(loss, targets, trace)
    if not asked.params:
        raise ValueError(
            f"{asked.target} has no trainable parameters, so nothing would be checked;"
            " to test that it is frozen, assert on requires_grad"
        )
    return asked


def _live(loss: object, targets: list[object]) -> Question:
    if isinstance(loss, str) or any(isinstance(target, str) for target in targets):
        raise TypeError("names need a trace to look them up in: pass trace=...")
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, without .item(), not {type(loss).__name__}")
    owners: dict[Tensor, tuple[object, str]] = {}
    for target in targets:
        if isinstance(target, nn.Module):
            owners |= {param: (target, f".{name}") for name, param in target.named_parameters()}
        elif not isinstance(target, Tensor):
            raise TypeError(f"target must hold modules or parameters, not {type(target).__name__}")
        elif not target.is_leaf:
            raise ValueError("target is a computed tensor: pass a module or its parameters")
        else:
            owners[target] = (target, "")
    params = [param for param in owners if param.requires_grad]
    live = record_loss(loss, params, [loss, *targets])
    if not live.watched and any(map(is_dtensor, params)):
        raise ValueError("sharded parameters are not in the graph: use gradlab.watch() and names")

    def called(value: object) -> str:
        return live.names.get(id(value), type(value).__name__)

    named = [
        (called(owners[param][0]) + owners[param][1], key)
        if key is None or live.record.params[key].name.startswith("tensor#")
        else (live.record.params[key].name, key)
        for param, key in zip(params, live.params, strict=True)
    ]
    label = f"`{live.names[id(loss)]}`" if id(loss) in live.names else "the loss"
    whole = _listed(map(called, targets)) if all(id(t) in live.names for t in targets) else ""
    reach = Routes(live.record).of_node(live.root)
    return Question(live.record, label, reach, whole or "the target", named, live.watched)


def _recorded(loss: object, targets: list[object], trace: object) -> Question:
    record = checked_trace(trace)._record
    names = [target for target in targets if isinstance(target, str)]
    if not isinstance(loss, str) or len(names) < len(targets):
        raise TypeError('with a trace, pass names such as "kl" and "vae.encoder"; or drop trace=')
    reach = Routes(record).called(loss)
    keys = dict.fromkeys(key for name in names for key in record.params_called(name))
    params = [(record.params[key].name, key) for key in keys if record.params[key].trainable]
    return Question(record, f"`{loss}`", reach, _listed(names), list(params))


def _listed(names: Iterable[str], limit: int = 3) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:limit]) + (
        f" and {len(quoted) - limit} more" if quoted[limit:] else ""
    )
