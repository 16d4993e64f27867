"""The gradient that `Trace.grads` gives for one parameter."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradlab._analysis.coverage import how_to_trace
from gradlab._trace.model import RawTensor, Stats
from gradlab._trace.record import UNREADABLE

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class _Detail:
    """What only a traced step measures of a gradient."""

    sum: float | complex
    absmax: float
    head: tuple[float | complex, ...]


@dataclass(frozen=True)
class _Size:
    """What every step measures of a gradient."""

    norm: float
    zero: bool
    finite: bool


@dataclass(frozen=True, repr=False)
class Snapshot:
    """One parameter's `.grad` at one check. A `.grad` of None is None, not a snapshot.

    `sum`, `absmax` and `head` raise ValueError unless the step was traced in full. Every attribute
    does if the gradient could not be read, as when it was offloaded.
    """

    _size: _Size | None
    _detail: _Detail | None
    _raw: RawTensor | None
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
        return self._measured("sum").sum

    @property
    def absmax(self) -> float:
        return self._measured("absmax").absmax

    @property
    def head(self) -> tuple[float | complex, ...]:
        return self._measured("head").head

    @property
    def tensor(self) -> "torch.Tensor":
        """The whole gradient, dense and on the CPU. Needs `watch(tensors=True)`."""
        self._read()
        if self._raw is None:
            raise ValueError("whole gradients were not kept: use gradlab.watch(tensors=True)")
        from gradlab._capture.measure.tensors import from_raw

        return from_raw(self._raw)

    def __repr__(self) -> str:
        if self._size is None:
            return "Snapshot(not read)"
        names = ("sum", "norm", "absmax", "head") if self._detail else ("norm",)
        fields = (f"{name}={getattr(self, name)!r}" for name in (*names, "zero", "finite"))
        return f"Snapshot({', '.join(fields)})"

    def _read(self) -> _Size:
        if self._size is None:
            raise ValueError(f"this gradient is set, but gradlab cannot read {UNREADABLE}")
        return self._size

    def _measured(self, name: str) -> _Detail:
        self._read()
        if self._detail is None:
            raise ValueError(
                f"only the norm of this gradient was measured in step {self._step}, not its"
                f" `{name}`; {how_to_trace(self._step)}"
            )
        return self._detail


def snapshot_of(stats: Stats | None, step: int) -> Snapshot | None:
    if stats is None:
        return None
    total: float | complex = stats.sum
    head: tuple[float | complex, ...] = stats.head
    if stats.imag_sum is not None:
        total = complex(stats.sum, stats.imag_sum)
        head = tuple(map(complex, stats.head, stats.imag_head))
    detail = None if stats.brief else _Detail(total, stats.absmax, head)
    size = None if stats.unread else _Size(stats.norm, stats.zero, stats.finite)
    return Snapshot(size, detail, stats.raw, step)
