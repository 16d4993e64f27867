"""The loss weights that would give each term the same pull on the parameters that they share."""

import functools
import math
from collections import defaultdict
from typing import NamedTuple

from gradlab._analysis.routes import routes_of
from gradlab._analysis.shares import RunShares, Shares, Spread
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record

_ROUNDS = 30


class Suggestion(NamedTuple):
    """One term's pull, and the factor on its weight that would make that equal to the others'."""

    term: str
    norm: Spread
    share: Spread
    weight: float | None  # as it is now; None where it is not one fixed number
    factor: float

    @property
    def suggested(self) -> float | None:
        return None if self.weight is None else self.weight * self.factor


class Balance(NamedTuple):
    """Suggestions for the terms that all reach `params`. The first keeps its weight."""

    params: tuple[ParamId, ...]
    suggestions: list[Suggestion]
    left_out: list[str]  # they miss those parameters, or send them only zeros


def balance(record: Record, run: RunShares) -> Balance | None:
    """None unless two terms push one parameter in the same step."""
    groups: dict[frozenset[str], list[ParamId]] = defaultdict(list)
    for param, reaching in sorted(run.reach.items()):
        groups[frozenset(reaching)].append(param)
    # Where the most terms meet: only there is each term's norm over the same elements.
    for params in (groups[key] for key in sorted(groups, key=len, reverse=True)):
        norms = {term: run.norm(term, params) for term in run.terms}
        pulls = {term: norm for term, norm in norms.items() if norm and norm.median}
        if len(pulls) > 1 and (factors := _factors(run, list(pulls), params)):
            weights = _fixed_weights(record)
            suggestions = [
                Suggestion(term, norm, share, weights.get(term), factors[term])
                for term, norm in pulls.items()
                if (share := run.share(term, params))
            ]
            return Balance(tuple(params), suggestions, [t for t in run.terms if t not in pulls])
    return None


def _factors(run: RunShares, terms: list[str], params: list[ParamId]) -> dict[str, float] | None:
    """Found by iteration, since a median share does not follow from the median norms."""
    factors = dict.fromkeys(terms, 1.0)
    norms = {id(s): {t: s.norm(t, params) or 0.0 for t in terms} for s in run.samples}

    def share(term: str, shares: Shares) -> float | None:
        total = totals[id(shares)]
        return factors[term] * norms[id(shares)][term] / total if total else None

    for _ in range(_ROUNDS):
        # A sample counts only if every term pulls in it.
        totals = {
            key: sum(factors[t] * own[t] for t in terms) if all(own.values()) else 0.0
            for key, own in norms.items()
        }
        spreads = {term: run.spread(functools.partial(share, term)) for term in terms}
        medians = {term: spread.median for term, spread in spreads.items() if spread}
        if len(medians) < len(terms) or not all(medians.values()):
            return None
        factors = {term: factors[term] * medians[terms[0]] / medians[term] for term in terms}
    return factors


def _fixed_weights(record: Record) -> dict[str, float]:
    reaches = routes_of(record).terms
    return {r.name: r.weight for r in reaches if math.isfinite(r.weight) and not r.varies}
