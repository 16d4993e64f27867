"""Pairs of loss terms that push the same parameters, for the notes that compare them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradlab._analysis.facts import Facts
from gradlab._analysis.memo import once
from gradlab._analysis.routes import distinct_passes, routes_of
from gradlab._analysis.shares import attributed_steps, reasons_declined
from gradlab._analysis.terms import terms
from gradlab._rules.finding import NotChecked
from gradlab._trace.model import ParamId, SiteId


@dataclass
class Samples:
    """How two terms' gradients compare on the parameters that they share, step by step."""

    params: set[ParamId] = field(default_factory=set)
    cosines: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)  # the first term's norm over the second's


@once
def term_pairs(run: Facts) -> dict[tuple[str, str], Samples]:
    pairs: dict[tuple[str, str], Samples] = defaultdict(Samples)
    for shares in attributed_steps(run.record):
        for first, second in itertools.combinations(shares.terms, 2):
            params = shares.reached_by_both(first, second)
            cosine = shares.cosine(first, second, params)
            if cosine is not None and cosine == cosine:
                samples = pairs[first, second]
                samples.params.update(params)
                samples.cosines.append(cosine)
                a, b = shares.norm(first, params), shares.norm(second, params)
                samples.ratios.append((a or 0) / (b or 1))
    return pairs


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


@once
def term_site(run: Facts, name: str) -> SiteId | None:
    reaches = routes_of(run.record).terms
    node = next((reach.nodes[0] for reach in reaches if reach.name == name), None)
    return run.backwards[0].site if node is None else run.record.nodes[node].site
