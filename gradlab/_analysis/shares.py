"""Norms, shares and cosines of loss terms over any set of parameters, by step and over a run."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradlab._analysis.memo import once
from gradlab._analysis.routes import run_names
from gradlab._trace.events import Attribution
from gradlab._trace.model import ParamId, TermKey
from gradlab._trace.record import Record

_Terms = tuple[str, ...]
_Products = dict[tuple[str, str], float]


class Shares:
    """One step's attribution. A figure is None where a term does not reach the parameters."""

    def __init__(
        self, step: int, events: Iterable[Attribution], names: Mapping[TermKey, str] | None = None
    ) -> None:
        """Terms that `names` calls the same become one, whose gradient is their sum."""
        self.step = step
        self.terms: list[str] = []
        self.rank_local = False
        # For each parameter and pass: the terms that reached it, and each two's inner product.
        self.reach: dict[ParamId, tuple[_Terms, ...]] = {}
        self._products: dict[ParamId, list[Sequence[float]]] = defaultdict(list)
        self._sums: dict[tuple[ParamId, ...], _Products] = {}
        self._totals: dict[tuple[ParamId, ...], float] = {}  # of all the terms' norms
        for event in events:
            terms = list(event.terms)
            if names and event.keys:
                terms = [names.get(key, term) for key, term in zip(event.keys, terms, strict=True)]
            self.terms = list(dict.fromkeys(self.terms + terms))
            self.rank_local |= event.rank_local
            for param, reach in event.reach.items():
                self.reach[param] = (*self.reach.get(param, ()), tuple(terms[i] for i in reach))
                self._products[param].append(event.products[param])

    def norm(self, term: str, params: Iterable[ParamId]) -> float | None:
        square = self._summed(params).get((term, term))
        return None if square is None else math.sqrt(abs(square))

    def share(self, term: str, params: Iterable[ParamId]) -> float | None:
        """The term's norm over the sum of all the terms' norms."""
        params = tuple(params)
        if (own := self.norm(term, params)) is None:
            return None
        if params not in self._totals:
            self._totals[params] = sum(self.norm(other, params) or 0 for other in self.terms)
        total = self._totals[params]
        return own / total if total else 0.0

    def cosine(self, first: str, second: str, params: Iterable[ParamId]) -> float | None:
        """None too where either gradient is all zero, and so has no direction."""
        sums = self._summed(params)
        a, b = sums.get((first, first)), sums.get((second, second))
        if not a or not b:
            return None
        cosine = sums.get((first, second), 0.0) / math.sqrt(abs(a)) / math.sqrt(abs(b))
        return math.copysign(1.0, cosine) if abs(cosine) > 1 else cosine

    def _summed(self, params: Iterable[ParamId]) -> _Products:
        """There may be many pairs, so parameters that the same terms reach are added up first."""
        if (sums := self._sums.get(key := tuple(params))) is None:
            alike = defaultdict(list)
            for param in filter(self.reach.__contains__, key):
                alike[self.reach[param]].append(self._products[param])
            sums = self._sums[key] = defaultdict(float)
            for passes, products in alike.items():
                latest: _Products = {}  # a later pass's figure replaces an earlier one's
                for terms, rows in zip(passes, zip(*products, strict=True), strict=True):
                    latest |= _by_pair(terms, rows)
                for pair, product in latest.items():
                    sums[pair] += product
        return sums


def _by_pair(terms: _Terms, rows: Iterable[Sequence[float]]) -> _Products:
    """Add up the rows, each of which has a product for every pair of the terms."""
    found: _Products = defaultdict(float)
    totals = map(sum, zip(*rows, strict=True))
    for pair, product in zip(itertools.product(terms, terms), totals, strict=True):
        found[pair] += product
    return found


class Spread(NamedTuple):
    """One figure over a run."""

    median: float  # each sample counts for the steps that it stands for
    low: float
    high: float
    samples: int


class Pair(NamedTuple):
    """Two terms, on the parameters that both reach."""

    first: str
    second: str
    params: tuple[ParamId, ...]
    cosine: Spread


class RunShares:
    """A run's attribution. A figure is None where no sample has a finite one.

    Most samples are from the start of a run, so each stands for the steps that are nearest to it.
    """

    def __init__(self, record: Record) -> None:
        self.samples = sorted(attributed_steps(record), key=lambda shares: shares.step)
        self.terms = list(dict.fromkeys(term for s in self.samples for term in s.terms))
        self.rank_local = any(shares.rank_local for shares in self.samples)
        steps = [shares.step for shares in self.samples]
        self.steps = max(record.steps, max(steps, default=-1) + 1)
        edges = [0, *((a + b + 1) / 2 for a, b in itertools.pairwise(steps)), self.steps]
        self.spans = [end - start for start, end in itertools.pairwise(edges)] if steps else []
        self._met: dict[_Terms, set[ParamId]] = defaultdict(set)  # where they did, in one pass
        reach: dict[ParamId, set[str]] = defaultdict(set)
        for shares in self.samples:
            for param, passes in shares.reach.items():
                for terms in passes:
                    self._met[terms].add(param)
                    reach[param].update(terms)
        self.reach = dict(reach)  # the terms that gave each parameter gradient, in any sample

    def norm(self, term: str, params: Sequence[ParamId]) -> Spread | None:
        return self.spread(lambda shares: shares.norm(term, params))

    def share(self, term: str, params: Sequence[ParamId]) -> Spread | None:
        return self.spread(lambda shares: shares.share(term, params))

    def cosine(self, first: str, second: str, params: Sequence[ParamId]) -> Spread | None:
        return self.spread(lambda shares: shares.cosine(first, second, params))

    def ratio(self, first: str, second: str, params: Sequence[ParamId]) -> Spread | None:
        """The first term's norm over the second's, where neither is zero."""

        def ratio(shares: Shares) -> float | None:
            a, b = shares.norm(first, params), shares.norm(second, params)
            return a / b if a and b else None

        return self.spread(ratio)

    @functools.cached_property
    def pairs(self) -> list[Pair]:
        """The terms that meet on some parameter, the most opposed first."""
        met: dict[tuple[str, str], set[ParamId]] = defaultdict(set)
        for terms, reached in self._met.items():
            for pair in itertools.product(terms, terms):
                met[pair] |= reached
        found = []
        for first, second in itertools.combinations(self.terms, 2):
            params = tuple(sorted(met.get((first, second), ())))
            if params and (cosine := self.cosine(first, second, params)):
                found.append(Pair(first, second, params, cosine))
        return sorted(found, key=lambda pair: pair.cosine.median)

    def spread(self, figure: Callable[[Shares], float | None]) -> Spread | None:
        """Any figure of one step, over the run."""
        values = zip(map(figure, self.samples), self.spans, strict=True)
        known = sorted((v, span) for v, span in values if v is not None and math.isfinite(v))
        if not known:
            return None
        passed = list(itertools.accumulate(span for _, span in known))
        half = passed[-1] / 2  # spans are whole or half steps, so this is exact
        lower = next(v for (v, _), upto in zip(known, passed, strict=True) if upto >= half)
        upper = next(v for (v, _), upto in zip(known, passed, strict=True) if upto > half)
        return Spread((lower + upper) / 2, known[0][0], known[-1][0], len(known))


@once
def shares_of(record: Record) -> RunShares:
    return RunShares(record)


@once
def attributed_steps(record: Record) -> list[Shares]:
    by_step = defaultdict(list)
    for event in record.events:
        if isinstance(event, Attribution) and event.declined is None:
            by_step[event.step].append(event)
    keys = {key for events in by_step.values() for event in events for key in event.keys}
    # The routes are slow to derive, and would not rename a term that has its own variable.
    plain = {name for name, *_ in keys if name.isidentifier()}
    names = run_names(record) if len(plain) < len(keys) else None
    return [Shares(step, events, names) for step, events in by_step.items()]


def reasons_declined(record: Record) -> list[str]:
    reasons = (e.declined for e in record.events if isinstance(e, Attribution))
    return [reason for reason in dict.fromkeys(reasons) if reason is not None]
