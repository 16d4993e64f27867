"""`gradlab copy`: a case or a lab, with all that it needs, as files of the user's own."""

import argparse
import os
from pathlib import Path

import gradlab._cases.requirements as requirements
from gradlab._support.errors import UsageError
from gradlab._support.wording import command_line
from gradlab._teaching import catalogue


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "copy",
        help="copy a case or a lab, to edit and run",
        description="Copy a case or a lab, with the modules and data that it needs, as a script"
        " that runs with plain python. Nothing is overwritten.",
    )
    parser.add_argument("name", metavar="NAME", help="a case or a lab from `gradlab list`")
    parser.add_argument(
        "folder", nargs="?", type=Path, metavar="DIR", help="where to put it (default ./NAME)"
    )


def execute(args: argparse.Namespace) -> int:
    from gradlab._support import outputs
    from gradlab._teaching.copies import case_files

    case = catalogue.find(args.name)
    folder = args.folder or Path(case.name)
    script = folder / case.script.name
    files = case_files(case.script, folder)
    for parent in dict.fromkeys(path.parent for path in files):
        outputs.require_folder(parent)
    # Several copies can share a folder, as long as what they share is unedited.
    shared = {p for p, content in files.items() if p != script and outputs.holds(p, content)}
    new = {path: content for path, content in files.items() if path not in shared}
    if taken := [str(path) for path in new if os.path.lexists(path)]:
        raise UsageError(
            f"this would overwrite {', '.join(taken)}, so nothing was copied."
            f" Name another folder: gradlab copy {case.name} DIR"
        )
    outputs.write(new)

    print(*(f"wrote {path}" for path in new), sep="\n")
    launcher = "python" if case.ranks == 1 else f"torchrun --nproc-per-node {case.ranks}"
    print(f"\nRun it with: {launcher} {command_line([str(script)])}")
    if problem := requirements.missing(*case.needs):
        print(f"But first: {problem}")
    return 0
