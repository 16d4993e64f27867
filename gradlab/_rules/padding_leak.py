from collections.abc import Iterator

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
from gradlab._trace.replays import Crossing, Padding, Replay

_ADDING = ("sum", "conv", "matmul", "bmm", "einsum", "linear")


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from not_replayed(run)
    findings = []
    for replay in run.record.replays:
        for padding in replay.padding:
            yield from if_unclear(padding.effect, replay)
            if (crossing := padding.crossing) and not _adds_only_zeros(crossing):
                findings.append(_finding(run, replay, padding, crossing))
            elif padding.counted:
                yield NotChecked(
                    "", "a mean counts the padded positions, and was not tried without"
                )
            elif not crossing and padding.effect > replay.rounding:
                yield NotChecked("", "could not tell which predictions belong to the padding")
    yield from run.one_per_line(findings)


def _adds_only_zeros(crossing: Crossing) -> bool:
    """Other numbers there would count, but more or less of the real padding does not."""
    return crossing.on_zeros and any(part in crossing.call for part in _ADDING)


def _finding(run: DescribedRun, replay: Replay, padding: Padding, crossing: Crossing) -> Finding:
    source, is_attention = called(padding.input), crossing.call in ATTENTION
    message, label = "a prediction depends on the padding", "takes in the padded positions"
    changed = f"the {padding.count:,} padded positions among the {padding.positions:,} of {source}"
    advice = "leave them out with the mask, and divide a mean by the real length"
    site = line_to_change(run, crossing)
    places = [(crossing.site, "they first meet the others here")]
    if padding.kind == "document":
        message = "a prediction depends on another document that is packed into its row"
        label, changed = "looks into the earlier document", f"the first documents in {source}"
        advice = "mask the pairs of positions that lie in different documents"
    elif is_attention and padding.misses is not None:
        site = padding.misses
        places.append((run.record.sites[site].caller, "called here"))
        label, advice = "this mask does not mark the padding", "compare with the padding's own id"
    elif is_attention:
        advice = "give it the mask of the padded keys, and check which value of that hides"
    elif crossing.call in RECURRENT:
        advice = "give it a `pack_padded_sequence`"
    return Finding(
        # With a mask at hand, attention was surely meant to use it.
        severity="warning" if is_attention and padding.masked else "note",
        message=message,
        help=advice,
        site=site,
        label=label,
        related=run.other_lines(site, *places),
        evidence=(
            f"changing {changed} changes a prediction that does not belong to them"
            f" {by(padding.effect)}",
            *conditions(replay),
        ),
        step=replay.step,
    )


RULE = Rule(
    name="padding-leak",
    summary="a prediction depends on padded positions",
    severity="warning",
    cause="""\
Padding fills a short sequence up to the longest in its batch. If attention, a mean or a recurrent \
layer takes it in, a sample's result depends on how long its neighbours are, and changes when it \
comes alone. The same holds for documents that are packed into one row and can see each other.

gradlab changes the padding where it meets the weights, leaves every mask as it was, and replays \
the pass.""",
    wrong_fixes=(
        "`padding_idx` alone. It zeroes the embedding, but a mean still counts those positions.",
        "`ignore_index` alone. It drops the padded targets, and not the padded inputs.",
    ),
    quiet_on="Predictions at the padded positions themselves; sums and convolutions over padding "
    "that is zero. It is a warning only where attention sees padding that a mask marks, and "
    "otherwise a note, as a model can learn to live with it. Padding is one value at the ends of "
    "the rows, which a mask marks or is rare elsewhere. Packed documents are told by positions "
    "that start again from zero.",
    check=check,
    needs=("replays",),
    consequence_of=("batch-mixing", "label-leak"),
)
