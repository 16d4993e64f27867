"""The gradients at Check1-4 of one step, or the reason that a record lacks them."""

from msgspec.structs import replace

from gradlab._analysis.replay import replay
from gradlab._trace.events import Step
from gradlab._trace.model import Grads
from gradlab._trace.record import Record

CHECKS = {1: "after zero_grad", 2: "after forward", 3: "after backward", 4: "after step"}


def updates(record: Record, step: int) -> list[Step]:
    state = replay(record).get(step)
    return state.updates if state else []


def grads_at(record: Record, check: int, step: int, optimizer: str | None = None) -> Grads:
    """The gradient of each parameter that was known by then, by the timing of its own optimizer.

    `optimizer` is a name, and keeps only its parameters. Raises LookupError for an unknown one, or
    if the run never got that far.
    """
    if check not in CHECKS:
        raise ValueError(f"check must be 1, 2, 3 or 4, not {check!r}")
    state = replay(record).get(step)
    if state is None and 0 <= step < record.steps:
        raise LookupError(
            f"step {step} showed nothing new and was not kept; to keep it, watch with"
            f" deep=range({step}, {step + 1}), or check with --deep {step}:{step + 1}"
        )
    if state is None or (check == 4 and not state.updates):
        raise LookupError(
            f"step {step} has no Check{check}: the trace holds {record.steps} finished step(s)"
        )
    end = max(state.ends, key=lambda update: update.id)
    times = state.check_times(check, state.updates)
    if optimizer is not None:
        named = {key: info for key, info in record.optimizers.items() if info.name == optimizer}
        if not named:
            known = sorted({info.name for info in record.optimizers.values()})
            raise LookupError(f"no optimizer is called {optimizer!r}; the trace has {known}")
        own = [update for update in state.updates if update.optimizer in named]
        if not own:  # it is timed as if it had stepped last
            held = tuple(
                param for info in named.values() for param in info.params if param in times
            )
            own = [replace(end, params=held)]
        times = state.check_times(check, own)
        times = {param: times[param] for update in own for param in update.params}
    return {
        param: state.index.grad_before(time, param)
        for param, time in times.items()
        if record.params[param].seen < end.id and not record.params[param].transient
    }
