"""`gradlab lessons`: copies the course out, and opens it in JupyterLab."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import gradlab._cases.requirements as requirements
from gradlab._support.errors import UsageError
from gradlab._support.wording import command_line


def register(commands: argparse._SubParsersAction) -> None:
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


def execute(args: argparse.Namespace) -> int:
    from gradlab._support import outputs
    from gradlab._teaching.copies import course_files

    folder: Path = args.folder
    files = course_files(folder)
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
