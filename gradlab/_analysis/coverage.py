"""How much of a run a thinned record shows, and how to get the rest."""

import itertools
from collections import Counter, defaultdict

from gradlab._support.wording import listing
from gradlab._trace.events import Backward, Gap, Step
from gradlab._trace.record import CELL_MAGIC, COMPILED_REGION, Record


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


def traced_like(record: Record, step: int) -> int | None:
    """For a step that was measured but not traced, the nearest traced one with the same passes."""
    passes, traced, measured = defaultdict(list), set(), set()
    for event in record.events:
        if isinstance(event, Backward):
            passes[event.step].append((event.site, event.outline, event.reached))
            if event.roots:
                traced.add(event.step)
        elif isinstance(event, Step) and event.measured:
            measured.add(event.step)
    if step in traced or step not in measured:
        return None
    alike = (other for other in traced if passes[other] == passes[step])
    sizes = operations_by_step(record)
    return min(alike, key=lambda n: (sizes[n] != sizes[step], abs(n - step)), default=None)


def operations_by_step(record: Record) -> Counter[int]:
    """How many nodes autograd made in each kept step."""
    counts: Counter[int] = Counter()
    for event in record.events:
        if isinstance(event, Backward):
            counts[event.step] += event.operations
    return counts


def steps_around(step: int) -> tuple[int, int]:
    """The range to trace for a fault in this step, whose cause may lie in the one before."""
    return max(0, step - 1), step + 2


def tracing_options(step: int) -> str:
    """What a checked run needs in order to trace the steps around this one, and then stop."""
    first, last = steps_around(step)
    return f"--deep {first}:{last} --steps {last + 3}"


def has_all_of(record: Record, kind: str) -> bool:
    """Whether this kind of evidence was taken, and none of it was out of sight."""
    return kind in record.evidence and kind not in record.missed


def missed_evidence(record: Record) -> dict[str, str]:
    """For each kind of evidence that the record has only in part, why."""
    reasons = {}
    for kind, what in record.missed.items():
        reasons[kind] = [f"could not see {listing(what)}"]
        if COMPILED_REGION in what:
            reasons[kind].append(how_to_uncompile(record))
    if (step := _first_untraced_variant(record)) is not None:
        reason = f"step {step} built its loss unlike any traced step; {how_to_trace(step)}"
        reasons.setdefault("calls", []).append(reason)
    return {kind: "; ".join(found) for kind, found in reasons.items()}


def how_to_uncompile(record: Record) -> str:
    """How to run again so that compiled code is seen."""
    if record.eager:
        return "torch compiles `torch.cond` and its like under `--eager` too"
    if not record.command:
        return 'to see inside, first call `torch.compiler.set_stance("force_eager")`'
    command = CELL_MAGIC if record.command == (CELL_MAGIC,) else "gradlab check"
    return f"to see inside, use `{command} --eager`"


def _first_untraced_variant(record: Record) -> int | None:
    """The first steady step whose loss was built in a way that no traced step shows."""
    passes = [event for event in record.events if isinstance(event, Backward) and event.accumulates]
    most_axes: dict[tuple[str, ...], int] = {}
    for traced in (backward for backward in passes if backward.roots):
        most_axes[traced.outline] = max(traced.reduced_axes, most_axes.get(traced.outline, 0))
    new = (b for b in passes if b.reduced_axes > most_axes.get(b.outline, -1))
    last = max((backward.id for backward in passes if backward.roots), default=0)
    resized = (e for e in record.events if isinstance(e, Step) and e.resized and e.id > last)
    return next((event.step for event in itertools.chain(new, resized)), None)


def how_to_trace(step: int) -> str:
    # With the step before, which leaves the gradients that Check1 and Check2 see.
    first, last = max(0, step - 1), step + 1
    return f"watch with deep=range({first}, {last}), or check with --deep {first}:{last}"
