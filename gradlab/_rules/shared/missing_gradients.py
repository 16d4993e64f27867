"""Explains a crash on a gradient that was asked for, and was not there."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import cuts_of, graph_of, params_among
from gradlab._rules.finding import Finding, related
from gradlab._rules.shared.described_run import DescribedRun
from gradlab._trace.events import Backward, MissingGrad, ZeroGrad
from gradlab._trace.model import NodeId, ParamId, SiteId

_UNUSED_ERROR = "not have been used in the graph"


@dataclass
class Crash:
    """The run ended at `site`, for want of the gradient that a cut kept from `params`."""

    site: SiteId | None
    backward: Backward
    cut: NodeId
    params: set[ParamId]


def crashes_behind_cuts(run: Facts) -> Iterator[Crash]:
    """A None that was used as a tensor, or an input that `autograd.grad` could not reach."""
    record = run.record
    wanted = [(b.site, b, params_among(record, b.targets)) for b in run.failures(_UNUSED_ERROR)]
    if (read := _fatal_read(run)) and read.param is not None:
        wanted.append((read.site, run.backwards[-1], {read.param}))
    for site, backward, params in wanted:
        graph, blocked = graph_of(record, backward), cuts_of(record, backward)
        if missed := (params - params_among(record, graph)) & blocked.keys():
            yield Crash(site, backward, blocked[min(missed)], missed)


def crashes_on_none(run: DescribedRun) -> Iterator[Finding]:
    """The finding for a None that was used as a tensor, if no cut is to blame."""
    read = _fatal_read(run)
    if read is None or any(crash.site == read.site for crash in crashes_behind_cuts(run)):
        return
    params = () if read.param is None else (read.param,)
    name = run.names(params) if params else "this tensor"
    passes = [backward for param in params for backward in run.passes.get(param, ())]
    clears = (e for e in run.events(ZeroGrad) if read.param in e.params and e.effective)
    site, label = read.made, "made here"
    if not read.leaf:
        cause, label = "is computed from others, and only a leaf keeps one", "makes a new tensor"
        advice = "set `requires_grad` after this step, or call `retain_grad()` on its result"
    elif not read.requires_grad:
        cause, advice = "does not require grad", "call `requires_grad_(True)` before it is used"
    elif clear := next((e for e in clears if passes and e.id > passes[-1].id), None):
        cause, site, label = "was cleared after its last backward pass", clear.site, "clears it"
        advice = "read the gradient between `backward` and `zero_grad`"
    elif not passes:
        cause, site = "has been reached by no backward pass", None
        advice = "compute the loss from this very tensor, or skip it where its `.grad` is None"
    else:
        return
    used = "is None, and the script raises"
    yield Finding(
        severity="error",
        message=f"`.grad` is None: {name} {cause}",
        help=advice,
        site=read.site if site is None else site,
        label=used if site is None else label,
        related=related((read.site, used)) if site is not None else (),
        params=params,
        step=read.step,
    )


def _fatal_read(run: Facts) -> MissingGrad | None:
    reads = run.events(MissingGrad)
    return reads[-1] if reads and "NoneType" in (run.record.error or "") else None
