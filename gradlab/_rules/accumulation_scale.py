import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from gradlab._analysis.accumulation import divisions, rescalings
from gradlab._analysis.graph import first_inputs, is_reshape, ops
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, Severity, related
from gradlab._rules.shared.between_step_passes import between_step_passes
from gradlab._trace.events import Backward, Edit, Step
from gradlab._trace.model import DIVISOR, Node, SiteId

# These divide by the gradient's own size, so a constant factor hardly changes their step.
_SCALE_FREE = ("Adam", "RMSprop", "Adagrad", "Adafactor", "Lion", "Lamb", "Muon", "Rprop")
_UNEQUAL = 1.5  # the largest count of tokens over the smallest


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    windows: dict[SiteId | None, dict[int, list[Backward]]] = defaultdict(dict)
    steps: dict[SiteId | None, Step] = {}
    for step, window in run.windows:
        for backward in window:
            windows[backward.site].setdefault(step.id, []).append(backward)
            steps[backward.site] = step
    for site in between_step_passes(run):  # no micro-batches
        del windows[site]
    if len(run.updates) == 1 and len(run.backwards) > 1:
        yield NotChecked(RULE.name, "it takes two optimizer steps to see one")
    for site, by_step in windows.items():
        full = max(by_step.values(), key=len)
        traced = [b for b in itertools.chain(*by_step.values()) if b.traced and len(b.roots) == 1]
        if traced and len(by_step) > 1:
            sizes = [len(window) for window in by_step.values()]
            found = [*_judge(run, traced[0], full, sizes, steps[site])]
            yield from found or _unequal_means(run, [*by_step.values()])


def _judge(
    run: DescribedRun, backward: Backward, window: list[Backward], sizes: list[int], step: Step
) -> Iterator[Finding]:
    count, asked = len(window), backward.window or 1
    chain, base = rescalings(run.record, backward.roots[0])
    factor = math.prod(weight for _, weight in chain) / (backward.scale or 1)
    loss = run.loss(backward)

    def finding(
        message: str, site: SiteId | None, label: str, advice: str, severity: Severity = "warning"
    ) -> Finding:
        return Finding(
            severity=severity,
            message=message,
            help=advice,
            site=site,
            label=label,
            related=related(
                (None if site == backward.site else backward.site, "accumulates it"),
                (step.site, "applies the sum"),
            ),
            params=backward.reached,
            evidence=(f"each step adds up {count} backward passes, each scaled by {factor:.4g}",),
            step=step.step,
        )

    size = max(count, asked)
    by_size = divisions(run.record, backward.roots[0], size)
    # One division of a sum makes it a mean, even by a number that equals the window's size.
    twice = size > 1 and len(by_size) > 1 and base.reduction != "sum"
    drop = "divide once"
    if asked > 1:
        drop = "drop this division: `accelerator.backward` already does it"
    if twice and size == 2:  # halves are too common in losses to tell from a second division
        yield finding(
            f"{loss} is halved twice, and a window of 2 accounts for only one of them",
            by_size[-1].site,
            "divides by 2",
            f"keep it if it is a weight or the mean of two terms; if it is for the window, {drop}",
            "note",
        )
    elif twice:
        message = f"{loss} is divided by {size} twice, so the gradient is {size} times too small"
        yield finding(message, by_size[-1].site, f"divides by {size}", drop)
    elif asked > 1 and count == 1 and math.isclose(factor * asked, 1):
        if not any(b.micro_step for b in run.backwards):
            yield finding(
                f"{loss} is divided by {asked}, but every batch gets a step of its own",
                backward.site,
                f"divides by `gradient_accumulation_steps`, which is {asked}",
                "run the batch inside `with accelerator.accumulate(model):`",
            )
        elif any(b.micro_step and run.ledger.applied_by[b.id] for b in run.backwards):
            yield finding(
                f"{loss} is divided by {asked}, but {run.updater(step)} steps on every micro-batch",
                step.site,
                "does not wait for the window to end",
                "pass the optimizer to `accelerator.prepare`, and use the one that it returns",
            )
    elif backward.engine_divides:
        return
    elif count > 1 and factor == 1 and base.reduction == "mean" and _repeats(run, window, sizes):
        bases = () if step.optimizer is None else run.record.optimizers[step.optimizer].bases
        site, advice = _where_to_divide(run, backward, base, count)
        yield finding(
            f"{count} batch means are added up, so the gradient is {count} times a mean's",
            site,
            f"is not divided by {count}",
            advice,
            "note" if any(name in base for name in _SCALE_FREE for base in bases) else "warning",
        )


def _where_to_divide(
    run: DescribedRun, backward: Backward, base: Node, count: int
) -> tuple[SiteId | None, str]:
    """The line and the advice. In a library's loop, the user can change only what it calls."""
    record, sites = run.record, run.record.sites
    if backward.site is None or not sites[backward.site].library:
        return backward.site, f"backpropagate `{run.loss_name(backward)} / {count}`"
    loop = {run.line(site) for site in record.stack(backward.site)}
    called = [
        s for s in record.stack(base.site) if not sites[s].library and run.line(s) not in loop
    ]
    if not called:
        return backward.site, f"the library adds the losses up: give it one divided by {count}"
    return called[-1], (
        f"the library adds up what `{sites[called[-1]].function}` gives it: divide that by {count},"
        " or, if the library passes in the whole step's count of items, divide a summed loss by it"
    )


def _repeats(run: DescribedRun, window: list[Backward], sizes: list[int]) -> bool:
    """Whether the passes are micro-batches of one loss, with no rescaling afterwards."""
    nodes = run.record.nodes
    one_loss = len({(b.reached, *(nodes[r].site for r in b.roots)) for b in window}) == 1
    in_turn = all(b.roots[0] > a.id for a, b in itertools.pairwise(window) if b.roots)
    usual = 2 * sizes.count(len(window)) >= len(sizes)
    by_optimizer = not any(b.in_closure for b in window) and all(
        s.optimizer is not None for s in run.updates
    )
    return one_loss and in_turn and usual and by_optimizer and not run.events(Edit)


def _unequal_means(run: DescribedRun, windows: list[list[Backward]]) -> Iterator[Finding]:
    """The note for windows that give equal weights to means over unequal numbers of tokens."""
    traced = [w for w in windows if len(w) > 1 and all(len(b.roots) == 1 for b in w)]
    uneven = []
    for window in traced:
        means = [mean for backward in window if (mean := _mean(run, backward))]
        if len(means) == len(window) and any(_has_sequences(run, base) for base, _, _ in means):
            counts = [count for _, count, _ in means]
            alike = all(math.isclose(weight, means[0][2], rel_tol=1e-4) for _, _, weight in means)
            if alike and max(counts) >= _UNEQUAL * min(counts):
                uneven.append((window[0], means[0][0], counts))
    if len(uneven) < 2:
        return
    backward, base, counts = uneven[0]
    yield Finding(
        severity="note",
        message=f"{run.loss(backward)} is a mean of means over unequal numbers of tokens",
        help="to weigh every token alike, sum each micro-batch's loss, and divide by the number of"
        " tokens in the whole window",
        site=base.site,
        label="is a mean over this micro-batch alone",
        related=related((backward.site, "gives every micro-batch the same weight")),
        params=backward.reached,
        evidence=(
            f"in step {backward.step} they hold from {min(counts)} to {max(counts)} tokens, so one"
            f" token can count {max(counts) / min(counts):.3g} times as much as another",
        ),
        step=backward.step,
    )


def _mean(run: DescribedRun, backward: Backward) -> tuple[Node, int, float] | None:
    """The reduction, how many tokens it averages, and the weight of that mean."""
    chain, base = rescalings(run.record, backward.roots[0])
    weight = math.prod(factor for _, factor in chain)
    if base.reduction == "mean" and base.loss is not None and base.loss.count:
        return base, base.loss.count, weight
    if (divisor := base.evidence.get(DIVISOR)) and isinstance(divisor, int):
        total = run.record.nodes[base.inputs[0]]
        return (total, divisor, weight) if total.reduction == "sum" else None
    innermost, factor = chain[-1] if chain else (base, 0.0)
    if base.reduction == "sum" and ops.kind(innermost) == "Div" and factor > 0:
        count = 1 / factor  # as in `(losses * mask).sum() / mask.sum()`
        if count >= 1 and math.isclose(count, round(count), rel_tol=1e-4):
            return base, round(count), weight * count
    return None


def _has_sequences(run: DescribedRun, base: Node) -> bool:
    """Whether a micro-batch holds several. With one in each, every sequence counts the same."""
    nodes = run.record.nodes
    source, axes = (base.loss.source, 3) if base.loss else (next(iter(base.inputs), None), 2)
    if source is None:
        return False
    shapes = (nodes[key].shape or () for key in first_inputs(run.record, source, past=is_reshape))
    return next((min(shape[: axes - 1]) > 1 for shape in shapes if len(shape) >= axes), False)


RULE = Rule(
    name="accumulation-scale",
    summary="the accumulated gradient is off by the accumulation factor",
    severity="warning",
    cause="""\
`.grad` adds up the micro-batches, so each mean loss must be divided by their number exactly once. \
`accelerator.backward` does that itself, even outside `accumulate`. Divided twice, or divided \
without accumulating, the gradient is too small by that factor; never divided, it is too large. \
The learning rate and the clipping limit no longer mean what they say.

Where micro-batches hold different numbers of tokens, the mean of their means is not the mean of \
the batch: a token of a short one counts for more. That is a note.""",
    wrong_fixes=(
        "Retuning the learning rate. It is then wrong for every other accumulation count.",
    ),
    quiet_on="Losses that are summed rather than averaged, and gradients that your code rescales "
    "before the step. A missing division under Adam and its kin is only a note. So is a second "
    "halving in a window of two, which may be a weight or the mean of two terms. Micro-batches "
    "of one sequence each, whose means weigh every sequence alike.",
    check=check,
    needs=("order", "gradients", "calls"),
    partly_needs=("losses",),
    consequence_of=("gradient-discarded", "stale-gradient"),
)
