"""The `Trace` that users hold, and the `Snapshot` of a gradient that it gives."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradlab._analysis.coverage import how_to_trace
from gradlab._analysis.memo import reading
from gradlab._analysis.replay import grads_at, updates_in
from gradlab._trace import storage
from gradlab._trace.model import Stats
from gradlab._trace.record import UNREADABLE, Job, Record
from gradlab._views.history import Scalars, history, timeline

if TYPE_CHECKING:
    import graphviz
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from gradlab._api.attribution import Attribution
    from gradlab._api.report import Finding
    from gradlab._capture.state.registry import Registry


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
    def tensor(self) -> "Tensor":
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


def _snapshot_of(stats: Stats | None, step: int) -> Snapshot | None:
    if stats is None:
        return None
    return Snapshot(None if stats.unread else stats, step)


class Trace:
    """What `gradlab.watch` recorded. It can be read during the block and after it."""

    def __init__(
        self,
        record: Record,
        flush: Callable[[], None] | None = None,
        registry: "Registry | None" = None,
    ) -> None:
        self._registry = registry
        self._data = record
        self._flush = flush
        self._scalars = Scalars()
        self._checked: Job | None = None  # the run of `gradlab check` that saved it

    @property
    def _record(self) -> Record:
        if self._flush is not None:
            self._flush()
        return self._data

    @property
    def _job(self) -> Job:
        return self._checked or Job.of(self._record)

    @property
    def steps(self) -> int:
        """How many training steps finished. The optimizers of one iteration share a step."""
        return self._record.steps

    def grads(
        self, check: int = 3, step: int = 0, optimizer: str | None = None
    ) -> dict[str, Snapshot | None]:
        """Each parameter's gradient at Check1-4 of a step; negative steps count from the end.

        `optimizer` is a variable name, and keeps only that optimizer's parameters.
        Raises LookupError if the run did not get that far, or the step was not kept.
        """
        record, index = self._record, self._index(step)
        grads = grads_at(record, check, index, optimizer)
        return {record.params[p].name: _snapshot_of(grads[p], index) for p in sorted(grads)}

    def moved(self, step: int = 0) -> dict[str, bool]:
        """Whether the step changed each parameter: the other half of Check4.

        Raises LookupError unless the step was measured, as the first 20 and all traced ones are.
        """
        record, index = self._record, self._index(step)
        with reading():
            known, updates = grads_at(record, 4, index), updates_in(record, index)
        if not all(update.measured for update in updates):
            if UNREADABLE in self._data.missed.get("weight_changes", ()):
                raise LookupError(
                    f"the weights were not compared: gradlab cannot read {UNREADABLE}"
                )
            raise LookupError(
                f"step {index} was not traced in full, so its weights were not compared;"
                f" {how_to_trace(index)}"
            )
        moved = {p for update in updates for p in update.moved}
        return {self._data.params[p].name: p in moved for p in sorted(known)}

    def timeline(self) -> list[dict[str, object]]:
        """Each zero_grad, backward, clip, unscale and step as a plain record, in order.

        `effective` is False for a request that was swallowed or skipped, and `note` says why.
        """
        return timeline(self._record)

    def history(self) -> list[dict[str, object]]:
        """Each parameter's gradient `norm` at Check3 and its `update_ratio`, by step, as records.

        Each record also has the step's `loss/NAME` and, if attributed, each `share/TERM`.
        A value is None where there was no gradient, or no such measurement.
        """
        return history(self._record)

    def scalars(self, depth: int = 2) -> dict[str, float]:
        """The latest step's losses, and its gradient norms and counts at Check3, for a logger.

        A traced step adds its update ratios, and an attributed one its shares.
        Modules get a norm of their own down to `depth` levels: 2 gives `model` and `model.fc`.
        A wrapper with one child counts as no level.
        Empty before the first backward pass. The cost does not grow with the run.
        """
        if not isinstance(depth, int) or depth < 0:
            raise ValueError(f"depth is a number of module levels from 0 up, not {depth!r}")
        return self._scalars.latest(self._record, depth)

    def routes(self) -> list[dict[str, object]]:
        """A plain record for each loss and module: reached, cut (and where), frozen or unused?"""
        from gradlab._analysis.route_table import route_table

        record = self._record
        return route_table(record).records(record)

    def attribution(self, step: int | None = None) -> "Attribution":
        """Each loss's part of a step's gradient; by default, of the latest attributed step.

        Raises LookupError unless the trace is from `watch(attribute=True)` or `check --attribute`.
        """
        from gradlab._api.attribution import attribution_in

        return attribution_in(self._record, None if step is None else self._index(step))

    def findings(
        self, select: str | Iterable[str] | None = None, ignore: str | Iterable[str] | None = None
    ) -> list["Finding"]:
        """The faults that `gradlab check` would report, errors first. Print one to read it.

        The trace of a check on several ranks gives every rank's.
        `select` and `ignore` take rule names, as the command's options do; ignore comments and
        pyproject.toml apply too. Raises ValueError for an unknown rule.
        """
        from gradlab._api.report import judged, public_findings

        return public_findings(*judged(self._job, select, ignore))

    def why(self, name: "str | nn.Module | Tensor") -> str:
        """Which losses reach a parameter or module, or which line cuts it off from them.

        Pass its name, a glob, or the object. Raises LookupError for one that the trace lacks.
        """
        from gradlab._diagnosis.why import why

        record = self._record
        if isinstance(name, str):
            return why(record, name)
        from gradlab._api.why import params_in

        return why(record, params_in(record, self._registry, name))

    def graph(self, step: int = 0) -> "graphviz.Digraph":
        """The step's autograd graph, coloured by the losses that reach each node.

        A step that was measured but not traced is drawn from a traced one like it, and says so.
        """
        from gradlab._views.graph import draw_step

        return draw_step(self._record, self._index(step))

    def plot(self, step: int = 0) -> "Figure":
        """A matplotlib figure of each layer's gradient norm at the step's four checks."""
        from gradlab._views.plots import checks_figure

        return checks_figure(self._record, self._index(step))

    def plot_history(self) -> "Figure":
        """A matplotlib figure of each layer's gradient norm and update ratio over the steps."""
        from gradlab._views.plots import history_figure

        return history_figure(self._record)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as JSON. A failed write leaves an existing file as it was.

        Raises ValueError for a trace that is too large for `load`.
        """
        storage.save(self._job, path)

    def __repr__(self) -> str:
        count = sum(not param.transient for param in self._record.params.values())
        count += self._data.folded.get("params", 0)
        return f"<gradlab.Trace: {self.steps} steps, {count} parameters>"

    def _repr_html_(self) -> str:
        from gradlab._api.report import judged
        from gradlab._views.report.page import inline_frame, report_html

        job = self._job
        with reading():
            return inline_frame(report_html("Trace", *judged(job)))

    def _index(self, step: int) -> int:
        return step + self.steps if -self.steps <= step < 0 else step


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a saved trace. Raises ValueError if it is damaged, too large or too new."""
    job = storage.load_job(path)
    trace = Trace(job.record)
    trace._checked = job
    return trace
