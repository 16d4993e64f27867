"""Turns live objects, or names in a trace, into one question about a recorded graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from gradlab._analysis.routes import reach_of_run
from gradlab._analysis.terms import loss_name, terms
from gradlab._capture.distributed.dtensors import is_dtensor
from gradlab._capture.live import record_loss
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId
from gradlab._trace.record import Record
from gradlab.testing._arguments import checked_trace


@dataclass(frozen=True)
class Question:
    """Whether one loss reaches some parameters, with the recorded graph that answers it."""

    record: Record
    loss: str
    roots: list[NodeId]
    target: str
    params: list[tuple[str, ParamId | None]]  # trainable; None for one that the record lacks
    watched: bool = True
    # Where the loss was all that its backward passes differentiated: whose `.grad` they wrote.
    written: set[ParamId] | None = None
    unexplained: set[ParamId] = field(default_factory=set)  # written only by passes with no graph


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
    return Question(live.record, label, [live.root], whole or "the target", named, live.watched)


def _recorded(loss: object, targets: list[object], trace: object) -> Question:
    record = checked_trace(trace)._record
    names = [target for target in targets if isinstance(target, str)]
    if not isinstance(loss, str) or len(names) < len(targets):
        raise TypeError('with a trace, pass names such as "kl" and "vae.encoder"; or drop trace=')
    reaches, _ = reach_of_run(record)
    roots = {node for reach in reaches if reach.name == loss for node in reach.nodes}
    passes = [e for e in record.events if isinstance(e, Backward) and e.accumulates]
    seen = [backward for backward in passes if backward.traced and backward.roots]
    sites, whole = set(), True
    for backward in seen:
        parts = terms(record, backward)
        own = {term.node for term in parts if term.name == loss or term.node in roots}
        total = not own and loss_name(record, backward) == loss
        if own or total:
            roots.update(own or backward.roots)
            sites.add(backward.site)
            whole &= (total or len(own) == len(parts)) and backward.error is None
    if not roots:
        known = dict.fromkeys([*(r.name for r in reaches), *(loss_name(record, b) for b in seen)])
        advice = f"the trace has {_listed(known, 12)}" if known else "no backward pass was recorded"
        raise LookupError(f"no loss is called {loss!r}; {advice}")

    keys = dict.fromkeys(key for name in names for key in record.params_called(name))
    params = [(record.params[key].name, key) for key in keys if record.params[key].trainable]
    written = {param for b in passes if b.site in sites for param in b.reached}
    explained = {param for b in seen if b.site in sites for param in b.reached}
    # One line may differentiate several losses in turn.
    whole &= all(
        roots.intersection([*b.roots, *(term.node for term in terms(record, b))])
        for b in seen
        if b.site in sites
    )
    return Question(
        record,
        f"`{loss}`",
        sorted(roots),
        _listed(names),
        list(params),
        written=written if whole else None,
        unexplained=written - explained,
    )


def _listed(names: Iterable[str], limit: int = 3) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:limit]) + (
        f" and {len(quoted) - limit} more" if quoted[limit:] else ""
    )
