"""`gradlab explain`, `list`, `copy` and `lessons`: they hand out the teaching material."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import gradlab._cases.requirements as requirements
from gradlab._support.commands import UsageError
from gradlab._support.wording import command_line
from gradlab._teaching import catalogue

if TYPE_CHECKING:
    from gradlab._rules import Rule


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
    parser.set_defaults(execute=_explain)

    summary = "list the cases and labs that `gradlab run` runs"
    commands.add_parser("list", help=summary, description=summary).set_defaults(execute=_list)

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
    parser.set_defaults(execute=_copy)

    parser = commands.add_parser(
        "lessons",
        help="copy the Jupyter course and open it",
        description="Copy the course to a folder and open it in JupyterLab. A file that is already"
        " there is never overwritten, so run this again to go on, or delete a lesson first to get"
        " a fresh copy of it.",
    )
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("gradlab-lessons"),
        metavar="DIR",
        help="where to put it (default ./gradlab-lessons)",
    )
    parser.add_argument("--no-open", action="store_true", help="only copy the files")
    parser.set_defaults(execute=_lessons)


def _explain(args: argparse.Namespace) -> int:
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
    folder = catalogue.FOLDER / "bugs" / rule.name.replace("-", "_")
    return (folder / "broken.py").read_text("utf-8"), (folder / "fixed.py").read_text("utf-8")


def _list(args: argparse.Namespace) -> int:
    width = max(len(case.name) for case in catalogue.CASES)
    for case in catalogue.CASES:
        print(f"{case.name:{width}}  {case.summary}")
    return 0


def _copy(args: argparse.Namespace) -> int:
    from gradlab._support import outputs

    case = catalogue.find(args.name)
    folder = args.folder or Path(case.name)
    script = folder / case.script.name
    files = catalogue.case_files(case.script, folder)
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


def _lessons(args: argparse.Namespace) -> int:
    from gradlab._support import outputs

    folder: Path = args.folder
    files = catalogue.course_files(folder)
    new = {path: content for path, content in files.items() if not os.path.lexists(path)}
    for parent in dict.fromkeys((folder, *(path.parent for path in new))):
        outputs.require_folder(parent)
    outputs.write(new)

    lessons = sorted(path for path in files if path.suffix == ".ipynb")
    print(f"The course is in {folder}: copied {len(new)} of its {len(files)} files.")
    if kept := [p for p in files if p not in new and not outputs.holds(p, files[p])]:
        print("Kept as they are, though they differ from this version of the course:")
        print(*(f"  {path.relative_to(folder)}" for path in kept), sep="\n")
    problem = requirements.missing("jupyterlab", "ipywidgets", user="the course")
    if args.no_open:
        print(f"\nOpen it with: {command_line(['gradlab', 'lessons', str(folder)])}")
        if problem:
            print(f"But first: {problem}")
        return 0
    if problem:
        raise UsageError(problem)
    return _open(folder, lessons[0].name)


def _open(folder: Path, lesson: str) -> int:
    # This Python's JupyterLab, so that its kernel is the one that has gradlab.
    command = [
        *(sys.executable, "-P", "-m", "jupyterlab"),
        f"--ServerApp.root_dir={folder.absolute()}",
        f"--LabApp.default_url=/lab/tree/{lesson}",
        "--ServerApp.answer_yes=True",  # or it asks after Ctrl-C, and goes on if nobody answers
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in most containers
        command.append("--allow-root")
    print("Starting JupyterLab. Ctrl-C here stops it.", flush=True)
    if sys.platform == "win32":
        return subprocess.call(command)
    os.execv(sys.executable, command)  # so that Ctrl-C and other signals reach it directly
