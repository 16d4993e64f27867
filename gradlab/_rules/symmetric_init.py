from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, Rule


def check(run: DescribedRun) -> Iterator[Finding]:
    params = [key for key, info in run.record.params.items() if info.symmetric]
    if params:
        first = run.record.params[params[0]]
        yield Finding(
            severity="note",
            message=f"the units of {run.names(params)} are copies of one another",
            help="initialize weights at random, as PyTorch does by default",
            site=first.created if first.initialized is None else first.initialized,
            label="gives every unit the same weights",
            params=tuple(params),
            evidence=("their rows are equal, and so are the rows of their gradients",),
        )


RULE = Rule(
    name="symmetric-init",
    summary="a layer's units start equal and get equal gradients",
    severity="note",
    cause="""\
Units with the same weights compute the same output. If the next layer treats them alike too, they \
get the same gradient, take the same step and stay equal: a layer of a thousand units does the \
work of one. Cases a to d start this way on purpose, to make their numbers reproducible.""",
    wrong_fixes=(
        "Another constant, or zeros. Only a difference between the units breaks the tie.",
    ),
    quiet_on="Constant biases and normalization weights, and zero-initialized layers whose units "
    "get different gradients.",
    check=check,
    needs=("symmetry",),
)
