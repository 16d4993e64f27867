"""The range of a quantity's recent values, at the cost of an append for each."""

from collections import deque

_BLOCK = 16
_BLOCKS = 16


class RecentRange:
    """Covers the last 256 values or so. `high` is always current, and the rest is on request."""

    __slots__ = ("_blocks", "_open", "count", "high", "start")

    def __init__(self, first: float) -> None:
        self._open = [first]
        self._blocks: deque[tuple[float, float]] = deque(maxlen=_BLOCKS)
        self.count, self.high = 1, first
        self.start = abs(first)  # the largest magnitude among the first values

    def add(self, value: float) -> None:
        self.count += 1
        self._open.append(value)
        if value > self.high:
            self.high = value
        if len(self._open) == _BLOCK:
            if not self._blocks:
                self.start = max(map(abs, self._open))
            self._blocks.append((min(self._open), max(self._open)))
            self._open.clear()
            self.high = max(high for _, high in self._blocks)

    @property
    def low(self) -> float:
        return min([*self._open, *(low for low, _ in self._blocks)])

    @property
    def covered(self) -> int:
        return _BLOCK * len(self._blocks) + len(self._open)
