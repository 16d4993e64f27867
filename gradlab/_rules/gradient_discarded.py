from collections import Counter, defaultdict
from collections.abc import Iterator

from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import graph_of, ops
from gradlab._analysis.ledger import Discard
from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.between_step_passes import is_evaluation
from gradlab._support.wording import counted
from gradlab._trace.events import Backward, Step, ZeroGrad
from gradlab._trace.model import ParamId, SiteId

Unapplied = tuple[Discard, set[ParamId]]  # with the parameters that a step should have had


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    if not run.updates:
        yield NotChecked(RULE.name, "no optimizer stepped")
    ledger = run.ledger
    never_applied = run.stepped - {use.param for use in ledger.applications}
    # A clearing by hand has a line only in traced steps, which stand for the steady ones.
    by_hand = filter(_is_seen_by_hand, ledger.discards)
    lines = {discard.backward.site: run.line(discard.clear.site) for discard in by_hand}
    discards = [discard for discard in ledger.discards if _is_for_a_step(run, discard.backward)]
    # A loss that some optimizer applied may leave by-products in another's parameters. Those are
    # missed only where nothing is ever applied, and no loss that was lost whole accounts for that.
    lost_whole = (d.params for d in discards if not ledger.applied_by[d.backward.id])
    unexplained = never_applied.difference(*lost_whole)
    groups: dict[object, list[Unapplied]] = defaultdict(list)
    for discard in discards:
        backward = discard.backward
        lost = unexplained if ledger.applied_by[backward.id] else run.stepped
        if params := lost.intersection(discard.params):
            line = run.line(discard.clear.site) or lines.get(backward.site)
            groups[line].append((discard, params))
    reported: set[int] = set()
    for group in groups.values():
        times = Counter(discard.backward.site for discard, _ in group)
        harmful = [
            (discard, params)
            for discard, params in group
            if params <= never_applied or not _may_be_meant(run, discard.backward, times)
        ]
        passes = {discard.backward.id for discard, _ in harmful}
        if not passes <= reported:
            reported |= passes
            yield _finding(run, harmful, never_applied)


def _is_seen_by_hand(discard: Discard) -> bool:
    clear = discard.clear
    return isinstance(clear, ZeroGrad) and clear.by == "hand" and clear.site is not None


def _is_for_a_step(run: DescribedRun, backward: Backward) -> bool:
    is_consumed = backward.id in run.ledger.consumed
    return not (_is_broken(backward) or is_consumed or _fed_nothing(run, backward))


def _is_broken(backward: Backward) -> bool:
    """Whether it raised, or left a gradient that no step should apply."""
    finite = all(stats is None or stats.finite for stats in backward.grads.values())
    return bool(backward.error) or not finite


def _fed_nothing(run: DescribedRun, backward: Backward) -> bool:
    """Whether its own step found nothing at all, for a reason that is another rule's to report."""
    step = run.next_update(backward.id)
    if step is None or step.id in run.ledger.fed:
        return False
    left_out = any(not run.record.params[p].plain for p in set(backward.reached) - run.stepped)
    holds_other_model = left_out and set(step.params).isdisjoint(backward.reached)
    is_starved = bool(run.starved) and run.starved.issuperset(step.params)
    return holds_other_model or is_starved or backward.id in _frozen_passes(run)


@once
def _frozen_passes(run: DescribedRun) -> set[int]:
    return {turn.backward.id for turn in run.frozen_turns}


class _BackwardCall:
    """What all the passes of one `backward` call show about why its gradient might be cleared."""

    def __init__(self, run: DescribedRun, passes: list[Backward]) -> None:
        ledger, traced = run.ledger, [backward for backward in passes if backward.traced]
        self.count = len(passes)
        self.trains = any(ledger.applied_by[backward.id] for backward in passes)
        self.is_traced = bool(traced)
        self.is_consumed = any(backward.id in ledger.consumed for backward in traced)
        self.is_measured = any(backward.id in ledger.measured for backward in passes)
        self.is_validation = not self.trains and _is_validation(run, passes)
        # Only a traced step tells a `.grad` that was replaced from one that was adjusted.
        applied = any(ledger.applied_by[backward.id] for backward in traced)
        self.is_for_hooks = not applied and _feeds_hooks(run, passes)


@once
def _calls(run: DescribedRun) -> dict[SiteId | None, _BackwardCall]:
    by_site = grouped(run.backwards, lambda backward: backward.site)
    return {site: _BackwardCall(run, passes) for site, passes in by_site.items()}


def _may_be_meant(run: DescribedRun, backward: Backward, times: Counter[SiteId | None]) -> bool:
    """Whether to excuse clearing this pass. `times` has how often the line clears each call's."""
    call, lost = _calls(run)[backward.site], times[backward.site]
    if call.is_validation or call.is_for_hooks or _may_be_read_unseen(call, backward):
        return True
    if _was_inspected(run, call, backward):
        return _guards_against_spikes(call, lost)
    return _is_warm_up(call, backward, lost)


def _may_be_read_unseen(call: _BackwardCall, backward: Backward) -> bool:
    """Only a traced step shows the user's code taking a gradient for its own use."""
    return not call.is_traced or (call.is_consumed and not backward.traced)


def _was_inspected(run: DescribedRun, call: _BackwardCall, backward: Backward) -> bool:
    seen = backward.id in run.ledger.measured or backward.id in run.ledger.clipped
    return seen or (call.is_measured and not backward.traced)


def _guards_against_spikes(call: _BackwardCall, lost: int) -> bool:
    """Looking at a gradient and then skipping it is no fault, unless most of them are skipped."""
    return not call.trains or lost == 1 or 2 * lost < call.count


def _is_warm_up(call: _BackwardCall, backward: Backward, lost: int) -> bool:
    """A single pass, before training starts or from a call that never trains."""
    return lost == 1 and (backward.step == 0 or not call.trains)


def _feeds_hooks(run: DescribedRun, passes: list[Backward]) -> bool:
    """Whether a module's backward hook sees these passes, as for per-sample gradients."""
    first = next((backward for backward in passes if backward.roots), passes[0])
    nodes = (run.record.nodes[key] for key in graph_of(run.record, first))
    return any(node.hooked or node.op == ops.MODULE_HOOK for node in nodes)


def _is_validation(run: DescribedRun, passes: list[Backward]) -> bool:
    """Whether the run ends on these passes, which came in at most half of its steps."""
    if passes[-1] is not run.backwards[-1]:
        return False
    training = {backward.site for backward in run.backwards if run.ledger.applied_by[backward.id]}
    own = next((b for b in reversed(run.backwards) if b.site in training), None)
    rare = 2 * len({b.step for b in passes}) <= len({step.step for step in run.updates})
    return own is not None and rare and is_evaluation(run, passes[-1], own)


def _holds_still(run: DescribedRun, discard: Discard, params: set[ParamId]) -> bool:
    """Whether the clearing picks out some parameters, and spares other layers for a step.

    A module's `zero_grad` beside another model's step is more likely out of order.
    """
    clear = discard.clear
    if not isinstance(clear, ZeroGrad) or clear.by == "optimizer":
        return False
    layers = {p for p in discard.backward.reached if run.record.params[p].module is not None}
    return any(
        clear.by == "hand" or not params.isdisjoint(step.params)
        for step in run.ledger.applied_by[discard.backward.id]
        if step.id > clear.id and not (layers - params).isdisjoint(step.params)
    )


def _step_ahead_of(run: DescribedRun, backward: Backward, param: ParamId) -> Step | None:
    """One that had nothing to apply, and came between the pass's loss and the pass."""
    step = run.next_update(backward.roots[0]) if backward.roots else None
    if step is None or step.id > backward.id or step.id in run.ledger.fed:
        return None
    return step if param in step.params and step.site is not None else None


def _finding(run: DescribedRun, group: list[Unapplied], never_applied: set[ParamId]) -> Finding:
    first = group[0][0]
    params = sorted(set().union(*(params for _, params in group)))
    ran = sum(backward.site == first.backward.site for backward in run.backwards)
    lost = len({d.backward.id for d, _ in group if d.backward.site == first.backward.site})
    held_still = all(_holds_still(run, discard, own) for discard, own in group)
    step = next((s for s in run.updates if s.id > first.clear.id and params[0] in s.params), None)
    passes = counted(ran, "recorded backward pass" if run.thinned else "backward pass")
    message = f"the gradient of {run.loss(first.backward)} is cleared before a step uses it"
    advice = (
        "keep the order backward, step, zero_grad: move this call after the step, or the step"
        " ahead of this call"
    )
    if held_still:
        message = f"{run.names(params)} does not learn: its gradient is dropped before the step"
        advice = "if it should learn too, clear its gradient after the step"
    site = first.backward.site if first.clear.site is None else first.clear.site
    label, places = "throws it away", [(step.site if step else None, "never sees it")]
    if (early := _step_ahead_of(run, first.backward, params[0])) is not None:
        site, label, places = early.site, "comes before the backward pass", [(site, label)]
        advice = "keep the order backward, step, zero_grad: move this step after the backward pass"
    # Where other passes train what is cleared, this one may be meant for some that never step.
    meant_for = tuple(p for p in first.backward.reached if p not in run.stepped)
    return Finding(
        severity="note" if held_still else "warning",
        message=message,
        help=advice,
        site=site,
        label=label,
        related=related((first.backward.site, "computes it"), *places),
        params=tuple(params),
        hinges_on=() if never_applied.issuperset(params) else meant_for,
        evidence=(f"{run.counted(params)} lost {lost} of {passes}",),
        step=first.clear.step,
    )


RULE = Rule(
    name="gradient-discarded",
    summary="gradient meant for an update is computed and never used",
    severity="warning",
    cause="""\
A `zero_grad` that falls between a backward pass and its step erases that pass. Before every \
step, it stops all learning. Inside an accumulation loop, it leaves only the last micro-batch. At \
the top of an epoch, it drops the batches that did not fill the last window.""",
    wrong_fixes=(
        "Removing `zero_grad` altogether. Old gradients are then applied again: move it instead.",
    ),
    quiet_on="What a generator's loss leaves in the critic, gradients that your code or a "
    "module's hooks read before they are cleared, steps skipped on an overflow or a spike, a "
    "single warm-up pass, and a validation's passes if the run ends on them. Dropping one layer's "
    "gradient by hand while the rest is applied holds that layer still, and is at most a note.",
    check=check,
    needs=("order", "gradients", "calls"),
    consequence_of=("not-optimized",),
)
