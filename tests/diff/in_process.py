"""`gradlab diff` on two functions, without the cost of starting processes."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from gradlab._api.watching import watching
from gradlab._capture.state.steps import StepLimitReached
from gradlab._comparison.investigate import investigate
from gradlab._comparison.runs import Run
from gradlab._experiments.sketching.observer import sketcher
from gradlab._trace.sketches import Variant
from gradlab._views.diff import Diff


def record_of(train, steps, variant=None):
    variant = variant or Variant()
    limit = min(filter(None, (steps, variant.steps)), default=None)
    options = {"step_limit": limit, "deep": variant.deep, "traces_measured": False}
    with suppress(StepLimitReached), watching(observers=[sketcher(variant)], **options) as trace:
        train()
    return trace._data


def run(train, steps, variant=None):
    return Run([record_of(train, steps, variant)])


def diff(first, second, steps=3, reruns=None):
    """`reruns` gets the variant of each further run of B."""

    def again(variant):
        if reruns is not None:
            reruns.append(variant)
        return run(second, steps, variant)

    a, b = run(first, steps), run(second, steps)
    return Diff(investigate(a, b, partial(run, first, steps), again), Path(__file__).parent)
