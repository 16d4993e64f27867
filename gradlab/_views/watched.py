"""What was watched: the steps, the models and what updates them."""

from gradlab._analysis.coverage import backward_count, traced_steps
from gradlab._analysis.loops import by_loop
from gradlab._support.wording import counted, listing
from gradlab._trace.events import Step
from gradlab._trace.model import Parameter
from gradlab._trace.record import COMPILED_REGION, Record


def watched_text(record: Record, most: int) -> str:
    """Past `most` models or optimizers, the rest are counted."""
    steps = counted(record.steps, "step")
    if (traced := traced_steps(record)) is not None and record.steps:
        steps += f" ({traced:,} traced in full)"
    passes = counted(backward_count(record), "backward pass")
    lines = [f"{steps}, {passes}"]
    if (loops := sum(map(bool, map(backward_count, by_loop(record))))) > 1:
        lines[0] = f"{loops} loops in threads, of up to {counted(record.steps, 'step')}; {passes}"
    if record.eager:
        lines[0] += ", with nothing compiled" * (COMPILED_REGION not in record.unseen)
    return "\n".join(filter(None, [*lines, _models(record, most)]))


def _models(record: Record, most: int) -> str:
    """What can be trained, and what updates it. A plain tensor counts only if it is stepped."""
    updates = [event for event in record.events if isinstance(event, Step)]
    held = {record.params[key].name for update in updates for key in update.params}
    owners: dict[str, list[Parameter]] = {}
    for key in record.by_name(
        k for k, info in record.params.items() if not info.transient
    ).values():
        param = record.params[key]
        if param.module is not None:
            owners.setdefault(record.modules[record.lineage(param.module)[0]].name, []).append(
                param
            )
        elif param.name in held or (param.trainable and not param.plain):
            owners[param.name] = [param]
    trained = {name: own for name, own in owners.items() if any(p.trainable for p in own)}
    text = listing([_model(name, params) for name, params in trained.items()], most)
    steppers = dict.fromkeys(update.optimizer for update in updates)
    optimizers = ["hand" if key is None else f"`{record.optimizers[key].name}`" for key in steppers]
    if trained and optimizers:
        whole = all(p.name in held for own in trained.values() for p in own if p.trainable)
        text += f", updated {'by' if whole else 'in part by'} "
        text += listing([*dict.fromkeys(optimizers)], most)
    return text


def _model(name: str, params: list[Parameter]) -> str:
    if params[0].module is None:
        return f"`{name}`"
    frozen = sum(not param.trainable for param in params)
    return f"`{name}` ({counted(len(params), 'parameter')}{f', {frozen:,} frozen' * bool(frozen)})"
