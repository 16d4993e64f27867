"""Finds what an optimizer still holds in place of the parameters that are in use."""

from collections import Counter

from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun
from gradlab._trace.events import Backward
from gradlab._trace.model import ModuleId, Optimizer, Parameter, ParamId


def replaced_by(run: DescribedRun, optimizer: Optimizer, params: list[ParamId]) -> list[ParamId]:
    """The parameters of the optimizer that these have taken the place of."""
    infos, backward = run.record.params, run.passes[params[0]][0]
    first = infos[params[0]]
    idle = _idle_from(run, optimizer, first, backward)
    if idle == trainable_in(run, optimizer):
        return idle
    if is_older(optimizer, first):
        endings = {infos[param].name.rpartition(".")[2] for param in params}
        if namesakes := [p for p in idle if infos[p].name.rpartition(".")[2] in endings]:
            return namesakes
    # What was replaced before the watch shows only as tensors that have no model any more.
    if optimizer.created is None and joins_its_model(run, optimizer, params[0]):
        in_use = models_in_use(run, optimizer, backward)
        strays = [p for p in idle if in_use.isdisjoint(run.record.lineage(infos[p].module))]
        if any(_could_replace(infos[new], infos[old]) for old in strays for new in params):
            return strays
    return []


def trainable_in(run: DescribedRun, optimizer: Optimizer) -> list[ParamId]:
    """Those that were first seen after the last backward pass are not known to be frozen."""
    infos, last = run.record.params, run.backwards[-1].id
    return [p for p in optimizer.params if infos[p].trainable or infos[p].seen >= last]


def joins_its_model(run: DescribedRun, optimizer: Optimizer, param: ParamId) -> bool:
    """Whether it is in a model of which the optimizer holds other parts."""
    in_use = models_in_use(run, optimizer, run.passes[param][0])
    return not in_use.isdisjoint(run.record.lineage(run.record.params[param].module))


def _could_replace(new: Parameter, old: Parameter) -> bool:
    """A new head or embedding keeps the width at which it meets the rest of the model."""
    same_kind = not old.plain and len(new.shape) == len(old.shape)
    return same_kind and any(a == b for a, b in zip(new.shape, old.shape, strict=True))


@once
def models_in_use(
    run: DescribedRun, optimizer: Optimizer | None, backward: Backward
) -> set[ModuleId]:
    """Only these of its models count: one that was replaced has the same name as its successor."""
    record = run.record
    held = set(optimizer.params if optimizer else ()).intersection(backward.reached)
    return {root for p in held for root in record.lineage(record.params[p].module)[:1]}


def is_older(optimizer: Optimizer, param: Parameter) -> bool:
    if optimizer.created is None:
        return param.created is not None
    return param.created_at >= optimizer.created_at > 0


def _idle_from(
    run: DescribedRun, optimizer: Optimizer, successor: Parameter, backward: Backward
) -> list[ParamId]:
    """Those of its trainable parameters that nothing has used or fed since the successor came."""
    since = max((step.id for step in run.updates if step.id < backward.id), default=0)
    busy = run.used_since(max(since, successor.created_at))
    # The first step may find a gradient that is left from before the watch.
    fed = Counter(u.param for u in run.ledger.applications if u.fresh and u.step.id > since)
    busy.update(param for param, steps in fed.items() if steps > 1)
    busy.update(param for param, passes in run.passes.items() if passes[-1].id > since)
    return [param for param in trainable_in(run, optimizer) if param not in busy]
