from collections.abc import Iterator

from gradlab._analysis.graph import ops, params_behind, upstream
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.replayed import not_replayed
from gradlab._trace.model import NodeId
from gradlab._trace.observations import OwnBackward
from gradlab._trace.replays import Replay, Slope

# The least that counts as wrong, of the whole gradient and among inputs of about one value.
_ERROR, _BIAS = 0.01, 0.002


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from _never_called(run)
    replays = run.record.replays
    yield from not_replayed(run, [replay for replay in replays if replay.functions])
    slopes = [(replay, slope) for replay in replays for slope in replay.slopes]
    compared = {slope.name for _, slope in slopes if not slope.problem}
    for name, problem in {s.name: s.problem for _, s in slopes if s.name not in compared}.items():
        yield NotChecked("", f"could not check `{name}.backward`, as {problem}")
    surrogates = {slope.name for _, slope in slopes if _is_a_surrogate(slope)}
    wrong = ((r, s) for r, s in slopes if s.name not in surrogates and _disagrees(s))
    yield from run.one_per_line(_wrong_slope(run, *pair) for pair in wrong)


def _is_a_surrogate(slope: Slope) -> bool:
    """A forward that rounds, has no slope or changes nothing is there for its backward's sake."""
    return slope.steps or slope.identity


def _disagrees(slope: Slope) -> bool:
    is_far = slope.error > max(_ERROR, 8 * slope.epsilon)
    return is_far or abs(slope.bias) > max(_BIAS, slope.epsilon / 2)


def _wrong_slope(run: DescribedRun, replay: Replay, slope: Slope) -> Finding:
    return Finding(
        severity="note" if slope.passes_on else "warning",  # a straight-through estimator does that
        message=f"`{slope.name}.backward` is not the derivative of its `forward`",
        help="derive it again, and test it with `torch.autograd.gradcheck` in float64",
        site=slope.defined,
        label="returns another gradient than autograd finds",
        related=related((slope.applied, "applied here")),
        evidence=(
            f"for tensor argument {slope.argument}, it is {slope.error:.1%} away from the gradient"
            f" of its own `forward`, over {slope.count:,} elements",
        ),
        step=replay.step,
    )


def _never_called(run: DescribedRun) -> Iterator[Finding]:
    record = run.record
    entries = [entry for entry in record.observations.backwards if not entry.delegates]
    if not entries:
        return
    graph = upstream(record, (key for backward in run.backwards for key in backward.roots))
    for entry in entries:
        if not (nodes := _differentiated(run, entry, graph)):
            continue
        if entry.kind == "function":
            site, label = entry.ran, "runs `forward` as a plain function"
            advice = f"call `{entry.name}.apply(...)`"
        else:
            site, label = entry.defined, "is an ordinary method of an `nn.Module`"
            advice = "move both methods to a `torch.autograd.Function`, and call its `apply`"
        params = params_behind(record, nodes) if entry.ran is not None else ()
        other = (entry.defined, "never runs") if site != entry.defined else (entry.ran, "runs here")
        yield Finding(
            # A layer that does change its input may have an inverse of that name.
            severity="note" if entry.changes_values else "warning",
            message=f"autograd never calls `{entry.name}.backward`",
            help=advice,
            site=site,
            label=label,
            related=related(other),
            params=tuple(sorted(params)),
            evidence=(
                "autograd differentiates the operations of `forward` instead"
                if entry.changes_values or entry.kind == "function"
                else "`forward` leaves its input as it is, and so the gradient passes unchanged",
            ),
            step=entry.step,
        )


def _differentiated(run: DescribedRun, entry: OwnBackward, graph: set[NodeId]) -> list[NodeId]:
    """The nodes of its `forward` that a pass went through; if it made none, of its model's."""
    record = run.record
    if entry.ran is not None:
        at = {site for site in record.sites if entry.ran in record.stack(site)}
        return [key for key in graph if record.nodes[key].site in at]
    # A Function that hands on its argument makes no call either, and may call the method.
    has_function = any(ops.kind(record.nodes[key]) == ops.CUSTOM for key in graph)
    if entry.module is None or has_function:
        return []
    holder = record.modules[entry.module].holder
    inside = {module for module in record.modules if holder in record.lineage(module, built=True)}
    return [key for key in graph if record.nodes[key].module in inside]


RULE = Rule(
    name="wrong-backward",
    summary="a `backward` that is wrong, or that autograd never calls",
    severity="warning",
    cause="""\
Autograd calls the `backward` of a `torch.autograd.Function` that was run with `apply`, and no \
other. On an `nn.Module` the method is never looked at, and a Function whose `forward` is called \
directly is a plain function. Either way autograd differentiates what `forward` did. A gradient \
reversal written like this reverses nothing, and the encoder helps its adversary.

A Function's `backward` that does run is trusted blindly, and one with a missing term still lets \
the loss fall. gradlab replays the calls of its `forward` under autograd, and compares that \
gradient with what the `backward` returned.""",
    wrong_fixes=(
        "Negating the adversary's loss. The adversary then learns to be wrong too.",
        "Calling the method yourself. Its result goes nowhere.",
    ),
    quiet_on="Modules with parameters, such as a model whose `backward` runs the training pass; "
    "a method that a hook, a Function or your own code calls; libraries' classes. A module that "
    "changes its input is only a note, since the method may be its inverse. Surrogate "
    "gradients, where the `forward` rounds, has no slope or is the identity; a `backward` that "
    "hands on its gradient unchanged is a note.",
    check=check,
    needs=("calls", "own_backwards"),
    partly_needs=("replays",),
    consequence_of=("zero-gradient", "graph-cut"),
)
