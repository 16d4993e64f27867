"""Splits one of the user's own backward passes by term, with as few extra passes as will do.

A parameter that one term reaches needs none: the real pass gives its gradient. For the shared
ones each term is replayed, except one that can be had by subtraction without losing digits.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from gradlab._analysis.routes import OPAQUE
from gradlab._attribution.hazards import Declined, require_replayable, undisturbed
from gradlab._attribution.products import Flat
from gradlab._attribution.replay import Incoming, ordered, propagate
from gradlab._capture.distributed.exchange import world
from gradlab._capture.state.graph import AutogradNode, leaves_behind
from gradlab._capture.torch_internals import accumulation_hooks_of

# A remainder is kept while it is at least this part of what was subtracted from the total.
_SMALLEST_REMAINDER = 0.02
_NOISE = 1e-5  # of the whole gradient; a bias before BatchNorm is nothing else
_EXACT = 1e-6
_ROUNDING = 0.05  # bfloat16 rounds each term's sum differently

LeafGrads = dict[AutogradNode, dict[str, Flat]]


class Split:
    """Made before the real pass, and finished after it."""

    def __init__(
        self, start: Incoming, terms: Mapping[str, AutogradNode], by_subtraction: str | None
    ) -> None:
        self._reach = {name: set(leaves_behind([top])) for name, top in terms.items()}
        counts = Counter(leaf for leaves in self._reach.values() for leaf in leaves)
        self._shared = {leaf for leaf, count in counts.items() if count > 1}
        self._derived = by_subtraction if by_subtraction in terms else None
        self._replayed: LeafGrads = {leaf: {} for leaf in self._shared}
        self._totals: dict[AutogradNode, tuple[Tensor | None]] = {}
        self.next_by_subtraction: str | None = None
        if len(terms) > 1:
            # Even with nothing shared: these graphs hide which parameters a term reaches.
            require_replayable(n for n in ordered(start) if self._shared or _hides_reach(n))
        if self._shared:
            with undisturbed():
                self._replay(start, terms)
        # Holding on to an arriving gradient makes autograd copy it, so read `.grad` where that
        # will hold this pass's gradient and nothing else.
        self._from_grad = {leaf for leaf in self._shared if _starts_empty(leaf.variable)}
        self._handles = [
            leaf.register_prehook(partial(self._totals.__setitem__, leaf))  # no code that can fail
            for leaf in counts.keys() - self._from_grad
        ]

    def _replay(self, start: Incoming, terms: Mapping[str, AutogradNode]) -> None:
        weights = propagate(start, set(terms.values()))
        for name, top in terms.items():
            if name != self._derived and top in weights:
                for leaf, received in propagate({top: weights[top]}, self._shared).items():
                    self._replayed[leaf][name] = Flat.of(received[0])

    def finish(self) -> LeafGrads | None:
        """None if the subtraction lost too many digits; the next pass then replays every term."""
        while self._handles:
            self._handles.pop().remove()
        arrived = {leaf: grad for leaf, (grad,) in self._totals.items()}
        arrived |= {leaf: leaf.variable.grad for leaf in self._from_grad}
        totals = {leaf: Flat.of(grad) for leaf, grad in arrived.items() if grad is not None}
        grads: LeafGrads = {
            leaf: {name: totals[leaf]}
            for name, leaves in self._reach.items()
            for leaf in (leaves - self._shared) & totals.keys()
        }
        shared = {leaf: parts for leaf, parts in self._replayed.items() if leaf in totals}
        sizes = {leaf: {n: g.norm for n, g in parts.items()} for leaf, parts in shared.items()}
        rests = {leaf: _remainder(totals[leaf], parts) for leaf, parts in shared.items()}
        if self._derived is None:
            self.next_by_subtraction = _verify(sizes, {k: rest.norm for k, rest in rests.items()})
            return grads | shared
        for leaf in shared.keys() & self._reach[self._derived]:
            shared[leaf][self._derived] = rests[leaf]
            sizes[leaf][self._derived] = rests[leaf].norm
        if _margin(sizes, self._derived) < _SMALLEST_REMAINDER:
            return None
        self.next_by_subtraction = self._derived
        return grads | shared


def _starts_empty(param: Tensor) -> bool:
    return param.grad is None and not accumulation_hooks_of(param) and world()[1] == 1


def _hides_reach(node: AutogradNode) -> bool:
    return type(node).__name__ in OPAQUE


def _remainder(total: Flat, parts: dict[str, Flat]) -> Flat:
    """Always a new tensor: `total` may be `.grad`, which clipping will change."""
    for part in parts.values():
        total = Flat(total.values - part.values)
    return total if parts else Flat(total.values.clone())


def _verify(
    sizes: dict[AutogradNode, dict[str, float]], gaps: dict[AutogradNode, float]
) -> str | None:
    """Check that the terms add up to the real gradient, and choose one to subtract next time."""
    scales = {leaf: sum(by_term.values()) for leaf, by_term in sizes.items()}
    whole = sum(scales.values())
    if any(gaps[leaf] > _ROUNDING * (scale + 0.01 * whole) for leaf, scale in scales.items()):
        raise Declined("the terms do not add up to the real gradient: a hook changes it on the way")
    if not sizes or not sum(gaps.values()) <= _EXACT * whole:
        return None
    names = {name for by_term in sizes.values() for name in by_term}
    best = max(sorted(names), key=lambda name: _margin(sizes, name))
    return best if _margin(sizes, best) > 2 * _SMALLEST_REMAINDER else None


def _margin(sizes: dict[AutogradNode, dict[str, float]], name: str) -> float:
    """The term's size over the others', in the parameter where that is least."""
    pairs = [
        (by_term[name], sum(size for other, size in by_term.items() if other != name))
        for by_term in sizes.values()
        if name in by_term
    ]
    floor = _NOISE * sum(own for own, _ in pairs)
    return min((own / others for own, others in pairs if others > floor), default=float("inf"))
