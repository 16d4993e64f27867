from collections.abc import Iterator

from gradlab._analysis.shares import shares_of
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.term_pairs import missing_attribution, sampled, term_site

_OPPOSED = -0.3


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from missing_attribution(run, RULE.name)
    shares = shares_of(run.record)
    for first, second, params, cosine in shares.pairs:
        if cosine.median < _OPPOSED:
            yield Finding(
                severity="note",
                message=f"`{first}` and `{second}` pull {run.names(params)} opposite ways",
                help="if both should fall, check their signs, or let them share fewer layers",
                site=term_site(run, second),
                label=f"opposes `{first}`",
                related=related((term_site(run, first), f"`{first}`")),
                params=params,
                evidence=(
                    f"a median cosine of {cosine.median:.2f} ({cosine.low:+.2f} to"
                    f" {cosine.high:+.2f}) over {sampled(shares, cosine)}",
                ),
            )


RULE = Rule(
    name="loss-conflict",
    summary="two loss terms pull shared parameters in opposite directions",
    severity="note",
    cause="""\
Where two terms' gradients have a negative cosine, a step that lowers one raises the other. That \
is the purpose of a regularizer, and every sum ends that way at its minimum. Early in a run, \
between two tasks, it points to a wrong sign or to layers that should not be shared. The note \
needs `--attribute`, and a median cosine below -0.3 over the whole run.""",
    wrong_fixes=("Raising one weight until it wins. The other task is then simply not learned.",),
    quiet_on="Terms that share no parameter, or whose gradients are unrelated.",
    check=check,
    needs=("gradients", "calls"),
)
