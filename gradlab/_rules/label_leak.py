from collections.abc import Iterator

from gradlab._analysis.dependence import is_causal, of_the_past, of_the_target
from gradlab._analysis.evidence import declared
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule
from gradlab._rules.shared.replayed import (
    ATTENTION,
    RECURRENT,
    by,
    called,
    conditions,
    if_unclear,
    line_to_change,
    not_replayed,
)
from gradlab._trace.model import SiteId
from gradlab._trace.replays import Crossing, Positions, Replay


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from not_replayed(run)
    findings = []
    for replay in run.record.replays:
        for positions in replay.positions:
            if leaks(positions, replay):
                describe = _sees_target if _holds_the_answer(positions) else _not_shifted
                findings.append(describe(run, replay, positions))
            elif _must_not_be_seen(positions, replay):
                yield from if_unclear(of_the_target(positions).effect, replay)
    yield from run.one_per_line(findings)


def leaks(positions: Positions, replay: Replay) -> bool:
    is_seen = of_the_target(positions).effect > replay.rounding
    return is_seen and _must_not_be_seen(positions, replay)


def _must_not_be_seen(positions: Positions, replay: Replay) -> bool:
    if positions.unscored or _is_the_source_of_a_copy_task(positions, replay):
        return False
    return _holds_the_answer(positions) or _is_asked_for_its_own_token(positions, replay)


def _is_the_source_of_a_copy_task(positions: Positions, replay: Replay) -> bool:
    """A decoder's input holds the same targets, and that one is properly masked."""
    others = (p for p in replay.positions if p is not positions and p.loss == positions.loss)
    return any(other.shift and is_causal(other, replay) for other in others)


def _holds_the_answer(positions: Positions) -> bool:
    """As a table's column, or at a sequence's end. Its start is asked for to test memory."""
    (length, targets), shift = positions.lengths, positions.shift
    if targets == 1 and not (positions.tokens or positions.has_features or positions.cut_out):
        return length > 1
    if _precedes_placeholders(positions):
        return True
    is_rebuilt = shift + targets == length and targets > length / 2
    return shift > 0 and shift + targets >= length and not (is_rebuilt and not positions.tokens)


def _precedes_placeholders(positions: Positions) -> bool:
    """A forecast's decoder is given known values, and then zeros for those that it predicts."""
    is_series = positions.lengths[1] > 1 and not positions.tokens
    return is_series and positions.shift > 0 and positions.blank >= positions.lengths[1]


def _is_asked_for_its_own_token(positions: Positions, replay: Replay) -> bool:
    """An autoencoder looks both ways or at one position, and a tagger changes some tokens."""
    looks_back = of_the_past(positions).effect > replay.rounding
    is_copy = positions.tokens and not positions.shift and positions.matching == 1
    return is_copy and looks_back and is_causal(positions, replay)


def _target_site(run: DescribedRun, positions: Positions) -> SiteId | None:
    """Where the targets are made, unless a loader made the inputs in the same place."""
    made = positions.target_made
    return positions.loss if made is None or made == positions.input_made else made


def _not_shifted(run: DescribedRun, replay: Replay, positions: Positions) -> Finding:
    seen, site = of_the_target(positions), _target_site(run, positions)
    return Finding(
        message="a causal model is asked for the very token that it was just given",
        help="shift the targets by one position: the inputs are `tokens[:, :-1]`, and the targets"
        " `tokens[:, 1:]`",
        site=site,
        label="the targets equal the inputs",
        related=run.other_lines(site, (positions.loss, "compared with the predictions here")),
        evidence=(
            f"each target equals {called(positions.input)} at its own position",
            f"changing token {seen.changed} changes the prediction at position {seen.row}, whose"
            f" target it is, {by(seen.effect)}, and none before it",
            *conditions(replay),
        ),
        step=replay.step,
    )


def _sees_target(run: DescribedRun, replay: Replay, positions: Positions) -> Finding:
    seen, crossing, source = of_the_target(positions), positions.crossing, called(positions.input)
    is_one = positions.lengths[1] == 1
    noun = "token" if positions.tokens else "position"
    noun = "column" if is_one and not (positions.tokens or positions.has_features) else noun
    whose = "" if is_one else f" at position {seen.row}"
    site, label = _target_site(run, positions), "the target is also among the inputs"
    advice = f"leave the target out of {source}, or take it from after the input's end"
    if noun == "column":
        advice = f"leave column {seen.changed} out of {source}"
    places = [(positions.input_made, "the input is made here")] * (site != positions.loss)
    places.append((positions.loss, "compared with the prediction here"))
    overlap, targets = positions.lengths[0] - positions.shift, positions.lengths[1]
    overlaps_little = overlap <= positions.lengths[0] / 2 and not overlap == targets - 1 > 1
    if _precedes_placeholders(positions) and positions.input_made is not None:
        site, label = positions.input_made, "this input holds the targets"
    elif crossing is not None and not overlaps_little:
        site, label, advice = _way_through(run, crossing)
        places = [(crossing.mask_used, "the mask is applied here")]
        places.append((crossing.site, "a position first sees a later one here"))
    is_flat = not (positions.tokens or positions.has_features)
    is_a_condition = is_flat and _trains_a_generator(run, replay)
    if is_a_condition:
        advice += "; keep it if it is the condition that a generator is to obey"
    return Finding(
        severity="note" if is_a_condition else "warning",
        message="a prediction can see its own target",
        help=advice,
        site=site,
        label=label,
        related=run.other_lines(site, *places),
        evidence=(
            f"changing {noun} {seen.changed} of {source} changes the prediction{whose}, whose"
            f" target it is, {by(seen.effect)}",
            *conditions(replay),
        ),
        step=replay.step,
    )


@declared(None)  # without the graph, the finding stays a warning
def _trains_a_generator(run: DescribedRun, replay: Replay) -> bool:
    """Whether some pass trains the same weights, through a critic that it does not train."""
    passes = (b for b in run.backwards if b.site == replay.site)
    trained = {param for backward in passes for param in run.trained_by[backward.id]}
    return any(
        not run.stepped.intersection(backward.reached) <= run.trained_by[backward.id]
        for backward in run.backwards
        if not trained.isdisjoint(run.trained_by[backward.id])
    )


def _way_through(run: DescribedRun, crossing: Crossing) -> tuple[SiteId | None, str, str]:
    """The line to change, its label, and the advice."""
    call = f"`{crossing.call}`"
    if crossing.kind == "reshape":
        advice = (
            f"{call} keeps the order in memory, so it cannot turn {crossing.given} into"
            f" {crossing.result} by moving axes: split or merge axes, and `transpose` them"
        )
        return crossing.site, "deals each position's values out among the others", advice
    if crossing.mask_is_open:
        advice = "hide every later position: `triu(1)` marks those, and `tril(0)` the visible ones"
        site = crossing.mask_used if crossing.mask is None else crossing.mask
        return site, "this mask does not hide the next position", advice
    if crossing.mask_used is not None:
        advice = "check which value of the mask hides, and that hidden scores become `-inf`"
        site = crossing.mask_used if crossing.mask_given is None else crossing.mask_given
        return site, "the mask does not keep later positions out", advice
    label = "a position sees later ones here"
    if crossing.call in ATTENTION:
        advice = "give it a causal mask, and normalize over the keys"
        return line_to_change(run, crossing), label, advice
    if crossing.built is not None and (crossing.call in RECURRENT or "conv" in crossing.call):
        advice = "make it look back only: one direction, and any padding on the left"
        return crossing.built, "this layer also looks ahead", advice
    if crossing.call in ("__getitem__", "narrow"):
        return crossing.site, "moves later positions forward", "cut at the end, not at the start"
    return crossing.site, label, f"keep {call} from working across positions"


RULE = Rule(
    name="label-leak",
    summary="a prediction can see its own target",
    severity="warning",
    cause="""\
The answer is among the inputs, and the model has a path to it: a causal mask that is missing or \
off by one, a `view` that scrambles positions, labels that were not shifted, a window that holds \
the value to forecast, or the target's column among the features. The loss falls quickly, because \
the model learns to copy. It fails once the answer is no longer there.

gradlab looks for the targets' values in the inputs, changes them there, and replays the pass to \
see which predictions follow.""",
    wrong_fixes=(
        "More dropout or a smaller model. Copying is the easiest thing that it can learn.",
        "Trusting the validation loss. It has the same leak.",
    ),
    quiet_on="Autoencoders, masked tokens, and tasks that copy, reverse or sort a sequence; what "
    "passes through a VAE's latents, or through an earlier prediction of the same targets; a "
    "model that looks ahead at inputs which are not its targets; positions that the loss leaves "
    "out; a toy task, whose script "
    "slices a column other than the last from the whole input. It needs the target to equal an "
    "input, in enough places to rule out chance, so a rescaled copy or a proxy is not found. "
    "A generator that a critic judges, and that is scored on its own condition, draws only a note.",
    check=check,
    needs=("replays",),
    consequence_of=("batch-mixing",),
)
