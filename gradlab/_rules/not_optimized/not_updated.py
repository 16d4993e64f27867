"""An optimizer or a hand-written update is there, and the weights still do not change."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from gradlab._analysis.facts import HALF_PRECISION, grouped
from gradlab._analysis.graph import graph_of, operand_params, params_among
from gradlab._rules import ENOUGH_STEPS, DescribedRun, Finding, NotChecked, related
from gradlab._support.wording import counted
from gradlab._trace.events import Read, Step
from gradlab._trace.model import Optimizer, ParamId

NAME = "not-optimized"
ENOUGH_PASSES = 3  # that give a gradient, before it is odd that nothing applies it
_MOST_OF_THE_RUN = 2 / 3


def never_steps(run: DescribedRun, unchanged: set[ParamId]) -> Iterator[Finding | NotChecked]:
    """A result for each optimizer that holds some of the `unchanged`, and never steps."""
    held = grouped(sorted(unchanged & run.owners.keys()), lambda param: run.owners[param])
    for key in sorted(held):
        yield _never_stepped(run, run.record.optimizers[key], held[key])


def _never_stepped(
    run: DescribedRun, optimizer: Optimizer, params: list[ParamId]
) -> Finding | NotChecked:
    cleared = {d.clear.id for d in run.ledger.discards if params[0] in d.params}
    overflowed = not all(stats.finite for _, stats in run.history.get(params[0], ()))
    if overflowed or (run.record.stopped_early and len(cleared) < 2):
        return NotChecked(NAME, f"`{optimizer.name}` had not stepped when the run ended")
    backward = run.passes[params[0]][0]
    who, site = f"`{optimizer.name}`", optimizer.created
    label = "`step()` is never called on it"
    places = [(backward.site, "computes gradients that nothing applies")]
    advice = f"call `{optimizer.name}.step()` after backward"
    if any(s.skipped == "overflow" and params[0] in s.params for s in run.events(Step)):
        label = "the scaler skips each of its steps"
        advice = "every step is skipped as an overflow: find what makes the gradients so large"
    elif optimizer.engine is not None:
        who, site = "its DeepSpeed engine", optimizer.engine
        advice = (
            "step that engine. An accelerator steps only its first one, and its optimizers' `step`"
            " does nothing: put the models in one module, or give each its own accelerator and loss"
        )
    else:  # mark where the step is missing
        places.append((site, label))
        site, label = backward.site, f"no `{optimizer.name}.step()` follows"
        other = next(iter(run.ledger.applied_by[backward.id]), None)
        if other is not None and other.site is not None:
            site, label = other.site, f"steps {run.updater(other)}, and not {who}"
    return Finding(
        message=f"gradients reach {run.names(params)}, but {who} never steps",
        help=advice,
        site=backward.site if site is None else site,
        label=label,
        related=related(*(place for place in places if place[0] != site)),
        params=tuple(params),
        evidence=(f"{run.count_phrase(len(run.passes[params[0]]), 'backward pass')}, and no step",),
    )


def through_the_copy(run: DescribedRun) -> Iterator[Finding]:
    """A finding for each optimizer whose loss runs a target network in place of its own."""
    record, copies = run.record, run.written - run.stepped

    def shapes(params: Iterable[ParamId]) -> Counter[tuple[int, ...]]:
        return Counter(record.params[param].shape for param in params)

    for key, steps in run.updates_by.items() if copies else ():
        own = [] if key is None else [p for p in record.optimizers[key].params if p in run.starved]
        passes = (b for b in run.backwards if b.roots and run.next_update(b.id) is steps[0])
        if not own or (backward := next(passes, None)) is None:
            continue
        twins = sorted(copies.intersection(backward.reached))
        graph = sorted(graph_of(record, backward))
        use = next((k for k in graph if not operand_params(record, k).isdisjoint(twins)), None)
        if use is None or shapes(twins) != shapes(own):
            continue
        # The call that runs it, in the innermost function that also makes the loss.
        calls, of_loss = (record.stack(record.nodes[k].site) for k in (use, backward.roots[0]))
        frames = {record.sites[s].caller for s in of_loss}
        site = next((s for s in calls if record.sites[s].caller in frames), backward.site)
        yield Finding(
            message=f"{run.loss(backward)} goes through {run.names(twins)}, and so does not train"
            f" {run.names(own)}",
            help=f"run {run.names(own)} here, and its copy only for targets",
            site=site,
            label=f"runs {run.names(twins)}, which no optimizer holds",
            related=run.other_lines(site, (steps[0].site, "has no gradient to apply")),
            params=(*own, *twins),
            evidence=(f"your code sets {run.counted(twins)}, which have the same shapes",),
            step=backward.step,
        )


def never_moves(run: DescribedRun) -> Iterator[Finding]:
    """A finding for each optimizer that steps and changes no weight, as at a rate of zero."""
    for key, optimizer in run.record.optimizers.items():
        steps = [step for step in run.updates_by.get(key, ()) if step.measured]
        if len(steps) < ENOUGH_STEPS or any(step.moved for step in steps):
            continue
        applied = {a.param for a in run.ledger.applications if a.step.optimizer == key and a.finite}
        applied = {p for p in applied if run.record.params[p].dtype not in HALF_PRECISION}
        if applied.isdisjoint(run.nonzero):
            continue
        rates = {rate for step in steps for rate in step.evidence.get("learning_rates", ())}
        evidence = [f"no weight changed in {counted(len(steps), 'step')} with gradients"]
        site = steps[0].site if optimizer.created is None else optimizer.created
        scheduled = rates == {0} and optimizer.paused_by is not None
        if rates == {0}:
            evidence.append("its learning rate was 0 in all of them")
        yield Finding(
            message=f"`{optimizer.name}` steps, but never changes {run.names(applied)}",
            help="make the schedule rise above 0, and step it"
            if scheduled
            else "check the learning rate, and any scheduler that sets it",
            site=optimizer.paused_by if scheduled else site,
            label="sets the learning rate to 0" if scheduled else "moves nothing",
            related=related((site, "moves nothing")) if scheduled else (),
            params=tuple(sorted(applied)),
            evidence=tuple(evidence),
        )


def never_copied_back(run: DescribedRun, unchanged: set[ParamId]) -> Iterator[Finding]:
    """A finding for each optimizer that moves only master copies of some of the `unchanged`."""
    if not unchanged:
        return
    record = run.record

    def size(params: Iterable[ParamId]) -> int:
        return sum(math.prod(record.params[param].shape) for param in params)

    # A model that was replaced has its last gradient too, but is never handed another.
    handed = Counter(use.param for use in run.ledger.applications if None in use.fresh)
    for key, optimizer in record.optimizers.items():
        masters = [p for p in optimizer.params if handed[p] > 1 and p not in run.passes]
        steps = [s for s in run.updates_by.get(key, ()) if masters and set(s.moved) & set(masters)]
        if len(steps) < ENOUGH_STEPS or run.first_use(masters):
            continue
        shapes = {record.params[param].shape for param in masters}
        # The masters may also be one flat tensor.
        originals = sorted(
            p for p in unchanged if record.params[p].shape in shapes or len(masters) == 1
        )
        if size(originals) != size(masters):
            continue
        names = run.names(originals)
        widened = record.params[originals[0]].dtype != record.params[masters[0]].dtype
        # A worker's copy in the same precision may be refreshed only now and again.
        stale_steps = steps[-1].step + 1
        lasting = not record.stopped_early and stale_steps >= _MOST_OF_THE_RUN * record.steps
        yield Finding(
            severity="warning" if widened or lasting else "note",
            message=f"`{optimizer.name}` updates copies of {names}, which are never copied back",
            help="after each step, under `torch.no_grad()`: `weight.copy_(master)` for every pair",
            site=steps[0].site,
            label=f"moves only {run.names(masters)}",
            related=related((run.passes[originals[0]][0].site, "still runs on the first weights")),
            params=tuple(originals),
            evidence=(f"{run.counted(originals)} never changed in {counted(stale_steps, 'step')}",),
            step=steps[0].step,
        )


def rebound(run: DescribedRun) -> Finding | None:
    """The finding for `w = w - lr * w.grad`, which leaves the parameter as it was."""
    nodes = run.record.nodes
    sources = (n.inputs for n in nodes.values() if n.kind == "cut" and n.call == "sub")
    subtracted = params_among(run.record, (key for inputs in sources for key in inputs))
    reads = [r for r in run.events(Read) if r.whole and subtracted.intersection(r.params)]
    params = sorted(subtracted.intersection(reads[0].params) - run.written) if reads else []
    if len(reads) < ENOUGH_PASSES or not params:
        return None
    return Finding(
        message=f"the hand-written update never changes {run.names(params)}",
        help="update in place, under `torch.no_grad()`: `w -= lr * w.grad`",
        site=reads[0].site,
        label="makes a new tensor, and leaves the parameter as it was",
        related=related((run.backwards[0].site, "computes gradients that nothing applies")),
        params=tuple(params),
        evidence=(f"no weight changed in {run.count_phrase(len(run.backwards), 'backward pass')}",),
    )
