from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._rules.shared.described_run import batch_lines
from gradlab._support.wording import listing
from gradlab._trace.events import Backward
from gradlab._trace.progress import Spike


def check(run: DescribedRun) -> Iterator[Finding]:
    spikes = [(backward, backward.spike) for backward in run.backwards if backward.spike]
    if spikes:
        yield _finding(run, spikes)


@wording
def _finding(run: DescribedRun, spikes: list[tuple[Backward, Spike]]) -> Finding:
    (backward, spike), record = spikes[0], run.record
    name, factor = run.loss_label(backward.site)
    subject = f"`{name}`"
    if spike.of == "gradient":
        subject, factor = f"the gradient norm of {subject}", 1.0
    low, high = sorted((spike.low * factor, spike.high * factor))
    evidence = [f"it was between {low:.3g} and {high:.3g} in the {spike.passes} passes before"]
    evidence += batch_lines(backward)
    if later := sorted({other.step for other, _ in spikes} - {backward.step}):
        noun = "steps" if len(later) > 1 else "step"
        evidence.append(f"it happens again, at least in {noun} {listing([*map(str, later)])}")
    if any(batch.outlier for batch in backward.batches):
        advice = "look at that row's data"
    else:
        advice = "look at this batch; if it is sound, lower the learning rate or clip the gradient"
    if not record.dumps:
        advice += ". `gradlab check --dump DIR` saves the batch and the weights of this step"
    loaders = (record.loaders.get(b.loader) for b in backward.batches if b.loader is not None)
    return Finding(
        severity="note",
        message=f"{subject} leaps to {spike.value * factor:.3g} in step {backward.step}",
        help=advice,
        site=backward.site,
        related=related(*((loader.iterated, "gave the batch") for loader in loaders if loader)),
        params=backward.reached,
        evidence=tuple(evidence),
        step=backward.step,
    )


RULE = Rule(
    name="loss-spike",
    summary="a loss or its gradient leaps far out of its recent range",
    severity="note",
    cause="""\
One bad sample, such as a placeholder for a missing target, gives a gradient thousands of times \
the usual. Adam remembers its square and takes tiny steps for a long time afterwards; SGD throws \
the weights far off. With sound data, a spike means that the learning rate is near its limit.

The note names the first such step, the samples that a DataLoader gave it, and the row that stands \
out. `gradlab check --dump DIR` saves the step, so that you can run it again alone.""",
    wrong_fixes=("Another seed. The sample comes back in another step.",),
    quiet_on="Losses that always swing widely, as in GANs and reinforcement learning; swings that "
    "are small beside the loss at the start; the first 20 passes; and overflows that a GradScaler "
    "skips.",
    check=check,
    needs=("spikes", "batches"),
    consequence_of=("stale-gradient", "scaler-misuse", "lr-schedule"),
)
