"""rank-desync: finds the parameters whose copies drift apart, and groups them by cause."""

from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.rank_desync.causes import ON_CPU, Cause, PartedCopies, accelerate_alone
from gradlab._trace.events import Comparison, UnfinishedReduction
from gradlab._trace.model import ParamId


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    if run.record.world_size == 1:
        return
    comparisons = sorted(run.events(Comparison), key=lambda comparison: comparison.of_step)
    if not comparisons:
        yield NotChecked(RULE.name, "no step of unsharded weights could be compared across ranks")
    alone = accelerate_alone(run)
    if alone and not any(c.apart_after for c in comparisons):
        yield NotChecked(RULE.name, f"Accelerate ran each rank as the only process; {ON_CPU}")
    first: dict[ParamId, Comparison] = {}
    rejoined = set()
    for comparison in comparisons:
        # Ranks that come back together, as in local SGD, drift on purpose.
        still_apart = set(comparison.apart_before).intersection(comparison.apart_after)
        rejoined |= (first.keys() & comparison.params) - still_apart
        first |= {p: comparison for p in comparison.apart_after if p not in first}
    stalled = {param for error in run.events(UnfinishedReduction) for param in error.params}
    groups: dict[object, tuple[Cause, list[ParamId]]] = {}
    private = []
    for param in sorted(first.keys() - rejoined - stalled):
        copies = PartedCopies(run, param, first[param], comparisons)
        if param in run.written and not copies.parted_by_a_write():
            continue  # the user's code sets it, and may yet average it
        if (cause := copies.cause()) is None:
            private.append(param)
        else:
            line = run.line(cause.site) if cause.by_line else None
            groups.setdefault((cause.label, line), (cause, []))[1].append(param)
    if private:
        yield NotChecked(RULE.name, f"each rank seems to train its own {run.names(private)}")
    for cause, params in groups.values():
        yield _finding(run, cause, params, first[params[0]])


def _finding(run: DescribedRun, cause: Cause, params: list[ParamId], first: Comparison) -> Finding:
    site = first.site if cause.site is None else cause.site
    places = (
        *cause.places,
        (run.record.params[params[0]].wrapped_at, "wrapped here"),
        (first.site, "each rank steps on its own"),
    )
    return Finding(
        message=f"the ranks train different copies of {run.names(params)}",
        help=cause.advice,
        site=site,
        label=cause.label,
        related=related(*(place for place in places if place[0] != site)),
        params=tuple(params),
        evidence=(
            f"{run.counted(params)} differs between ranks from step {first.of_step} on",
            *filter(None, [cause.seen]),
        ),
        step=first.of_step,
    )


RULE = Rule(
    name="rank-desync",
    summary="the ranks' gradients or weights drift apart",
    severity="warning",
    cause="""\
Data-parallel training keeps one model only because every rank applies the same averaged gradient. \
DDP averages it for the parameters that it wraps, on the first backward after its own `forward`, \
and not under `no_sync`. Miss any of these and each rank trains a private model on its share of \
the data. Nothing raises, and the checkpoint holds rank 0's.

DDP hooks the parameters as they are when it wraps them. One that is replaced, unfrozen, cast or \
moved afterwards is no longer averaged, even if it is moved back. The copies also part when a \
reduction gives the ranks different results, or when a rank changes gradients or weights alone.""",
    wrong_fixes=(
        "The same seed on every rank. The copies start equal, and still see different batches.",
        "`find_unused_parameters=True`. It does nothing for a forward that DDP never saw.",
    ),
    quiet_on="Gradients or weights that your code averages itself, and sharded parameters. "
    "Ranks compare a small sample of each tensor, never the tensor. Where the cause was not "
    "seen, the finding says only at which point the ranks first differ.",
    check=check,
    needs=("order", "ranks"),
)
