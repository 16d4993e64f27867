from collections.abc import Iterator

from gradlab._rules.finding import Finding
from gradlab._rules.layers import layer_sizes
from gradlab._rules.rule import Rule
from gradlab._rules.run import Run

_RATIO = 1e-5


def check(run: Run) -> Iterator[Finding]:
    passes = [backward for backward in run.backwards if backward.reached]
    if not passes:
        return
    # At both ends of the run, since a layer behind a small gate starts faint and recovers.
    first, last = (dict(layer_sizes(run, backward)) for backward in (passes[0], passes[-1]))
    faint = [
        p
        for p in first
        if all(0 < s.get(p, 0) < _RATIO * max(s.values(), default=0) for s in (first, last))
    ]
    if faint:
        strongest = max(first, key=first.__getitem__)
        created = run.record.params[faint[0]].created
        yield Finding(
            rule=RULE.name,
            severity="note",
            message=f"almost no gradient is left when it reaches {run.names(faint)}",
            help="add residual connections or normalization, or use non-saturating activations",
            site=passes[0].site if created is None else created,
            params=tuple(faint),
            evidence=(
                f"{first[faint[0]]:.1e} an element there, against {first[strongest]:.1e} in"
                f" {run.names([strongest])}",
            ),
        )


RULE = Rule(
    name="vanishing-gradient",
    summary="some layers get 100,000 times less gradient than others",
    severity="note",
    cause="""\
Each layer multiplies the gradient by its own derivative. A long chain of factors below one, such \
as sigmoids or small weights, leaves the first layers almost nothing.""",
    wrong_fixes=("A higher learning rate for all. The last layers diverge before the first move.",),
    quiet_on="Layers that start faint and recover.",
    check=check,
    consequence_of=("non-finite", "zero-gradient", "exploding-gradient"),
)
