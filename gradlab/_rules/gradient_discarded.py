from collections import Counter, defaultdict
from collections.abc import Iterator

from gradlab._analysis.graph import upstream
from gradlab._analysis.ledger import Discard
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.between_step_passes import is_evaluation
from gradlab._support.wording import counted
from gradlab._trace.events import Backward
from gradlab._trace.model import ParamId, SiteId


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    if not run.updates:
        yield NotChecked(RULE.name, "no optimizer stepped")
    ledger = run.ledger
    never_applied = run.stepped - {use.param for use in ledger.applications}
    for_frozen = {turn.backward.id for turn in run.frozen_turns}
    groups: dict[object, list[tuple[Discard, set[ParamId]]]] = defaultdict(list)
    for discard in ledger.discards:
        backward = discard.backward
        finite = all(stats is None or stats.finite for stats in backward.grads.values())
        if backward.error or not finite or backward.id in ledger.consumed:
            continue
        if backward.id in for_frozen or _fed_nothing(run, backward):
            continue
        # A loss that some optimizer applied may leave by-products in another's parameters.
        lost = never_applied if ledger.applied_by[backward.id] else run.stepped
        if params := lost.intersection(discard.params):
            groups[run.line(discard.clear.site)].append((discard, params))
    reported: set[int] = set()
    for group in groups.values():
        harmful = _harmful(run, group, never_applied)
        passes = {discard.backward.id for discard, _ in harmful}
        if not passes <= reported:
            reported |= passes
            yield _finding(run, harmful)


def _fed_nothing(run: DescribedRun, backward: Backward) -> bool:
    """Whether its own step found nothing at all, for a reason that is another rule's to report."""
    step = run.next_update(backward.id)
    if step is None or step.id in run.ledger.fed:
        return False
    left_out = (p for p in set(backward.reached) - run.stepped if not run.record.params[p].plain)
    misses_it = set(step.params).isdisjoint(backward.reached) and any(True for _ in left_out)
    return misses_it or bool(run.starved and run.starved.issuperset(step.params))


def _harmful(
    run: DescribedRun, group: list[tuple[Discard, set[ParamId]]], never_applied: set[ParamId]
) -> list[tuple[Discard, set[ParamId]]]:
    ledger = run.ledger
    ran = Counter(backward.site for backward in run.backwards)
    lost = Counter(discard.backward.site for discard, _ in group)
    traced = {backward.site for backward in run.backwards if backward.traced}
    consuming = {b.site for b in run.backwards if b.traced and b.id in ledger.consumed}
    measuring = {b.site for b in run.backwards if b.id in ledger.measured}
    inspected = ledger.measured | ledger.clipped
    trains = {backward.site for backward in run.backwards if ledger.applied_by[backward.id]}

    evaluating = _evaluations(run, trains)
    # Only a traced step tells a `.grad` that was replaced from one that was adjusted and applied.
    applied = {b.site for b in run.backwards if b.traced and ledger.applied_by[b.id]}
    only_for_hooks = {site for site in lost.keys() - applied if _feeds_hooks(run, site)}

    def harmful(discard: Discard, params: set[ParamId]) -> bool:
        backward, site = discard.backward, discard.backward.site
        if params <= never_applied:
            return True
        if site in evaluating or site in only_for_hooks:
            return False
        if site not in traced:
            return False  # the user's code may have read it unseen
        if not backward.traced and site in consuming:
            return False
        if backward.id in inspected or (not backward.traced and site in measuring):
            # Looking and then skipping now and again is a guard against spikes.
            return site in trains and lost[site] > 1 and 2 * lost[site] >= ran[site]
        # A single pass before training starts is a warm-up.
        return lost[site] > 1 or (site in trains and backward.step > 0)

    return [pair for pair in group if harmful(*pair)]


def _feeds_hooks(run: DescribedRun, site: SiteId | None) -> bool:
    """Whether a module's backward hook sees these passes, as when it scores units for pruning."""
    roots = next((b.roots for b in run.backwards if b.site == site and b.roots), ())
    nodes = (run.record.nodes[key] for key in upstream(run.record, roots))
    return any(node.hooked or node.op.startswith("BackwardHook") for node in nodes)


def _evaluations(run: DescribedRun, trains: set[SiteId | None]) -> set[SiteId | None]:
    """The backward call of a validation, if there is one: clearing up after it is right."""
    last = run.backwards[-1]
    own = next((b for b in reversed(run.backwards) if b.site in trains), None)
    if own is None or last.site in trains or not is_evaluation(run, last, own):
        return set()
    steps = {backward.step for backward in run.backwards if backward.site == last.site}
    return {last.site} if 2 * len(steps) <= len({step.step for step in run.updates}) else set()


def _finding(run: DescribedRun, group: list[tuple[Discard, set[ParamId]]]) -> Finding:
    first = group[0][0]
    params = sorted(set().union(*(params for _, params in group)))
    ran = sum(backward.site == first.backward.site for backward in run.backwards)
    lost = len({d.backward.id for d, _ in group if d.backward.site == first.backward.site})
    step = next((s for s in run.updates if s.id > first.clear.id and params[0] in s.params), None)
    passes = counted(ran, "recorded backward pass" if run.thinned else "backward pass")
    return Finding(
        message=f"the gradient of {run.loss(first.backward)} is cleared before a step uses it",
        help="keep the order backward, step, zero_grad: move this call after the step, or the step"
        " ahead of this call",
        site=first.backward.site if first.clear.site is None else first.clear.site,
        label="throws it away",
        related=related(
            (first.backward.site, "computes it"), (step.site if step else None, "never sees it")
        ),
        params=tuple(params),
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
    "single warm-up pass, and a validation's passes if the run ends on them.",
    check=check,
    needs=("order", "gradients"),
)
