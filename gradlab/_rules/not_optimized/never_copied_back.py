"""An optimizer moves master weights that no forward pass uses, and their twins stay put."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from gradlab._rules import ENOUGH_STEPS, DescribedRun, Finding, related
from gradlab._support.wording import counted
from gradlab._trace.model import ParamId

_MOST_OF_THE_RUN = 2 / 3


def never_copied_back(run: DescribedRun, unchanged: set[ParamId]) -> Iterator[Finding]:
    """A finding for each optimizer whose masters match some of `unchanged` in size."""
    record = run.record

    def size(params: Iterable[ParamId]) -> int:
        return sum(math.prod(record.params[param].shape) for param in params)

    # A model that was replaced has its last gradient too, but is never handed another.
    handed = Counter(use.param for use in run.ledger.applications if None in use.fresh)
    for key, optimizer in record.optimizers.items() if unchanged else ():
        masters = [p for p in optimizer.params if handed[p] > 1 and p not in run.passes]
        steps = [s for s in run.updates_by.get(key, ()) if masters and set(s.moved) & set(masters)]
        if len(steps) < ENOUGH_STEPS or run.first_use(masters):
            continue
        shapes = {record.params[param].shape for param in masters}
        # The masters may also be one flat tensor.
        twins = sorted(
            p for p in unchanged if record.params[p].shape in shapes or len(masters) == 1
        )
        if size(twins) != size(masters):
            continue
        names = run.names(twins)
        widened = record.params[twins[0]].dtype != record.params[masters[0]].dtype
        # A worker's copy in the same precision may be refreshed only now and again.
        stale_steps = steps[-1].step + 1
        lasting = not record.stopped_early and stale_steps >= _MOST_OF_THE_RUN * record.steps
        yield Finding(
            severity="warning" if widened or lasting else "note",
            message=f"`{optimizer.name}` updates copies of {names}, which are never copied back",
            help="after each step, under `torch.no_grad()`: `weight.copy_(master)` for every pair",
            site=steps[0].site,
            label=f"moves only {run.names(masters)}",
            related=related((run.passes[twins[0]][0].site, "still runs on the first weights")),
            params=tuple(twins),
            evidence=(f"{run.counted(twins)} never changed in {counted(stale_steps, 'step')}",),
            step=steps[0].step,
        )
