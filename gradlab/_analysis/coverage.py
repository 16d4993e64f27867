"""How much of a run a thinned record shows, and how to get the rest."""

import shlex

from gradlab._trace.events import Backward, Gap
from gradlab._trace.record import Record


def backward_count(record: Record) -> int:
    return sum(
        event.backwards if isinstance(event, Gap) else isinstance(event, Backward)
        for event in record.events
    )


def traced_steps(record: Record) -> int | None:
    """How many finished steps were traced. None if no step was steady."""
    steps = [event.step for event in record.events if isinstance(event, Backward) and event.roots]
    if len(steps) == backward_count(record):
        return None
    return len({step for step in steps if step < record.steps})


def steps_around(step: int) -> tuple[int, int]:
    """The range to trace for a fault in this step, whose cause may lie in the one before."""
    return max(0, step - 1), step + 2


def tracing_command(record: Record, step: int) -> str:
    """The shell command that repeats a checked run, and traces the steps around this one."""
    first, last = steps_around(step)
    options = ("--deep", f"{first}:{last}", "--steps", str(last + 3))
    return f"gradlab check {shlex.join((*options, *record.command))}"


def how_to_trace(step: int) -> str:
    # With the step before, which leaves the gradients that Check1 and Check2 see.
    first, last = max(0, step - 1), step + 1
    return f"watch with deep=range({first}, {last}), or check with --deep {first}:{last}"
