"""Derives Check1-4 from the events, whatever order the loop runs them in."""

from contextlib import suppress

from gradlab._analysis.loops import by_loop, params_of
from gradlab._trace.events import Backward, Event, Gap, Step, ZeroGrad
from gradlab._trace.model import Grads, OptimizerId, ParamId
from gradlab._trace.record import Record

CHECKS = {1: "after zero_grad", 2: "after forward", 3: "after backward", 4: "after step"}


def updates(record: Record, step: int) -> list[Step]:
    return [e for e in record.events if isinstance(e, Step) and e.effective and e.step == step]


def grads_at(record: Record, check: int, step: int, optimizer: OptimizerId | None = None) -> Grads:
    """Every parameter's gradient at one check, each by the timing of its own optimizer.

    Raises LookupError if the run never got that far.
    """
    if check not in CHECKS:
        raise ValueError(f"check must be 1, 2, 3 or 4, not {check!r}")
    if len(loops := by_loop(record)) > 1:
        found: Grads = {}
        for loop in loops:  # each counts its own steps, and keeps different ones
            with suppress(LookupError):
                own, grads = params_of(loop), grads_at(loop, check, step, optimizer)
                found |= {param: grads[param] for param in grads if param in own}
        return found or grads_at(max(loops, key=lambda loop: loop.steps), check, step, optimizer)
    steps = [s for s in updates(record, step) if optimizer in (None, s.optimizer)]
    if steps:
        result: Grads = {}
        if optimizer is None:  # a parameter that no optimizer holds goes by every backward pass
            whole = Step(id=steps[-1].id, step=step, params=tuple(record.params))
            result = _grads_before(record, _moments(record, whole)[check], whole.id)
        for update in reversed(steps):
            grads = _grads_before(record, _moments(record, update)[check], update.id)
            result.update({p: grads[p] for p in update.params if p in grads})
        return result

    if 0 <= step < record.steps and optimizer is None:
        raise LookupError(
            f"step {step} showed nothing new and was not kept; to keep it, watch with"
            f" deep=range({step}, {step + 1}), or check with --deep {step}:{step + 1}"
        )
    unfinished = [e for e in record.events if e.step == step and _accumulates(e)]
    if not unfinished or check == 4:
        raise LookupError(
            f"step {step} has no Check{check}: the trace holds {record.steps} finished step(s)"
        )
    end = record.events[-1].id + 1
    held = None if optimizer is None else record.optimizers[optimizer].params
    pending = Step(id=end, step=step, params=held or tuple(record.params))
    grads = _grads_before(record, _moments(record, pending)[check], end)
    return {p: grads[p] for p in pending.params if p in grads}


def _accumulates(event: Event) -> bool:
    return isinstance(event, Backward) and event.accumulates


def _moments(record: Record, update: Step) -> dict[int, int]:
    """For each check, the clock time just before which the gradients are read."""
    params = set(update.params)
    window: list[Event] = []
    for event in record.events:
        if event.id >= update.id:
            break
        earlier_update = isinstance(event, Step) and event.effective and event.step < update.step
        if isinstance(event, Gap) or (earlier_update and params.intersection(event.params)):  # type: ignore[union-attr]
            window.clear()
        else:
            window.append(event)

    passes = [e for e in window if isinstance(e, Backward) and e.accumulates]
    passes = [e for e in passes if params.intersection(e.reached)] or passes
    last = passes[-1].id if passes else update.id
    clears = [
        e.id
        for e in window
        if isinstance(e, ZeroGrad) and e.effective and e.id < last and params.intersection(e.params)
    ]
    first = next((e.id for e in passes if not clears or e.id > clears[-1]), last)
    return {
        1: clears[-1] + 1 if clears else first,
        2: first,
        3: last + 1 if passes else last,
        4: update.id + 1,
    }


def _grads_before(record: Record, moment: int, known_by: int) -> Grads:
    grads: dict[ParamId, None] = {
        param: None
        for param, info in record.params.items()
        if info.seen < known_by and not info.transient
    }
    result: Grads = dict(grads)
    for event in record.events:
        if event.id >= moment:
            break
        result.update((p, stats) for p, stats in event.grads.items() if p in grads)
    return result
