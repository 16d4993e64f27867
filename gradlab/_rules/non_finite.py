import math
from collections import Counter
from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import graph_of
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._rules.shared.described_run import batch_lines
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, Origin, ParamId, SiteId

_LASTING_BAD_LOSSES = 3  # a smaller scale mends an overflow in backward, never one in the loss
# By the whole name of the torch function, less any `linalg_` or `special_` before it.
_ADVICE = {
    ("softmax", "log_softmax", "gumbel_softmax", "softmin", "logsumexp"): "leave at least one"
    " entry of each row unmasked",
    ("sqrt", "pow", "norm", "vector_norm", "matrix_norm", "std", "std_mean", "cdist", "hypot"): (
        "keep the argument away from zero, where a root's slope is infinite: add a small epsilon"
        " inside it"
    ),
    ("log", "log2", "log10", "log1p", "xlogy"): "keep the argument positive with"
    " `clamp(min=...)` before the log, or use a fused form such as `log_softmax`; a `torch.where`"
    " afterwards does not protect the gradient",
    ("div", "divide", "true_divide", "truediv", "rdiv", "rtruediv", "reciprocal", "rsqrt"): (
        "add a small epsilon to the denominator"
    ),
    ("exp", "exp2", "expm1"): "clamp the exponent, or use `logsumexp` or `softplus`",
    ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh"): "clamp the argument strictly"
    " inside (-1, 1)",
}
# Going forward, these make NaN from finite numbers only when they have too little to work on.
_TOO_FEW = {
    **dict.fromkeys(
        ("std", "var", "std_mean", "var_mean"),
        "the spread of a single value is NaN, and no epsilon mends that: check `dim`, drop a last"
        " batch of one, or pass `correction=0` to `var` and add an epsilon before the root",
    ),
    **dict.fromkeys(
        ("div", "divide", "true_divide", "truediv"),
        "this is 0 / 0. If the denominator counts what a mask keeps, it kept nothing: check the"
        " mask. Otherwise add a small epsilon to the denominator",
    ),
    "mean": "the mean of no values is NaN: skip the term when its selection is empty",
}


def check(run: DescribedRun) -> Iterator[Finding]:
    spoiled = [(b, params) for b in run.backwards if (params := _spoiled(b))]
    if not spoiled:
        return
    applied = {b.id for use in run.ledger.applications if not use.finite for b in use.fresh if b}
    overflows = _overflows(run) - applied
    spoiled = [pair for pair in spoiled if pair[0].id not in overflows]
    pending = {p.backward.id for parts in run.ledger.held.values() for p in parts if p.backward}
    unapplied = {b.id for b, _ in spoiled if b.id in pending and not run.ledger.applied_by[b.id]}
    harmful = [(b, ps) for b, ps in spoiled if b.id in applied or b.id in unapplied or b.scale]
    # Once NaN is in the weights, every later one follows from it.
    for backward, params in (harmful or spoiled)[:1]:
        yield _finding(run, backward, params, applied=backward.id in applied, harmful=bool(harmful))


def _overflows(run: DescribedRun) -> set[int]:
    """The passes in which a scaler still looks for its scale, and skips no lasting fault."""
    found = set()
    recovered: set[SiteId | None] = set()
    bad_losses: Counter[SiteId | None] = Counter()
    last_scale: dict[SiteId | None, float] = {}
    for backward in reversed(run.backwards):
        site = backward.site
        if not _spoiled(backward):
            recovered.add(site)
        if backward.value is not None and not math.isfinite(backward.value):
            bad_losses[site] += 1
        scale = last_scale.setdefault(site, backward.scale or 1)
        searching = site in recovered or (bad_losses[site] < _LASTING_BAD_LOSSES and scale >= 1)
        if backward.scale is not None and searching:
            found.add(backward.id)
    return found


def _spoiled(backward: Backward) -> list[ParamId]:
    return [p for p, stats in backward.grads.items() if stats is not None and not stats.finite]


def _source(
    run: DescribedRun, backward: Backward, params: list[ParamId]
) -> tuple[Node | None, Origin | None]:
    """The node whose backward made the value, and the forward value that led it to."""
    record = run.record
    spoiled = run.sources.empty | params
    for key in backward.poisoning:
        if run.sources.reached(key) & spoiled:
            node = record.nodes[key]
            # One call can make several nodes, of which only the last knows the call's output.
            graph = graph_of(record, backward)
            call = [record.nodes[n] for n in sorted(graph) if n >= key]
            near = [
                *(record.nodes[i] for i in node.inputs),
                *(n for n in call if n.site == node.site),
            ]
            origins = (n.non_finite for n in near if n.non_finite and n.non_finite.how != "asked")
            return node, next(origins, None)
    return None, next((record.nodes[root].non_finite for root in backward.roots), None)


@wording
def _finding(
    run: DescribedRun, backward: Backward, params: list[ParamId], *, applied: bool, harmful: bool
) -> Finding:
    node, origin = _source(run, backward, params)
    names = run.names(params)
    places = [(backward.site, f"carries it to {names}")]
    advice = "check this operation's inputs; if they grow step by step, lower the learning rate"
    if origin is not None and origin.how == "weights":
        update = next((step for step in reversed(run.updates) if step.id < backward.id), None)
        site, operation = origin.site if update is None else update.site, ""
        message = f"{origin.value} in the weights reaches the gradient of {names}"
        label = "the weights start that way" if update is None else "the last update before it"
        advice = "check the initialization and the learning rate"
        if any(run.record.params[param].dtype == "float16" for param in params):
            advice += "; keep the weights in float32, since Adam's epsilon is zero in float16"
    elif origin is not None and origin.how == "given":
        site, operation = origin.site, ""
        message = f"{origin.value} in an input reaches the gradient of {names}"
        label = f"an input already holds {origin.value}"
        advice = "clean the data where it is loaded: masking it later does not protect the gradient"
    elif origin is not None and origin.how == "skimmed":
        site, operation = origin.site, ""
        message = f"{origin.value} from a long loop reaches the gradient of {names}"
        label = f"{origin.value} arises here or earlier, in calls too many to look at"
        advice = run.rerun_advice(backward.step)
    elif origin is not None and origin.how == "unread":
        site, operation = origin.site, ""
        message = f"{origin.value} reaches the gradient of {names}"
        label = f"{origin.value} arises here, or earlier in a tensor that could not be read"
    elif origin is not None:
        site, operation = origin.site, origin.op.strip("_")
        message = f"`{operation}` makes {origin.value}, which reaches the gradient of {names}"
        label = f"{origin.value} first appears here"
    elif node is not None:
        site, operation = node.site, (node.call or node.op).strip("_")
        message = f"the derivative of `{operation}` is not finite, and spoils {names}"
        label = "finite going forward, NaN or Inf going back"
    else:
        site, operation, places = backward.site, "", []
        message = f"the gradient of {names} is not finite in step {backward.step}"
        label = "the operation that made it was not seen"
        advice = advice if backward.traced else run.rerun_advice(backward.step)
    function = operation.removeprefix("linalg_").removeprefix("special_")
    advice = next((text for names, text in _ADVICE.items() if function in names), advice)
    if origin is not None and origin.value == "NaN":
        advice = _TOO_FEW.get(operation, advice)
    outcome = "a step applied it" if applied else "no step applied it"
    return Finding(
        severity="error" if harmful else "note",
        message=message,
        help=advice,
        site=backward.site if site is None else site,
        label=label,
        related=related(*places),
        params=tuple(params),
        evidence=(
            f"first in step {backward.step}, for {run.counted(params)}; {outcome}",
            *batch_lines(backward),
            *_earlier_spikes(run, backward),
        ),
        step=backward.step,
    )


def _earlier_spikes(run: DescribedRun, backward: Backward) -> Iterator[str]:
    spikes = [(b, b.spike) for b in run.backwards if b.spike and b.id < backward.id]
    if spikes:
        (first, spike), (last, _) = spikes[0], spikes[-1]
        again = f", and last in step {last.step}" if last.step != first.step else ""
        yield f"before that, the {spike.of} spiked in step {first.step}{again}"


RULE = Rule(
    name="non-finite",
    summary="a NaN or Inf reaches a gradient",
    severity="error",
    cause="""\
One NaN in a gradient is written into the weights by the next step, and from then on everything \
is NaN. The first one usually comes from a log, a root or a division at zero, from an overflow, \
or from the data.

The loss can be finite all the while. `sqrt(0)` is 0, but its slope is infinite; and a branch that \
`torch.where` discards still gets a gradient of 0, which times Inf is NaN.""",
    wrong_fixes=(
        "Masking the result with `torch.where` or `nan_to_num`. Guard the input instead.",
        "Clipping gradients. The norm of a NaN is NaN, and spreads it to every parameter.",
    ),
    quiet_on="Infinities that reach no gradient, such as attention masks, and overflows that a "
    "GradScaler skips. One that your own code skips or repairs is only a note.",
    check=check,
    needs=("order", "gradients", "non_finite", "edge_gradients"),
    consequence_of=("scaler-misuse",),
)
