"""rank-desync: finds the parameters whose copies drift apart, and groups them by cause.

It works out why they parted, and claims no more than was seen.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from gradlab._analysis.evidence import wording
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._trace.events import Backward, Comparison, UnfinishedReduction
from gradlab._trace.model import ParamId, SiteId

_ON_CPU = "on CPU ranks, use `Accelerator(cpu=True)` or set ACCELERATE_USE_CPU=1"
_WRAP = (
    "wrap it in `DistributedDataParallel`, or pass it to `accelerator.prepare`, once it has all"
    " its parameters"
)
_SAME_CHANGE = "make the same change on every rank, from numbers that are the same on all"


@dataclass(frozen=True)
class _Cause:
    """The line to change, and what to say about it."""

    site: SiteId | None
    label: str
    advice: str
    seen: str = ""
    places: tuple[tuple[SiteId | None, str], ...] = ()
    by_line: bool = False  # each line is a fault of its own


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
    groups: dict[object, tuple[_Cause, list[ParamId]]] = {}
    private = []
    for param in sorted(first.keys() - rejoined - stalled):
        copies = _PartedCopies(run, param, first[param], comparisons)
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


def _accelerate_alone(run: DescribedRun) -> bool:
    """Whether Accelerate joined the ranks and then ignored them, so `prepare` wrapped nothing."""
    wrapped = any(info.wrapped for info in run.record.params.values())
    return not wrapped and any(backward.alone for backward in run.backwards)


class _PartedCopies:
    """One parameter, with the `first` comparison after which its copies differed."""

    def __init__(
        self, run: DescribedRun, param: ParamId, first: Comparison, comparisons: list[Comparison]
    ) -> None:
        self._run, self._param, self._first = run, param, first
        self._info = run.record.params[param]
        self._steps = run.updates_of.get(param, [])
        self._comparisons = [c for c in comparisons if param in c.params]
        self._apart_before = param in first.apart_before
        self._from_start = self._apart_before and first.of_step <= self._steps[0].step

    def parted_by_a_write(self) -> bool:
        """Whether they were equal after one step, and a write came before the next."""
        earlier = [step.step for step in self._steps if step.step < self._first.of_step]
        were_equal = any(c.of_step in earlier[-1:] for c in self._comparisons)
        return were_equal and self._param in self._first.written

    def cause(self) -> _Cause | None:
        """None if each rank seems to have a model of its own."""
        if _accelerate_alone(self._run):
            label = "Accelerate takes this rank for the only process, and averages nothing"
            passes = self._passes(self._first)
            return _Cause(passes[-1].site if passes else None, label, _ON_CPU)
        if self.parted_by_a_write():
            seen = "the weights were equal after the step before"
            site, label = self._first.written[self._param], "leaves the ranks different weights"
            return _Cause(site, label, _SAME_CHANGE, seen, by_line=True)
        # Once the weights differ, so may the gradients, as a consequence.
        last = self._comparisons[-1] if self._apart_before else self._first
        apart = [c for c in self._comparisons if self._param in c.grads_apart]
        if not apart or apart[0].of_step > last.of_step:
            return self._with_equal_gradients()
        if self._from_start and not any(p.wrapped for p in self._run.record.params.values()):
            return None
        return self._with_different_gradients(apart[0])

    def _with_equal_gradients(self) -> _Cause:
        if self._from_start:
            return _Cause(
                self._info.created,
                "starts from different weights on each rank",
                "broadcast the weights from rank 0, or seed every rank alike before building it",
            )
        if self._apart_before:
            return _Cause(
                None,
                "finds the weights already different",
                "look for code that only some ranks run, such as a load or a skipped step",
                "the gradients are equal; what parted the weights was not seen",
            )
        return _Cause(
            None,
            "turns equal gradients into different weights",
            "give every rank the same learning rate, schedule and optimizer state",
        )

    @wording
    def _with_different_gradients(self, comparison: Comparison) -> _Cause:
        param, passes = self._param, self._passes(comparison)
        edited, reduced = comparison.edited.get(param), comparison.reduced.get(param)
        if param in comparison.agreed_at_backward:
            seen = "the gradients were equal after backward, and differ at the step"
            if edited is None:
                return _Cause(None, "is given different gradients", _SAME_CHANGE, seen)
            label = "changes the gradient on some ranks only, or differently on each"
            return _Cause(edited, label, _SAME_CHANGE, seen, by_line=True)
        if reduced is not None:
            return _Cause(
                reduced if edited is None else edited,
                "the ranks' gradients differ after this",
                "reduce over all ranks, wait for the result, and then treat it alike on each",
                "the gradients were given to a collective, and still differ at the step",
                ((reduced, "reduces them"),),
                by_line=True,
            )
        if not self._info.wrapped:
            return self._outside_the_wrapper()
        if not passes:
            advice = "reduce gradients that you assign yourself: DDP averages only in `backward`"
            return _Cause(edited, "gradients that differ come from no backward pass", advice)
        return self._inside_the_wrapper(passes)

    def _outside_the_wrapper(self) -> _Cause:
        run, info = self._run, self._info
        record, made = run.record, ((info.created, "made here"),)
        if info.wrapped_at is not None:
            label = "wrapped while it was frozen, so DDP never averages it"
            return _Cause(
                info.wrapped_at, label, "unfreeze it before wrapping, or wrap again", "", made
            )
        others = [other for other in record.params.values() if other.wrapped]
        holders = (record.modules[key] for key in record.lineage(info.module, built=True))
        if any(holder.type == "DistributedDataParallel" for holder in holders):
            return _Cause(
                info.created,
                "joins the model after it was wrapped, so DDP never averages it",
                "give the model its final parameters before wrapping it; to set their values, copy"
                " into them",
                places=tuple((other.wrapped_at, "wrapped here") for other in others[:1]),
            )
        # Sites are numbered as they first run.
        later = [
            site
            for p in others
            if (site := p.wrapped_at) is not None and site > (info.created or 0)
        ]
        if later:
            return _Cause(
                max(later), "leaves it out, and its gradients differ by rank", _WRAP, "", made
            )
        return _Cause(info.created, "is in no DDP wrapper, and its gradients differ by rank", _WRAP)

    def _inside_the_wrapper(self, passes: list[Backward]) -> _Cause:
        run, param, backward = self._run, self._param, passes[-1]
        wrapper = next((w for w in reversed(backward.wrappers) if param in w.params), None)
        if wrapper is not None and param in wrapper.recast:
            return _Cause(
                wrapper.recast[param],
                "casts or moves the wrapped parameters, which takes DDP's hooks off them for good",
                "cast or move the model before wrapping it; to export it, convert a copy",
            )
        use = run.first_node_using(backward, {param})
        bypassed = wrapper is not None and not wrapper.called and (use or len(passes) == 1)
        if use is not None and len(passes) > 1 and use < passes[-2].id:
            bypassed = False
            if not backward.micro_step:
                return _Cause(
                    backward.site,
                    "DDP averages only the first backward after a forward",
                    "add the losses and call backward once, or run the forward pass again",
                )
        if bypassed:
            return _Cause(
                self._model_call(backward),
                "goes around the DDP wrapper, so gradients are not averaged",
                "call the wrapped model itself, not `.module` or the unwrapped one; move this work"
                " into its `forward`",
                "the wrapper's forward did not run for this backward pass",
            )
        if backward.micro_step:
            return _Cause(
                None,
                "steps on gradients that were never averaged",
                "run the last forward and backward before each step outside `no_sync`",
            )
        seen = "the wrapper's forward ran, and the gradients differ right after backward"
        if wrapper is not None and wrapper.called and wrapper.hook is not None:
            advice = "make the hook return the same tensor on every rank"
            return _Cause(
                wrapper.hook, "this reduction gives the ranks different results", advice, seen
            )
        return _Cause(
            backward.site,
            "the ranks' gradients differ after this",
            "check the wrapper's process group, and what touches the parameters after wrapping"
            if backward.roots
            else run.rerun_advice(backward.step),
            seen if wrapper is not None and wrapper.called else "the cause was not seen",
        )

    @wording
    def _passes(self, comparison: Comparison) -> list[Backward]:
        """The passes whose gradient for this parameter the compared step applied."""
        uses = (use for use in self._run.ledger.applications if use.param == self._param)
        fresh = (b for use in uses if use.step.step == comparison.of_step for b in use.fresh)
        return [backward for backward in fresh if backward is not None]

    def _model_call(self, backward: Backward) -> SiteId | None:
        """The call that enters the model: the last line on the way that is not a method of it."""
        record = self._run.record
        use = self._run.first_node_using(backward, {self._param})
        callers = {record.sites[site].caller for site in record.stack(backward.site)}
        stack = record.stack(record.nodes[use].site) if use is not None else []
        return next((site for site in stack if record.sites[site].caller in callers), backward.site)


def _finding(run: DescribedRun, cause: _Cause, params: list[ParamId], first: Comparison) -> Finding:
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
