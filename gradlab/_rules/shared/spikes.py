"""How findings speak of a spike, and of the batch that a bad pass was given."""

from collections.abc import Iterator

from gradlab._rules.shared.described_run import DescribedRun
from gradlab._support.name_patterns import ranges
from gradlab._support.wording import listing
from gradlab._trace.events import Backward

_SAMPLES = 16


def batch_lines(backward: Backward) -> Iterator[str]:
    for batch in backward.batches:
        if (odd := batch.outlier) is not None:
            known = 0 <= odd.row < len(batch.samples)
            row = f"sample {batch.samples[odd.row]} (row {odd.row})" if known else f"row {odd.row}"
            others = "" if odd.others is None else f"; a typical row reaches {odd.others:.3g}"
            yield f"{row} has {odd.value:.6g} in `{odd.tensor}`{others}"
        if batch.samples:
            spans = [span.strip("[]") for span in ranges([*map(str, batch.samples)])]
            yield f"the batch has the dataset's samples {listing(spans, _SAMPLES)}"


def earlier_spikes(run: DescribedRun, backward: Backward) -> Iterator[str]:
    spikes = [(b, b.spike) for b in run.backwards if b.spike and b.id < backward.id]
    if spikes:
        (first, spike), (last, _) = spikes[0], spikes[-1]
        again = f", and last in step {last.step}" if last.step != first.step else ""
        yield f"before that, the {spike.of} spiked in step {first.step}{again}"
