"""Norms, shares and cosines of loss terms over any set of parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from gradlab._analysis.memo import once
from gradlab._analysis.routes import run_names
from gradlab._trace.events import Attribution
from gradlab._trace.model import ParamId, TermKey
from gradlab._trace.record import Record


class Shares:
    """One step's attribution. A figure is None where a term does not reach the parameters."""

    def __init__(
        self, step: int, events: Iterable[Attribution], names: Mapping[TermKey, str] | None = None
    ) -> None:
        """Terms that `names` calls the same become one, whose gradient is their sum."""
        self.step = step
        self.terms: list[str] = []
        self.rank_local = False
        self._products: dict[ParamId, dict[tuple[str, str], float]] = defaultdict(dict)
        for event in events:
            terms = list(event.terms)
            if names and event.keys:
                terms = [names.get(key, term) for key, term in zip(event.keys, terms, strict=True)]
            self.terms = list(dict.fromkeys(self.terms + terms))
            self.rank_local |= event.rank_local
            for param, reach in event.reach.items():
                pairs = [(terms[a], terms[b]) for a in reach for b in reach]
                sums: dict[tuple[str, str], float] = defaultdict(float)
                for pair, product in zip(pairs, event.products[param], strict=True):
                    sums[pair] += product
                self._products[param].update(sums)

    def norm(self, term: str, params: Iterable[ParamId]) -> float | None:
        square = self._product(term, term, params)
        return None if square is None else math.sqrt(abs(square))

    def share(self, term: str, params: Iterable[ParamId]) -> float | None:
        """The term's norm over the sum of all the terms' norms."""
        params = list(params)
        own, total = self.norm(term, params), sum(self.norm(t, params) or 0 for t in self.terms)
        return None if own is None else own / total if total else 0.0

    def cosine(self, first: str, second: str, params: Iterable[ParamId]) -> float | None:
        """None too where either gradient is all zero, and so has no direction."""
        params = list(params)
        a, b = self.norm(first, params), self.norm(second, params)
        if not a or not b:
            return None
        cosine = (self._product(first, second, params) or 0.0) / a / b
        return math.copysign(1.0, cosine) if abs(cosine) > 1 else cosine

    def reached_by_both(self, first: str, second: str) -> list[ParamId]:
        return [param for param, known in self._products.items() if (first, second) in known]

    def _product(self, first: str, second: str, params: Iterable[ParamId]) -> float | None:
        found = (self._products.get(param, {}).get((first, second)) for param in params)
        values = [value for value in found if value is not None]
        return sum(values) if values else None


@once
def attributed_steps(record: Record) -> list[Shares]:
    by_step = defaultdict(list)
    for event in record.events:
        if isinstance(event, Attribution) and event.declined is None:
            by_step[event.step].append(event)
    keys = {key for events in by_step.values() for event in events for key in event.keys}
    # The routes take a walk over every recorded graph, and leave a unique variable's name alone.
    plain = {name for name, *_ in keys if name.isidentifier()}
    names = run_names(record) if len(plain) < len(keys) else None
    return [Shares(step, events, names) for step, events in by_step.items()]


def reasons_declined(record: Record) -> list[str]:
    reasons = (e.declined for e in record.events if isinstance(e, Attribution))
    return [reason for reason in dict.fromkeys(reasons) if reason is not None]
