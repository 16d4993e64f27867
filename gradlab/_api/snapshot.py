"""The gradient that `Trace.grads` gives for one parameter."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradlab._analysis.coverage import how_to_trace
from gradlab._trace.model import Stats
from gradlab._trace.record import UNREADABLE

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, repr=False)
class Snapshot:
    """One parameter's `.grad` at one check. A `.grad` of None is None, not a snapshot.

    `sum`, `absmax` and `head` raise ValueError in a step that kept only norms. Every attribute
    does if the gradient could not be read, as when it was offloaded.
    """

    _stats: Stats | None = field(hash=False)  # None if it could not be read
    _step: int = field(compare=False)

    @property
    def norm(self) -> float:
        return self._read().norm

    @property
    def zero(self) -> bool:
        return self._read().zero

    @property
    def finite(self) -> bool:
        return self._read().finite

    @property
    def sum(self) -> float | complex:
        stats = self._measured("sum")
        return stats.sum if stats.imag_sum is None else complex(stats.sum, stats.imag_sum)

    @property
    def absmax(self) -> float:
        return self._measured("absmax").absmax

    @property
    def head(self) -> tuple[float | complex, ...]:
        stats = self._measured("head")
        if stats.imag_sum is None:
            return stats.head
        return tuple(map(complex, stats.head, stats.imag_head))

    @property
    def tensor(self) -> "torch.Tensor":
        """The whole gradient, dense and on the CPU. Needs `watch(tensors=True)`."""
        if (raw := self._read().raw) is None:
            raise ValueError("whole gradients were not kept: use gradlab.watch(tensors=True)")
        from gradlab._capture.measure.tensors import from_raw

        return from_raw(raw)

    def __repr__(self) -> str:
        if self._stats is None:
            return "Snapshot(not read)"
        names = ("norm",) if self._stats.brief else ("sum", "norm", "absmax", "head")
        fields = (f"{name}={getattr(self, name)!r}" for name in (*names, "zero", "finite"))
        return f"Snapshot({', '.join(fields)})"

    def _read(self) -> Stats:
        if self._stats is None:
            raise ValueError(f"this gradient is set, but gradlab cannot read {UNREADABLE}")
        return self._stats

    def _measured(self, name: str) -> Stats:
        if self._read().brief:
            raise ValueError(
                f"only the norm of this gradient was measured in step {self._step}, not its"
                f" `{name}`; {how_to_trace(self._step)}"
            )
        return self._read()


def snapshot_of(stats: Stats | None, step: int) -> Snapshot | None:
    if stats is None:
        return None
    return Snapshot(None if stats.unread else stats, step)
