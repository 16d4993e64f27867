from collections import defaultdict
from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._support.wording import counted, listing
from gradlab._trace.events import Edit, Step
from gradlab._trace.model import OptimizerId
from gradlab._trace.observations import Drift, FrozenStatistics


def check(run: DescribedRun) -> Iterator[Finding]:
    drifts: dict[OptimizerId | None, list[tuple[Step, Drift]]] = defaultdict(list)
    for step in run.updates:
        for drift in step.drifts:
            drifts[step.optimizer].append((step, drift))
    for found in drifts.values():
        yield _masked(run, *found[0], [drift for _, drift in found])
    layers: dict[object, list[FrozenStatistics]] = defaultdict(list)
    for layer in run.record.observations.statistics:
        # Those of an averaged teacher are meant to follow it.
        if run.all_contents[layer.module].isdisjoint(run.written):
            layers[run.record.lineage(layer.module, built=True)[0]].append(layer)
    yield from (_statistics(run, group) for group in layers.values())


@wording
def _masked(run: DescribedRun, step: Step, first: Drift, drifts: list[Drift]) -> Finding:
    params = sorted(drift.param for drift in drifts)
    edits = (e.site for e in run.events(Edit) if first.param in e.grads and e.site is not None)
    built = None if step.optimizer is None else run.record.optimizers[step.optimizer].created
    decays = first.weight_decay != 0 and built is not None
    restore = "copy the masked weights back after each step"
    return Finding(
        message=f"weights of {run.names(params)} move although their gradient is set to zero",
        help=f"give them a group with `weight_decay=0`, or {restore}"
        if first.weight_decay
        else f"clear the optimizer's state for them when the mask begins, or {restore}",
        site=built if decays else step.site,
        label=f"has a weight decay of {first.weight_decay:g}, which needs no gradient"
        if decays
        else "applies more than this step's gradient",
        related=related((next(edits, None), "masks the gradient")),
        params=tuple(params),
        evidence=(
            f"{first.moved:,} of {counted(first.masked, 'sampled element')} with a masked gradient"
            f" moved in {counted(first.steps, 'step')}, by {first.change:.2g} of their norm",
        ),
        step=max(0, step.step - first.steps),
    )


def _statistics(run: DescribedRun, layers: list[FrozenStatistics]) -> Finding:
    first = layers[0]
    names = listing([f"`{run.record.modules[layer.module].name}`" for layer in layers])
    return Finding(
        severity="note",
        message=f"the running statistics of {names} change although it is frozen",
        help="keep a frozen model in eval mode whenever it runs: neither `requires_grad_(False)`"
        " nor `torch.no_grad()` stops this",
        site=run.distinguishing_site(first.updated, first.used),
        label="runs it in train mode",
        related=related((first.used, "training uses its statistics, in eval mode")),
        params=tuple(sorted(p for layer in layers for p in run.all_contents[layer.module])),
        evidence=(f"they were updated after {counted(first.step, 'step')}",),
        step=first.step,
    )


RULE = Rule(
    name="frozen-changes",
    summary="weights that are meant to be frozen still change",
    severity="warning",
    cause="""\
An optimizer skips a parameter whose `.grad` is None, but not the elements of one that are zero. \
Weight decay shrinks them, and momentum from before the mask carries them on. `AdamW` has a decay \
unless you turn it off, so training one row of an embedding slowly erases all the others.

Batch-norm statistics are no parameters, and change in every forward pass in train mode, also \
under `torch.no_grad()`. Where training relies on a frozen layer's statistics and some pass \
updates them, that is a note.""",
    wrong_fixes=(
        "A smaller learning rate. The decay is slower, and so is the training.",
        "`weight[rows].requires_grad = False`. It sets the flag of a copy.",
    ),
    quiet_on="Weights that your code puts back after each step, pruned weights that stay at zero, "
    "masks that change from step to step, and rows that no batch uses. A frozen backbone that "
    "always trains in train mode, and so adapts its statistics. Of many masked parameters, the "
    "first 16 are looked at, each by a sample.",
    check=check,
    needs=("masks", "frozen_statistics", "order"),
    consequence_of=("gradient-discarded",),
)
