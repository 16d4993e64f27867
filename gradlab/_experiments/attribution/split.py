"""Splits one of the user's own backward passes by term, with as few extra passes as will do.

A parameter that one term reaches needs none: the real pass gives its gradient. For the shared
ones each term is replayed, except one that can be had by subtraction without losing digits.

A node that only one term passes through gets just that term's gradient in the real pass. So where
such a node is costly or unsafe to repeat, the replay starts behind it, from what it really sent.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from gradlab._analysis.reach import OPAQUE
from gradlab._capture.distributed.exchange import world
from gradlab._capture.guard import Guard
from gradlab._capture.state.graph import AutogradNode, is_leaf, live_nodes
from gradlab._capture.torch_internals import accumulation_hooks_of
from gradlab._experiments.attribution.functions import function_names
from gradlab._experiments.attribution.hazards import (
    Declined,
    declining_on_error,
    is_plain,
    require_replayable,
    require_supported,
)
from gradlab._experiments.attribution.products import Flat
from gradlab._experiments.attribution.replay import (
    Incoming,
    leading_to,
    ordered,
    propagate,
    sent_by,
)

# A remainder is kept while it is at least this part of what was subtracted from the total.
_SMALLEST_REMAINDER = 0.02
_NOISE = 1e-5  # of the whole gradient; a bias before BatchNorm is nothing else
_EXACT = 1e-6  # the terms must add up this well before one is had by subtraction
_ROUNDING = 0.05  # bfloat16 rounds each term's sum differently

LeafGrads = dict[AutogradNode, dict[str, Flat]]


class Split:
    """Each term's part of one backward pass: made before the real pass, and finished after it.

    `terms` has the nodes whose sum each term is. `by_subtraction` names the term that need not be
    replayed. The previous split of the same loss chose it, as its `next_by_subtraction`.
    """

    def __init__(
        self,
        start: Incoming,
        terms: Mapping[str, list[AutogradNode]],
        by_subtraction: str | None,
        guard: Guard,
    ) -> None:
        order = ordered(start)
        behind = {name: set(live_nodes(tops, leaves=True)) for name, tops in terms.items()}
        counts = Counter(node for nodes in behind.values() for node in nodes)
        self._reach = {name: set(filter(is_leaf, nodes)) for name, nodes in behind.items()}
        self._shared = {node for node, count in counts.items() if count > 1 and is_leaf(node)}
        self._derived = by_subtraction if by_subtraction in terms else None
        self._replayed: LeafGrads = {leaf: {} for leaf in self._shared}
        self._declined: Declined | None = None  # during the real pass
        self.leaves = set(filter(is_leaf, order))
        self.next_by_subtraction: str | None = None
        if self._shared:
            require_supported(order)
        else:
            require_supported([])  # nothing is replayed, so only torch's version matters
        self.functions = function_names(order)
        if len(terms) > 1:
            # Even with nothing shared: these graphs hide which parameters a term reaches.
            require_replayable(filter(_hides_reach, order))

        useful = leading_to(self._shared, order)
        own = {
            name: {n for n in nodes & useful if counts[n] == 1} for name, nodes in behind.items()
        }
        # The terms whose own nodes are not replayed: hooks read what those send in the real pass.
        observed = {name: nodes for name, nodes in own.items() if not all(map(is_plain, nodes))}
        not_replayed = set().union(*observed.values())
        require_replayable(n for n in order if n in useful and n not in not_replayed)
        term_nodes = {top for tops in terms.values() for top in tops}
        weights = propagate(start, useful & term_nodes)
        for name, tops in terms.items():
            if name != self._derived and name not in observed:
                self._replay(name, {top: weights[top] for top in tops if top in weights})

        # Holding on to an arriving gradient makes autograd copy it, so read `.grad` where that
        # will hold this pass's gradient and nothing else.
        self._from_grad = {leaf for leaf in self._shared if _starts_empty(leaf.variable)}
        self._arrivals: dict[AutogradNode, list[tuple[Tensor | None]]] = {
            leaf: [] for leaf in (self.leaves & counts.keys()) - self._from_grad
        }
        # These hooks have no code that can fail.
        self._handles = [leaf.register_prehook(got.append) for leaf, got in self._arrivals.items()]
        for name, nodes in observed.items():
            if name == self._derived:
                continue
            common = useful - nodes
            for node in nodes:
                if any(edge in common for edge, _ in node.next_functions):
                    hook = partial(guard.run, self._replay_rest, name, node, common)
                    self._handles.append(node.register_hook(hook))

    def _replay(self, name: str, start: Incoming) -> None:
        """Add what flows from `start` to the term's gradient of each shared parameter."""
        for leaf, received in propagate(start, self._shared).items():
            parts, grad = self._replayed[leaf], Flat.of(received[0])
            parts[name] = Flat(parts[name].values + grad.values) if name in parts else grad

    def _replay_rest(
        self,
        name: str,
        node: AutogradNode,
        common: set[AutogradNode],
        sent: Sequence[Tensor | None],
        _: object,
    ) -> None:
        """Replay from what a node of one term has just sent to shared nodes, in the real pass.

        That pass has yet to run those, so their saved tensors are still there.
        """
        try:
            with declining_on_error():
                copies = [
                    grad.detach().clone() if grad is not None and edge in common else None
                    for (edge, _), grad in zip(node.next_functions, sent, strict=True)
                ]
                if self._declined is None:
                    self._replay(name, sent_by(node, copies))
        except Declined as reason:
            self._declined = reason

    def finish(self) -> LeafGrads | None:
        """Each parameter's gradient by term.

        None if the subtraction lost too many digits. The next pass then replays every term.
        """
        while self._handles:
            self._handles.pop().remove()
        if self._declined is not None:
            raise self._declined
        if any(len(got) > 1 for got in self._arrivals.values()):
            raise hidden_route(self.functions)
        arrived = {leaf: grad for leaf, got in self._arrivals.items() for (grad,) in got}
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
            gaps = {leaf: rest.norm for leaf, rest in rests.items()}
            self.next_by_subtraction = _verify(sizes, gaps, self.functions)
            return grads | shared
        for leaf in shared.keys() & self._reach[self._derived]:
            shared[leaf][self._derived] = rests[leaf]
            sizes[leaf][self._derived] = rests[leaf].norm
        if _margins(sizes).get(self._derived, math.inf) < _SMALLEST_REMAINDER:
            return None
        self.next_by_subtraction = self._derived
        return grads | shared


def hidden_route(functions: list[str]) -> Declined:
    suspects = " or ".join(f"`{name}`" for name in functions) or "a hook"
    return Declined(
        "a parameter got gradient by a route that the graph does not show, as it would if"
        f" {suspects} ran a backward pass of its own"
    )


def _starts_empty(param: Tensor) -> bool:
    """Whether `.grad` will hold this pass's gradient alone, unchanged by a hook or other ranks."""
    return param.grad is None and not accumulation_hooks_of(param) and world()[1] == 1


def _hides_reach(node: AutogradNode) -> bool:
    return type(node).__name__ in OPAQUE


def _remainder(total: Flat, parts: dict[str, Flat]) -> Flat:
    """The total less the parts. It is a new tensor, since clipping may yet change `total`."""
    for part in parts.values():
        total = Flat(total.values - part.values)
    return total if parts else Flat(total.values.clone())


def _verify(
    sizes: dict[AutogradNode, dict[str, float]],
    gaps: dict[AutogradNode, float],
    functions: list[str],
) -> str | None:
    """Check that the terms add up to the real gradient, and choose one to subtract next time."""
    scales = {leaf: sum(by_term.values()) for leaf, by_term in sizes.items()}
    whole = sum(scales.values())
    if any(gaps[leaf] > _ROUNDING * (scale + 0.01 * whole) for leaf, scale in scales.items()):
        cause = " or ".join(["a hook", *(f"`{name}`" for name in functions)])
        raise Declined(
            f"the terms do not add up to the real gradient: {cause} changes it on the way"
        )
    if not sizes or not sum(gaps.values()) <= _EXACT * whole:
        return None
    margins = _margins(sizes)
    best = max(sorted(margins), key=margins.__getitem__)
    return best if margins[best] > 2 * _SMALLEST_REMAINDER else None


def _margins(sizes: dict[AutogradNode, dict[str, float]]) -> dict[str, float]:
    """Each term's size over the other terms' sum, in the parameter where that is least."""
    pairs = defaultdict(list)
    for by_term in sizes.values():
        total = sum(by_term.values())
        for name, own in by_term.items():
            pairs[name].append((own, total - own))
    margins = {}
    for name, found in pairs.items():
        noise = _NOISE * sum(own for own, _ in found)
        ratios = (own / others for own, others in found if others > noise)
        margins[name] = min(ratios, default=math.inf)
    return margins
