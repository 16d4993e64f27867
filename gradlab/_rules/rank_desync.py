from collections import defaultdict
from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._trace.events import Backward, Comparison, UnfinishedReduction
from gradlab._trace.model import ParamId, SiteId

_ON_CPU = "on CPU ranks, use `Accelerator(cpu=True)` or set ACCELERATE_USE_CPU=1"


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    if run.record.world_size == 1:
        return
    comparisons = sorted(run.events(Comparison), key=lambda comparison: comparison.of_step)
    if not comparisons:
        yield NotChecked(RULE.name, "no step of unsharded weights could be compared across ranks")
    alone = _accelerate_alone(run)
    if alone and not any(c.apart_after for c in comparisons):
        yield NotChecked(RULE.name, f"Accelerate ran each rank as the only process; {_ON_CPU}")
    first: dict[ParamId, Comparison] = {}
    rejoined = set()
    for comparison in comparisons:
        # Ranks that come back together, as in local SGD, drift on purpose.
        still_apart = set(comparison.apart_before).intersection(comparison.apart_after)
        rejoined |= (first.keys() & comparison.params) - still_apart
        first |= {p: comparison for p in comparison.apart_after if p not in first}
    stalled = {param for error in run.events(UnfinishedReduction) for param in error.params}
    groups = defaultdict(list)
    for param in sorted(first.keys() - rejoined - run.written - stalled):
        groups["alone" if alone else _cause(run, param, first[param], comparisons)].append(param)
    for cause, params in groups.items():
        if cause == "own models":
            yield NotChecked(RULE.name, f"each rank seems to train its own {run.names(params)}")
        else:
            yield _finding(run, cause, params, first[params[0]])


def _accelerate_alone(run: DescribedRun) -> bool:
    """Whether Accelerate joined the ranks and then ignored them, so `prepare` wrapped nothing."""
    wrapped = any(info.wrapped for info in run.record.params.values())
    return not wrapped and any(backward.alone for backward in run.backwards)


def _passes(run: DescribedRun, param: ParamId, step: int) -> list[Backward]:
    """The passes whose gradient for this parameter the step applied."""
    uses = (u for u in run.ledger.applications if u.param == param and u.step.step == step)
    return [backward for use in uses for backward in use.fresh if backward is not None]


def _cause(
    run: DescribedRun, param: ParamId, first: Comparison, comparisons: list[Comparison]
) -> str:
    if not any(param in comparison.grads_apart for comparison in comparisons):
        return "start" if param in first.apart_before else "update"
    if not run.record.params[param].wrapped:
        any_wrapper = any(info.wrapped for info in run.record.params.values())
        return "unwrapped" if any_wrapper or param not in first.apart_before else "own models"
    passes = _passes(run, param, first.of_step)
    if passes and passes[-1].micro_step:
        return "no sync"
    use = run.first_node_using(passes[-1], {param}) if len(passes) > 1 else None
    return "second backward" if use is not None and use < passes[-2].id else "bypassed"


def _model_call(run: DescribedRun, backward: Backward, params: list[ParamId]) -> SiteId | None:
    """The call that enters the model: the last line on the way to it that is not a method of it."""
    record = run.record
    use = run.first_node_using(backward, set(params))
    callers = {record.sites[site].caller for site in record.stack(backward.site)}
    stack = record.stack(record.nodes[use].site) if use is not None else []
    return next((site for site in stack if record.sites[site].caller in callers), backward.site)


def _finding(run: DescribedRun, cause: str, params: list[ParamId], first: Comparison) -> Finding:
    info, names = run.record.params[params[0]], run.names(params)
    passes = _passes(run, params[0], first.of_step)
    backward = passes[-1].site if passes else first.site
    made = info.created if info.created is not None else first.site
    site, label, advice = {
        "bypassed": (
            _model_call(run, passes[-1], params) if passes else backward,
            "goes around the DDP wrapper, so gradients are not averaged",
            "call the wrapped model itself, not `.module` or the unwrapped one; move this work into"
            " its `forward`",
        ),
        "unwrapped": (
            made,
            "is in no DDP wrapper, so nothing averages its gradients",
            "wrap it in `DistributedDataParallel`, or pass it to `accelerator.prepare`, once it has"
            " all its parameters",
        ),
        "alone": (
            backward,
            "Accelerate takes this rank for the only process, and averages nothing",
            _ON_CPU,
        ),
        "no sync": (
            first.site,
            "steps on gradients that were never averaged",
            "run the last forward and backward before each step outside `no_sync`",
        ),
        "second backward": (
            backward,
            "DDP averages only the first backward after a forward",
            "add the losses and call backward once, or run the forward pass again",
        ),
        "start": (
            made,
            "starts from different weights on each rank",
            "broadcast the weights from rank 0, or seed every rank alike before building it",
        ),
        "update": (
            first.site,
            "turns equal gradients into different weights",
            "give every rank the same learning rate, schedule and optimizer state",
        ),
    }[cause]
    return Finding(
        message=f"the ranks train different copies of {names}",
        help=advice,
        site=site,
        label=label,
        related=related(
            (info.wrapped_at, "wrapped here"), (first.site, "each rank steps on its own")
        ),
        params=tuple(params),
        evidence=(f"{run.counted(params)} differs between ranks from step {first.of_step} on",),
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
the data. Nothing raises, and the checkpoint holds rank 0's.""",
    wrong_fixes=(
        "The same seed on every rank. The copies start equal, and still see different batches.",
        "`find_unused_parameters=True`. It does nothing for a forward that DDP never saw.",
    ),
    quiet_on="Gradients or weights that your code averages itself, and sharded parameters. "
    "Ranks compare a small sample of each tensor, never the tensor.",
    check=check,
    needs=("ranks",),
)
