from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule
from gradlab._rules.shared.replayed import (
    RECURRENT,
    by,
    called,
    conditions,
    if_unclear,
    not_replayed,
)
from gradlab._trace.replays import Crossing, Replay, Samples

_TAKES_BATCH_FIRST = RECURRENT | {"multi_head_attention_forward"}
_NORMALIZING = ("softmax", "softmin", "norm")


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from not_replayed(run)
    findings = []
    for replay in run.record.replays:
        for samples in replay.samples:
            yield from if_unclear(samples.mixing, replay)
            if samples.axis is None:
                yield NotChecked("", "could not tell which predictions belong to which sample")
            elif crossing := culprit(samples, replay):
                findings.append(_finding(run, replay, samples, crossing))
            elif samples.mixing > replay.rounding and not _is_explained(samples):
                yield NotChecked("", "samples affect each other, at a call that was not found")
    yield from run.one_per_line(findings)


def _is_explained(samples: Samples) -> bool:
    return bool(samples.crossing or samples.statistic) or _rows_are_meant_to_meet(samples)


def _rows_are_meant_to_meet(samples: Samples) -> bool:
    """A graph's edges are an input. A critic or a contrastive loss has no label for each sample."""
    is_dealt_out = samples.crossing is not None and samples.crossing.kind == "reshape"
    return samples.links or not (samples.labelled or is_dealt_out)


def culprit(samples: Samples, replay: Replay) -> Crossing | None:
    """The call that mixes the samples, unless that is deliberate."""
    crossing, statistic = samples.crossing, samples.statistic
    if samples.mixing <= replay.rounding:
        return samples.moved
    if _rows_are_meant_to_meet(samples):
        return None
    if crossing:
        is_meant = _is_deliberate(crossing) or _may_be_one_sequence(samples, crossing)
        return None if is_meant else crossing
    are_samples = samples.known or _long_axes(samples.shape) > 1
    is_suspect = statistic and statistic.in_model and not samples.averaged
    return statistic if is_suspect and are_samples else None


def _is_deliberate(crossing: Crossing) -> bool:
    """The code says who meets whom, or keeps a running state, or compares samples in the loss."""
    compares = not crossing.in_model and not _normalizes(crossing) and crossing.kind != "reshape"
    return crossing.kind in ("index", "groups", "state") or compares


def _may_be_one_sequence(samples: Samples, crossing: Crossing) -> bool:
    """Nothing shows that the rows are samples, and not the words of a sentence with no batch."""
    if samples.known or crossing.kind == "reshape":
        return False
    if _normalizes(crossing) and crossing.given.count(samples.count) == 1:
        return _long_axes(crossing.given) < 2
    rows_are_sequences = _long_axes(samples.shape) + samples.tokens > 2
    return not rows_are_sequences or _long_axes(crossing.given) < 3


def _may_be_a_ranking(crossing: Crossing) -> bool:
    """A listwise loss normalizes one score for each sample."""
    return not crossing.in_model and _normalizes(crossing) and _long_axes(crossing.given) == 1


def _normalizes(crossing: Crossing) -> bool:
    return any(part in crossing.call for part in _NORMALIZING)


def _long_axes(shape: tuple[int, ...]) -> int:
    return len(shape) - shape.count(1)


def _finding(run: DescribedRun, replay: Replay, samples: Samples, crossing: Crossing) -> Finding:
    site, call = crossing.site, f"`{crossing.call}`"
    label = "the samples meet here"
    advice = f"check which axis {call} works along: its operand has the shape {crossing.given}"
    if crossing.kind == "reshape":
        label = "deals each sample's values out among the others"
        advice = (
            f"{call} keeps the order in memory, so it cannot turn {crossing.given} into"
            f" {crossing.result} by moving axes: use `transpose` or `permute`"
        )
    elif crossing is samples.moved:
        label = "the samples come out in another order than their labels"
        advice = "undo a sort with `order.argsort()`, or put the labels in the same order"
    elif crossing.call in _TAKES_BATCH_FIRST:
        advice = (
            f"the layer reads the samples of {crossing.given} as a sequence: make its"
            " `batch_first` say whether they come first"
        )
        if crossing.built is not None:
            site, label = crossing.built, "takes the axis of the samples for time"
    is_certain = crossing is samples.crossing and not _may_be_a_ranking(crossing)
    return Finding(
        severity="warning" if is_certain else "note",
        message="one sample's prediction depends on the other samples in its batch",
        help=advice,
        site=site,
        label=label,
        related=run.other_lines(site, (crossing.site, "the samples meet here")),
        evidence=(_experiment(samples), *conditions(replay)),
        step=replay.step,
    )


def _experiment(samples: Samples) -> str:
    where = f"{called(samples.input)} has {samples.count} samples on axis {samples.axis}; "
    if samples.moved:
        return f"{where}changing some of them changes the predictions beside the others' labels"
    effect, other = max(
        zip(samples.first[1:], range(1, samples.count), strict=False), default=(0, 0)
    )
    if effect:
        return f"{where}changing sample 0 changes the prediction for sample {other} {by(effect)}"
    if samples.rest and samples.rest[0]:
        return f"{where}changing the others changes sample 0's prediction {by(samples.rest[0])}"
    return f"{where}sample 0 and the others each change one prediction {by(samples.mixing)}"


RULE = Rule(
    name="batch-mixing",
    summary="one sample's prediction depends on another sample's input",
    severity="warning",
    cause="""\
A layer works along the wrong axis: an LSTM or attention without `batch_first`, a softmax over \
`dim=0`, or a `view` where a `transpose` was meant. The shapes fit and the gradients flow, but \
each prediction is made from its neighbours in the batch. The model learns badly, and gives \
another answer when a sample comes alone.

gradlab replays one forward pass with sample 0 changed, and again with all the others changed. No \
prediction may follow both.""",
    wrong_fixes=(
        "A batch size of 1. It hides the fault, and the layer still does not see the sequence.",
        "Turning shuffling off. The model may then learn to rely on its neighbours.",
    ),
    quiet_on="Batch norm and the routing of experts, which the replay holds as they were; mixup "
    "before the model; graphs, where an index or a table says who meets whom; rows that the model "
    "splits into groups; what passes through a buffer; losses that compare samples or have no "
    "labels; rows that may be one sequence without a batch. These are notes: a hand-written "
    "statistic over the batch that feeds no running average, a softmax over one score for each "
    "sample, and rows that come out in another order than their labels. Attention that is meant to "
    "run across the samples looks like the fault, and needs an ignore comment.",
    check=check,
    needs=("replays",),
    consequence_of=("loss-broadcast", "wrong-loss-input"),
)
