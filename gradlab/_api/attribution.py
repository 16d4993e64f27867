"""`gradlab.attribute`, and the figures that it and `Trace.attribution` return."""

import html
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gradlab._analysis.shares import Shares, attributed_steps, reasons_declined
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record

if TYPE_CHECKING:
    from torch import Tensor, nn


class Attribution:
    """How hard each loss pushes each module. A figure is None where the loss does not reach.

    `module` is the dotted name of a module or parameter at any depth, or None for all of them.
    """

    def __init__(self, record: Record, shares: Shares) -> None:
        self._record = record
        self._shares = shares

    @property
    def losses(self) -> list[str]:
        return list(self._shares.terms)

    @property
    def rank_local(self) -> bool:
        """True with several ranks: the figures are for this rank's batch, before averaging."""
        return self._shares.rank_local

    def norm(self, loss: str, module: str | None = None) -> float | None:
        return self._shares.norm(self._term(loss), self._params(module))

    def share(self, loss: str, module: str | None = None) -> float | None:
        """The loss's norm over the sum of all the losses' norms."""
        return self._shares.share(self._term(loss), self._params(module))

    def cosine(self, first: str, second: str, module: str | None = None) -> float | None:
        """From 1, pulling together, to -1, opposed. None too if either gradient is all zero."""
        return self._shares.cosine(self._term(first), self._term(second), self._params(module))

    def table(self, depth: int = 1) -> list[dict[str, object]]:
        """Plain records of module, loss, norm and share, `depth` levels below each model."""
        groups: dict[str, list[ParamId]] = {}
        for key, info in self._record.params.items():
            if not info.transient:
                groups.setdefault(".".join(info.name.split(".")[: depth + 1]), []).append(key)
        return [
            {
                "module": module,
                "loss": loss,
                "norm": self._shares.norm(loss, params),
                "share": self._shares.share(loss, params),
            }
            for module, params in sorted(groups.items())
            for loss in self._shares.terms
        ]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        lines = []
        for index, row in enumerate(self._rows()):
            tag = "td" if index else "th"
            lines.append("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row))
        return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"

    def _rows(self) -> list[list[str]]:
        rows: dict[object, list[str]] = {}
        for cell in self.table():
            text = "None" if cell["norm"] is None else f"{cell['norm']:.3g} ({cell['share']:.0%})"
            rows.setdefault(cell["module"], [repr(cell["module"])[1:-1]]).append(text)
        title = "norm (share)" + (", this rank" if self.rank_local else "")
        return [[title, *(repr(loss)[1:-1] for loss in self.losses)], *rows.values()]

    def _term(self, loss: str) -> str:
        if loss not in self._shares.terms:
            raise LookupError(f"no loss is called {loss!r}; there are {self._shares.terms}")
        return loss

    def _params(self, module: str | None) -> list[ParamId]:
        return list(self._record.params) if module is None else self._record.params_called(module)


def attribute(
    losses: "Tensor | Mapping[str, Tensor]",
    modules: "nn.Module | Mapping[str, nn.Module] | None" = None,
) -> Attribution:
    """Split the gradient of named scalar losses by module. Call it before `backward`.

    Pass each loss with its weight applied. `.grad`, the random state, buffers and hooks are left
    alone, and the graph stays usable. Where that cannot hold, as under activation checkpointing,
    torch.compile, FSDP, ZeRO or a custom Function whose backward cannot run on copies, it raises
    RuntimeError with the reason.
    """
    from gradlab._api.arguments import named_losses, named_modules
    from gradlab._experiments.attribution import direct
    from gradlab._experiments.attribution.hazards import Declined

    tensors = named_losses(losses)
    for name, loss in tensors.items():
        if loss.numel() != 1 or loss.is_complex():
            raise ValueError(
                f"losses[{name!r}] must be one real number, not {loss.dtype} of shape"
                f" {tuple(loss.shape)}: reduce it with .mean() or .sum()"
            )
    try:
        return attribution_in(direct.attribute(tensors, named_modules(modules)), None)
    except Declined as reason:
        raise RuntimeError(f"gradlab declines to attribute: {reason}") from reason.__cause__


def attribution_in(record: Record, step: int | None) -> Attribution:
    steps = {shares.step: shares for shares in attributed_steps(record)}
    if not steps:
        reasons = "; ".join(reasons_declined(record))
        hint = f"it was declined: {reasons}" if reasons else "use gradlab.watch(attribute=True)"
        raise LookupError(f"the trace has no attribution: {hint}")
    if step is not None and step not in steps:
        raise LookupError(f"step {step} was not attributed; these were: {sorted(steps)}")
    return Attribution(record, steps[max(steps) if step is None else step])
