"""How much of a run a thinned record shows, and how to get the rest."""

from gradlab._trace.events import Backward, Gap
from gradlab._trace.record import Record


def backward_count(record: Record) -> int:
    return sum(
        event.backwards if isinstance(event, Gap) else isinstance(event, Backward)
        for event in record.events
    )


def traced_steps(record: Record) -> int | None:
    """How many finished steps were traced in full. None if no backward pass was sampled out."""
    steps = [event.step for event in record.events if isinstance(event, Backward) and event.roots]
    if len(steps) == backward_count(record):
        return None
    return len({step for step in steps if step < record.steps})


def how_to_trace(step: int) -> str:
    # With the step before, which leaves the gradients that Check1 and Check2 see.
    first, last = max(0, step - 1), step + 1
    return f"watch with deep=range({first}, {last}), or check with --deep {first}:{last}"
