"""not-optimized: the ways in which a gradient is never applied."""

from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule
from gradlab._rules.not_optimized.left_out import (
    differentiated_inputs,
    left_out,
    made_anew,
    successors,
)
from gradlab._rules.not_optimized.not_updated import (
    ENOUGH_PASSES,
    NAME,
    never_copied_back,
    never_moves,
    never_steps,
    rebound,
    through_the_copy,
)
from gradlab._trace.events import Read
from gradlab._trace.model import ParamId


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    record = run.record
    if not record.optimizers and not run.updates:
        yield rebound(run) or NotChecked(NAME, "no optimizer or hand-written update was seen")
        return
    taken = {param for read in run.events(Read) if read.whole for param in read.params}
    taken |= differentiated_inputs(run)
    suspects = run.passes.keys() - run.stepped - run.written
    unchanged = {param for param in suspects if len(run.passes[param]) >= ENOUGH_PASSES}
    missed = {param for param in suspects - run.owners.keys() if _missed_for_good(run, param)}
    cut_short = record.stopped_early and record.steps < 2  # another optimizer may be yet to step
    if record.steps < ENOUGH_PASSES and not cut_short:
        missed |= successors(run, suspects - run.owners.keys())
    unsure = [p for p in suspects - unchanged - missed - taken if not record.params[p].transient]
    if unsure and record.steps < ENOUGH_PASSES:
        reason = f"nothing has updated {run.names(unsure)}, but after too few backward passes"
        yield NotChecked(NAME, reason)
    for finding in never_copied_back(run, unchanged - run.owners.keys()):
        unchanged.difference_update(finding.params)
        yield finding
    yield from never_steps(run, unchanged - taken)
    yield from left_out(run, (unchanged | missed) - taken - run.owners.keys())
    yield from through_the_copy(run)
    yield from never_moves(run)
    yield from made_anew(run, suspects - taken - run.owners.keys())


def _missed_for_good(run: DescribedRun, param: ParamId) -> bool:
    """Whether a very short run shows a weight's whole life, in which a step passed it over."""
    record, info = run.record, run.record.params[param]
    finished = not (record.stopped_early or run.backwards[-1].error)
    whole_life = finished and info.created is not None
    is_weight = not info.transient and (info.module is not None or not info.plain)
    passed_over = any(run.ledger.applied_by[backward.id] for backward in run.passes[param])
    return record.steps < ENOUGH_PASSES and whole_life and is_weight and passed_over


RULE = Rule(
    name=NAME,
    summary="a parameter gets gradients, and nothing ever updates it",
    severity="warning",
    cause="""\
An optimizer updates the tensors that it was given when it was built, and no others. It misses \
layers kept in a plain list or dict, a module left out of its arguments, and anything that was \
created or replaced afterwards: a new head, a resized embedding, a model loaded again. Given \
master copies of the weights, it updates those, and your code has to copy them back. A loss that \
runs a target network in place of the trained one gives it nothing to apply.

The rest of the model learns around the stuck part, so the loss still falls.""",
    wrong_fixes=(
        "Raising the learning rate. The optimizer does not know that the parameter exists.",
        "`requires_grad = True`. It already is: the gradient arrives, and is never applied.",
    ),
    quiet_on="Hand-written updates, targets that are copied or averaged into, inputs that require "
    "grad, and models that get gradients only before or after the training. A plain tensor counts "
    "as an input if a layer takes it as one, or a derivative is taken with respect to it. It "
    "counts as a weight if it is one number, a vector that serves every sample, or a matrix that "
    "multiplies a layer's output; any other may be data, and is only a note. A module in eval mode "
    "is a note too, as is a network of which only the input is optimized, "
    "and so is a `Parameter` made anew for each pass that may be an input, that "
    "wraps a frozen weight, or that is in a random network which trains no module. So is a copy of "
    "a trained model in a run that was stopped: it may be a target network whose first refresh was "
    "still to come.",
    check=check,
    needs=("order", "gradients", "weight_changes", "learning_rates", "calls"),
    consequence_of=("scaler-misuse",),
)
