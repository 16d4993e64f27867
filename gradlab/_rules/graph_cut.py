import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from gradlab._analysis.graph import cuts_of, describe
from gradlab._analysis.routes import distinct_passes
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._rules.shared.blocked_terms import PASSES_EXAMINED, blocked_finding, blocked_terms
from gradlab._rules.shared.cut_recurrences import cut_recurrences
from gradlab._rules.shared.cuts import describe_cut
from gradlab._rules.shared.dead_terms import DeadTerm, dead_terms
from gradlab._rules.shared.lost_gradients import LostGradient, lost_gradients
from gradlab._rules.shared.missing_gradients import Crash, crashes_behind_cuts
from gradlab._rules.shared.wrong_calls import WrongCalls
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId, SiteId

_NO_GRAPH_ERROR = "does not require grad"


@dataclass
class _Fault:
    """The harm done by the cuts on one line."""

    cut: NodeId
    backward: Backward
    term: DeadTerm | None = None
    starved: set[ParamId] = field(default_factory=set)
    since: int | None = None  # if they had gradients until then
    may_be_meant: bool = False  # as the end of a warm-up, or a later phase of a schedule


def check(run: DescribedRun) -> Iterator[Finding]:
    faults: dict[object, _Fault] = {}
    crash = next((b for b in run.backwards if _NO_GRAPH_ERROR in (b.error or "")), None)
    frozen = set() if crash is None else _frozen_since_last_pass(run, crash)
    # In a frozen critic's loss, the cut that keeps the generator out is as it should be.
    excused = {turn.backward.id for turn in run.frozen_turns}
    passes = [
        backward
        for backward in distinct_passes(run.record, each=PASSES_EXAMINED)
        if backward.id not in excused and not (frozen and backward is crash)
    ]

    dead, losses = [*_lasting_dead_terms(run, passes)], [*lost_gradients(run)]
    crashes, blocked_ones = [*crashes_behind_cuts(run)], blocked_terms(run, by="cut")
    harmful = [cut for term in dead for cut in term.cuts] + [term.stop for term in blocked_ones]
    lacking = run.starved.union(*(lost.params for lost in losses), *(c.params for c in crashes))
    calls = WrongCalls(run, passes, harmful, lacking)

    def line_of(cut: NodeId) -> object:
        return run.line(calls.site_of(cut))

    def fault_at(cut: NodeId, backward: Backward) -> _Fault:
        return faults.setdefault(line_of(cut), _Fault(cut, backward))

    unexplained = set(run.starved)
    for term in dead:
        fault = fault_at(term.cuts[0], term.backward)
        fault.term = fault.term or term
        fault.starved |= run.starved.intersection(term.params)
        unexplained.difference_update(term.params)
    for backward in _nearest_their_step(run, passes, unexplained):
        if not unexplained:
            break
        blocked = cuts_of(run.record, backward)
        for param in unexplained & blocked.keys():
            fault_at(blocked[param], backward).starved.add(param)
        unexplained -= blocked.keys()
    for lost in losses:
        if lost.cut is not None:
            fault = fault_at(lost.cut, lost.traced)
            fault.starved |= lost.params
            fault.since, fault.may_be_meant = lost.first.step, lost.early or lost.scheduled
        else:
            yield _unlocated(run, lost)
    lines = set(faults)
    found: list[tuple[NodeId, Finding]] = []
    for missed in crashes:
        lines.add(line := line_of(missed.cut))
        faults.pop(line, None)
        found.append((missed.cut, _crashed(run, missed)))
    found += [(fault.cut, _finding(run, fault, calls)) for fault in faults.values()]
    for blocked_term in blocked_ones:
        if (line := line_of(blocked_term.stop)) not in lines:
            lines.add(line)
            words = describe_cut(run.record, run.record.nodes[blocked_term.stop])
            found.append((blocked_term.stop, blocked_finding(run, blocked_term, *words)))
    yield from (_at_the_call(run, finding, calls.site_of(cut)) for cut, finding in found)
    yield from (note for cut, note in cut_recurrences(run, passes) if line_of(cut) not in lines)

    if crash is not None and frozen:
        yield _left_frozen(run, crash, frozen)
    elif crash is not None and not any(f.backward.error for f in faults.values()):
        yield _nothing_trainable(run, crash)


def _at_the_call(run: DescribedRun, finding: Finding, call: SiteId | None) -> Finding:
    """Move the mark from a helper that is right to its wrong call."""
    if call == finding.site:
        return finding
    others = run.other_lines(call, *((place.site, place.label) for place in finding.related))
    return structs.replace(
        finding,
        site=call,
        label="this call cuts the graph",
        related=(*related((finding.site, finding.label)), *others),
        help="change this call, and leave the helper if another call needs its cut, which does no"
        " harm there",
    )


def _frozen_since_last_pass(run: DescribedRun, crash: Backward) -> set[ParamId]:
    """What this loss used to train, and other losses have since passed through without training."""
    earlier = [b for b in run.backwards if b.site == crash.site and b.id < crash.id]
    if not earlier:
        return set()
    between = (b for b in run.backwards if earlier[-1].id < b.id < crash.id)
    frozen = {p for b in between for p in run.frozen_in(b)}.intersection(earlier[-1].reached)
    # Any that lie behind a cut require grad again.
    return frozen.difference(run.shaping(crash))


def _lasting_dead_terms(run: DescribedRun, passes: list[Backward]) -> Iterator[DeadTerm]:
    """The dead terms that outlast the first step and vary: a fixed number is a true constant."""
    sightings = defaultdict(list)
    for backward in passes:
        for term in dead_terms(run, backward):
            sightings[backward.site, run.record.nodes[term.cuts[0]].site].append(term)
    for terms in sightings.values():
        steps = {term.backward.step for term in terms}
        values = {run.record.nodes[term.node].value for term in terms}
        missed_later = len(terms) < PASSES_EXAMINED and any(b.step > 0 for b in passes)
        only_at_start = steps == {0} and missed_later
        constant = len(steps) > 1 and len(values) == 1 and None not in values
        guessed = run.record.nodes[terms[0].cuts[0]].op in ("item", "numpy")
        if terms[0].whole or not (only_at_start or (constant and guessed)):
            # A layer that is used again and again runs the same line for other parameters.
            behind = (term.params for term in terms if term.backward is terms[0].backward)
            yield replace(terms[0], params=functools.reduce(operator.or_, behind))


def _nearest_their_step(
    run: DescribedRun, passes: list[Backward], params: set[ParamId]
) -> list[Backward]:
    """First the losses that the parameters' own optimizer steps on; others cut them on purpose."""

    def feeds_other_optimizer(backward: Backward) -> bool:
        step = run.next_update(backward.id)
        return step is None or params.isdisjoint(step.params)

    return sorted(passes, key=feeds_other_optimizer)


def _finding(run: DescribedRun, fault: _Fault, calls: WrongCalls) -> Finding:
    record, term, backward = run.record, fault.term, fault.backward
    cut = record.nodes[fault.cut]
    label, advice = describe_cut(record, cut)
    loss = run.loss(backward)
    places = [
        (backward.site, "raises: there is no graph" if backward.error else "stops at the cut")
    ]
    evidence = []
    params = fault.starved.union(term.params) if term and term.whole else fault.starved
    if term is not None and term.whole:
        message = f"{loss} is cut off from {run.names(term.params)}, so it trains nothing"
        if not backward.error:
            forced = record.nodes[term.node].site
            places.insert(0, (forced, "requiring grad here hides the error, and mends nothing"))
            evidence.append("`requires_grad` is forced on afterwards, so backward does not raise")
    elif term is not None:
        source = record.nodes[cut.inputs[0]] if cut.inputs else cut
        named = record.nodes[term.node].name
        if named is None and cut.site is not None and cut.op == "item":
            named = record.sites[cut.site].target
        if named is None and source.shape == () and cut.op != "grad":
            named = source.name
        message = f"`{named or describe(record, term.node)}` changes {loss} but trains nothing"
        evidence.append(f"it depends on {run.names(term.params)}, but only through the cut")
    else:
        verb = "stops learning" if fault.may_be_meant else "cannot learn"
        message = f"{run.names(params)} {verb}: the path to {loss} is cut"
        if cut.op in ("detach", "data"):
            advice += f"; to keep {run.names(params)} frozen instead, use `requires_grad_(False)`"
    if term is not None:
        places += [(calls.site_of(other), "also cut here") for other in term.cuts[1:3]]
    if fault.since is not None:
        evidence.append(f"{run.counted(fault.starved)} had gradients until step {fault.since}")
    elif fault.starved:
        when = run.steps_phrase(step.step for step in run.updates)
        held = run.without_gradient(fault.starved)
        evidence.append(f"`.grad` of {run.counted(fault.starved)} is {held} {when}")
    frozen_on_purpose = term is None and (fault.may_be_meant or run.in_eval(params))
    return Finding(
        severity="error" if backward.error else "note" if frozen_on_purpose else "warning",
        message=message,
        help=advice,
        site=cut.site,
        label=label,
        related=run.other_lines(cut.site, *places),
        params=tuple(sorted(params)),
        evidence=tuple(evidence),
        step=backward.step if fault.since is None else fault.since,
    )


def _crashed(run: DescribedRun, crash: Crash) -> Finding:
    cut, names = run.record.nodes[crash.cut], run.names(crash.params)
    label, advice = describe_cut(run.record, cut)
    return Finding(
        severity="error",
        message=f"{names} has no gradient: the path to {run.loss(crash.backward)} is cut",
        help=advice,
        site=cut.site,
        label=label,
        related=related((crash.site, "needs that gradient, and raises")),
        params=tuple(sorted(crash.params)),
        step=crash.backward.step,
    )


def _unlocated(run: DescribedRun, lost: LostGradient) -> Finding:
    first = lost.first
    return Finding(
        message=f"{run.loss(first)} is cut off from {run.names(lost.params)} in step {first.step}",
        help=run.rerun_advice(first.step),
        site=first.site,
        label="this step was not traced in full",
        params=tuple(sorted(lost.params)),
        evidence=(
            f"{run.counted(lost.params)} had always had a gradient, and got none when the"
            " forward pass left more of its graph unused than before",
        ),
        step=first.step,
    )


def _left_frozen(run: DescribedRun, crash: Backward, params: set[ParamId]) -> Finding:
    names = run.names(params)
    return Finding(
        severity="error",
        message=f"{run.loss(crash)} has no graph: {names} is still frozen",
        help=f"call `requires_grad_(True)` on {names} before it computes this loss",
        site=crash.site,
        label="raises here",
        params=tuple(sorted(params)),
        evidence=(f"this loss trained {run.counted(params)}, until it was frozen for another",),
        step=crash.step,
    )


def _nothing_trainable(run: DescribedRun, crash: Backward) -> Finding:
    if not crash.traced:
        return Finding(
            severity="error",
            message=f"{run.loss(crash)} has no graph in step {crash.step}",
            help=run.rerun_advice(crash.step),
            site=crash.site,
            label="raises here",
            step=crash.step,
        )
    params = [key for key, info in run.record.params.items() if not info.transient]
    frozen = [param for param in params if not run.record.params[param].trainable]
    made = run.record.nodes[crash.roots[0]].site if crash.roots else None
    freezer, last = run.last_freeze(run.frozen_in(crash) or set(frozen))
    raises = None if freezer is None else crash.site
    evidence = [f"frozen: {run.counted(frozen)}"] if frozen else []
    if last and len(last) < len(frozen):
        evidence.append(f"the last to be frozen: {run.counted(last)}")
    return Finding(
        severity="error",
        message=f"{run.loss(crash)} has no graph: nothing that requires grad went into it",
        help="call `requires_grad_(True)` on the parameters that should learn, and compute the loss"
        " from their output",
        site=crash.site if freezer is None else freezer,
        label="raises here" if freezer is None else "freezes the last trainable parameters",
        related=related((made, "computed here"), (raises, "raises here")),
        evidence=tuple(evidence),
        step=crash.step,
    )


RULE = Rule(
    name="graph-cut",
    summary="a loss term trains nothing, or trainable parameters are cut off from the loss",
    severity="warning",
    cause="""\
Gradient travels only along the graph. `detach`, `.item()`, `.data`, `no_grad`, NumPy, a tensor or \
Parameter constructor and any integer result pass the value on and leave the graph behind. The \
loss still changes, so the logs look right, while nothing behind the cut learns from it.

Some calls cut without being asked to: a distribution's `sample()`, `autograd.grad` without \
`create_graph`, `dist.all_gather` and `copy.deepcopy`. Each term is judged by itself, so such a \
cut is reported even while another term still trains what lies behind it.

If the whole loss is cut, backward raises "does not require grad". If only a term or a branch is, \
nothing raises, unless your code goes on to use the `.grad` that is None.""",
    wrong_fixes=(
        "`loss.requires_grad = True`, or `Variable(loss, requires_grad=True)`. That starts a new, "
        "empty graph: the error goes, and no parameter gets a gradient.",
        "Raising the weight of the dead term. Any multiple of no gradient is none.",
    ),
    quiet_on="Cuts that do no harm: logging, targets, baselines, straight-through estimators, a "
    "sample whose `log_prob` is weighted by its result, and a `detach` or `no_grad` in a term that "
    "still trains something, before parameters that another term trains. Only notes: a cut-off "
    "module in eval mode, a cut that starts in the first 20 steps, a `detach` or `no_grad` that "
    "starts later and stays while the loss trains the rest, a discrete choice on the way to "
    "a layer, a recurrent state that is cut at every time step, and an inner update with no "
    "graph. A value that leaves torch by `.item()` or "
    "`.numpy()` is followed through variables, containers, arguments and results, in source order. "
    "Once changed by arithmetic, it is lost if it comes back in a later iteration or through a "
    "function's side effects. A variable that only some branches rebind may still hold it, and a "
    "container counts as a whole, except for entries stored under a literal key.",
    check=check,
    needs=("order", "calls", "gradients"),
    consequence_of=("graph-freed", "ddp-unused-parameter", "not-optimized"),
)
