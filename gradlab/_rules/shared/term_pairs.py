"""What the notes that compare two loss terms have in common."""

from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._analysis.facts import Facts
from gradlab._analysis.memo import once
from gradlab._analysis.routes import distinct_passes, routes_of
from gradlab._analysis.shares import RunShares, Spread, attributed_steps, reasons_declined
from gradlab._analysis.terms import terms
from gradlab._rules.finding import NotChecked
from gradlab._support.wording import counted
from gradlab._trace.model import SiteId


def missing_attribution(run: Facts, rule: str) -> Iterator[NotChecked]:
    """Why the terms could not be compared, if there were several."""
    declined = reasons_declined(run.record)
    yield from (NotChecked(rule, f"attribution was declined: {reason}") for reason in declined)
    if not declined and not attributed_steps(run.record) and _several_losses(run):
        yield NotChecked(rule, "`--attribute` was not given")


def _several_losses(run: Facts) -> bool:
    passes = distinct_passes(run.record)
    several_terms = any(len(terms(run.record, backward)) > 1 for backward in passes)
    return several_terms or len({backward.site for backward in passes}) > 1


@wording
@once
def term_site(run: Facts, name: str) -> SiteId | None:
    reaches = routes_of(run.record).terms
    node = next((reach.nodes[0] for reach in reaches if reach.name == name), None)
    return run.backwards[0].site if node is None else run.record.nodes[node].site


def sampled(shares: RunShares, figure: Spread) -> str:
    """What a median was taken over."""
    steps = counted(shares.steps, "step")
    return steps if figure.samples == shares.steps else f"{steps}, from {figure.samples:,} of them"
