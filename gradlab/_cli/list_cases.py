"""`gradlab list`: the cases and labs, one a line."""

import argparse

from gradlab._teaching.catalogue import CASES


def register(commands: argparse._SubParsersAction) -> None:
    summary = "list the cases and labs that `gradlab run` runs"
    commands.add_parser("list", help=summary, description=summary)


def execute(args: argparse.Namespace) -> int:
    width = max(len(case.name) for case in CASES)
    for case in CASES:
        print(f"{case.name:{width}}  {case.summary}")
    return 0
