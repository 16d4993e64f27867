"""Pairs the parameters, buffers and modules of two runs, whatever their variables are called."""

import math
from collections import Counter
from collections.abc import Callable, Hashable

from gradlab._comparison.result import Incomparable, Row
from gradlab._comparison.runs import Run, TapKey
from gradlab._support.wording import listing
from gradlab._trace.sketches import AFTER, GRAD, WEIGHTS, Tap

Key = Callable[[Run, str], Hashable]
COPIES = Row("the copies of the weights", "", "copies")
# The rows of a step that was not sketched tensor by tensor.
SUMS = [Row("the parameters", "", "trained"), Row("the untrained tensors", "", "state"), COPIES]


class Alignment:
    """B's name for each of A's parameters, buffers and modules that B has too."""

    def __init__(self, a: Run, b: Run) -> None:
        self.params: dict[str, str] = {}
        self.only_in_a, self.only_in_b = [*a.params], [*b.params]
        for key in (_name, _without_variable, _first_weights):
            self._pair_by(a, b, key)
        shapes = [a.params[name].shape for name in self.only_in_a]
        if shapes == [b.params[name].shape for name in self.only_in_b]:
            self._pair(dict(zip(self.only_in_a, self.only_in_b, strict=True)))
        self._require_most(a, b)
        self._modules: dict[str, str] = {}
        for ours, theirs in self.params.items():
            while "." in ours and "." in theirs:
                ours, theirs = ours.rpartition(".")[0], theirs.rpartition(".")[0]
                self._modules.setdefault(ours, theirs)
        self._a, self._b, self._buffers = a, b, {}
        for ours, shape in a.buffers.items():
            if b.buffers.get(theirs := self.module(ours) or ours) == shape:
                self._buffers[ours] = theirs
        paired = {*self._buffers.values()}
        self.lone_buffers = (
            [name for name in a.buffers if name not in self._buffers],
            [name for name in b.buffers if name not in paired],
        )

    def module(self, name: str) -> str | None:
        """B's name for a module of A. One without parameters is matched through its parent."""
        if name in self._modules or "." not in name:
            return self._modules.get(name)
        parent, _, attribute = name.rpartition(".")
        return (above := self.module(parent)) and f"{above}.{attribute}"

    def rows(self) -> list[Row]:
        """The parameters and the buffers that both runs have, and the copies of the weights."""
        pairs = [Row(theirs, ours, "param") for ours, theirs in self.params.items()]
        pairs += [Row(theirs, ours, "buffer") for ours, theirs in self._buffers.items()]
        ours, theirs = self._a.unlike_replicas, self._b.unlike_replicas
        replicas = [
            row._replace(rank=rank)
            for row in pairs
            for rank in sorted({*ours.get(row.in_a, ()), *theirs.get(row.name, ())})
        ]
        return [*pairs, *replicas, COPIES]

    def unlike_sums(self) -> set[str]:
        """Which of a step's sums say nothing, since one run has more tensors in them."""
        unlike = {"state"} if any(self.lone_buffers) else set()
        for run, names in ((self._a, self.only_in_a), (self._b, self.only_in_b)):
            steps = (step[name] for step in run.tensors.values() for name in names if name in step)
            for own in (own for holders in steps for own in holders.values()):
                parts = {"gradients", "weights"} if own.bits[GRAD] else set()
                unlike |= parts or {"weights" if own.bits[AFTER] else "state"}
        return unlike

    def taps_of_a(self, step: int, rank: int | None) -> dict[TapKey, Tap]:
        """Under B's names, without those of modules that B lacks."""
        taps = self._a.taps(step, rank).items()
        return {(name, *key[1:]): tap for key, tap in taps if (name := self.module(key[0]))}

    def _pair_by(self, a: Run, b: Run, key: Key) -> None:
        ours, theirs = _unique(a, self.only_in_a, key), _unique(b, self.only_in_b, key)
        self._pair({name: theirs[found] for found, name in ours.items() if found in theirs})

    def _pair(self, pairs: dict[str, str]) -> None:
        self.params |= pairs
        taken = set(pairs.values())
        self.only_in_a = [name for name in self.only_in_a if name not in pairs]
        self.only_in_b = [name for name in self.only_in_b if name not in taken]

    def _require_most(self, a: Run, b: Run) -> None:
        shared = sum(math.prod(a.params[name].shape) for name in self.params)
        sizes = [sum(math.prod(info.shape) for info in run.params.values()) for run in (a, b)]
        if not shared or 2 * shared < min(sizes):
            ours, theirs = (
                listing([f"`{name}` {list(run.params[name].shape)}" for name in names], 2)
                for run, names in ((a, self.only_in_a), (b, self.only_in_b))
            )
            raise Incomparable(
                f"the runs train different models: only A has {ours or 'nothing'}, and only B has"
                f" {theirs or 'nothing'}"
            )


def _unique(run: Run, names: list[str], key: Key) -> dict[Hashable, str]:
    keys = {name: (found, run.params[name].shape) for name in names if (found := key(run, name))}
    counts = Counter(keys.values())
    return {found: name for name, found in keys.items() if counts[found] == 1}


def _name(run: Run, name: str) -> str:
    return name


def _without_variable(run: Run, name: str) -> str:
    return name.partition(".")[2]


def _first_weights(run: Run, name: str) -> int | None:
    holders = run.tensors.get(0, {}).get(name) if run.has_sketches else None
    return next(iter(holders.values())).bits[WEIGHTS] if holders else None
