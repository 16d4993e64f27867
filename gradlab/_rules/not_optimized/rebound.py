"""`w = w - lr * w.grad` computes the new weights, and leaves the parameter as it was."""

from gradlab._analysis.graph import params_among
from gradlab._rules import DescribedRun, Finding, related
from gradlab._rules.not_optimized.common import ENOUGH_PASSES
from gradlab._trace.events import Read


def rebound(run: DescribedRun) -> Finding | None:
    """The finding, if `.grad` is read again and again to subtract from an unchanged weight."""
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
