"""`gradlab explain`: the list of rules, or one rule in full."""

import argparse
from typing import TYPE_CHECKING

from gradlab._support.errors import UsageError
from gradlab._teaching.catalogue import FOLDER

if TYPE_CHECKING:
    from gradlab._rules.rule import Rule


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "explain",
        help="list the rules of `gradlab check`, or explain one",
        description="Give a rule's cause, a broken and a fixed example, and the tempting wrong"
        " fixes. With no RULE, list the rules.",
    )
    parser.add_argument("rule", nargs="?", metavar="RULE", help="a rule, such as graph-cut")
    parser.add_argument(
        "--markdown", action="store_true", help="print Markdown; with no RULE, every rule in full"
    )


def execute(args: argparse.Namespace) -> int:
    from gradlab._rules.catalogue import RULES
    from gradlab._views import rules

    if args.rule is None:
        every = RULES.values()
        print(rules.rules_page(every, _examples) if args.markdown else rules.rule_list(every))
    elif args.rule in RULES:
        view = rules.rule_markdown if args.markdown else rules.rule_text
        print(view(RULES[args.rule], _examples))
    else:
        from gradlab._diagnosis.selection import unknown_rule

        raise UsageError(unknown_rule(args.rule))
    return 0


def _examples(rule: "Rule") -> tuple[str, str]:
    folder = FOLDER / "bugs" / rule.name.replace("-", "_")
    return (folder / "broken.py").read_text("utf-8"), (folder / "fixed.py").read_text("utf-8")
