from collections.abc import Iterator

from gradlab._analysis.shares import shares_of
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.term_pairs import missing_attribution, sampled, term_site

_DWARFED = 100


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from missing_attribution(run, RULE.name)
    shares = shares_of(run.record)
    for large, small, params, _ in shares.pairs:
        if (ratios := shares.ratio(large, small, params)) is None:
            continue
        ratio = ratios.median
        if 0 < ratio < 1:
            large, small, ratio = small, large, 1 / ratio
        if ratio > _DWARFED:
            yield Finding(
                severity="note",
                message=f"`{large}` drowns out `{small}` in {run.names(params)}",
                help="reweight them by their gradients' sizes; check for a sum beside a mean",
                site=term_site(run, small),
                label="hardly steers the shared parameters",
                related=related((term_site(run, large), f"`{large}`")),
                params=params,
                evidence=(
                    f"its gradient is {ratio:.3g} times smaller, as the median over"
                    f" {sampled(shares, ratios)}",
                ),
            )


RULE = Rule(
    name="loss-dominated",
    summary="one term's gradient is over 100 times another's on shared parameters",
    severity="note",
    cause="""\
Shared parameters follow the sum of the terms' gradients, so a term that is a hundredth of its \
neighbour hardly steers them. The losses' values are no guide to this: a large loss can be flat. \
The usual causes are targets in different units, and one term summed while the other is averaged. \
The note needs `--attribute`.""",
    wrong_fixes=("Weighting the terms until their values match. It is the gradients that add up.",),
    quiet_on="Terms that share no parameter: each is the only voice on its own.",
    check=check,
    needs=("gradients", "calls"),
)
