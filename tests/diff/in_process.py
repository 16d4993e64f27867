"""`gradlab diff` on two functions, without the cost of starting processes."""

from contextlib import suppress
from pathlib import Path

from gradlab._api.watching import watching
from gradlab._capture.state.steps import StepLimitReached
from gradlab._comparison.compare import investigate
from gradlab._comparison.runs import Run
from gradlab._experiments.sketching.observer import sketcher
from gradlab._views.diff import Diff


def run(train, steps, probe=None):
    with (
        suppress(StepLimitReached),
        watching(observers=[sketcher(probe)], step_limit=steps) as trace,
    ):
        train()
    return Run([trace._data])


def diff(first, second, steps=3):
    def rerun(step, size):
        return run(first, step + 1, (step, size) if size else None)

    a, b = run(first, steps), run(second, steps)
    return Diff(investigate(a, b, rerun), a.record, b.record, Path(__file__).parent)
