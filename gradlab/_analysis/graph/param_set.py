"""Sets of parameters that are cheap enough to keep one for every node of a graph."""

import re
from collections.abc import Iterable, Iterator

from gradlab._trace.model import ParamId


class ParamNumbers:
    """Gives each parameter a bit as it comes up: a run that builds many models has large ids."""

    def __init__(self) -> None:
        self._places: dict[ParamId, int] = {}
        self._params: list[ParamId] = []
        self._listed: dict[int, frozenset[ParamId]] = {}

    def bits(self, params: Iterable[ParamId]) -> int:
        if isinstance(params, ParamSet):
            return params.bits
        bits = 0
        for param in params:
            if param not in self._places:
                self._places[param] = len(self._params)
                self._params.append(param)
            bits |= 1 << self._places[param]
        return bits

    def params(self, bits: int) -> frozenset[ParamId]:
        if bits not in self._listed:
            self._listed[bits] = frozenset(self._params[place] for place in members(bits))
        return self._listed[bits]


class ParamSet:
    """An immutable set of parameters, stored as the bits of one integer.

    `|`, `&`, `-` and `<=` work as for a set. The right side may be any parameters of the same
    record, and takes one integer operation if it is a `ParamSet` too.
    """

    __slots__ = ("_numbers", "bits")

    def __init__(self, numbers: ParamNumbers, bits: int = 0) -> None:
        self._numbers, self.bits = numbers, bits

    def __or__(self, other: Iterable[ParamId]) -> "ParamSet":
        return self if other is self else self._with(self.bits | self._numbers.bits(other))

    def __and__(self, other: Iterable[ParamId]) -> "ParamSet":
        return self._with(self.bits & self._numbers.bits(other))

    def __sub__(self, other: Iterable[ParamId]) -> "ParamSet":
        return self._with(self.bits & ~self._numbers.bits(other))

    def __le__(self, other: Iterable[ParamId]) -> bool:
        return not self.bits & ~self._numbers.bits(other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParamSet) and self.bits == other.bits

    def __hash__(self) -> int:
        return hash(self.bits)

    def __bool__(self) -> bool:
        return self.bits != 0

    def __iter__(self) -> Iterator[ParamId]:
        return iter(self._numbers.params(self.bits))

    def _with(self, bits: int) -> "ParamSet":
        return self if bits == self.bits else ParamSet(self._numbers, bits)


def members(bits: int) -> list[int]:
    """The places of the bits that are set."""
    digits = f"{bits:b}"
    return [len(digits) - found.end() for found in re.finditer("1", digits)]
