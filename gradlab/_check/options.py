"""The options that `gradlab check` and `%%gradlab` share."""

import argparse
import os
import sys
from pathlib import Path

from gradlab._support.errors import UsageError
from gradlab._support.parser import positive


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=positive, metavar="N", help="stop after N training steps")
    add(
        "--deep",
        type=_step_range,
        default=(0, 0),
        metavar="FROM:TO",
        help="also trace steps FROM to TO-1 in full; leave out either end for no limit",
    )
    add(
        "--attribute",
        action="store_true",
        help="measure how hard each loss pushes each module; costs extra backward passes",
    )
    add(
        "--eager",
        action="store_true",
        help="run torch.compile'd code uncompiled, to see inside it; can change random numbers",
    )
    add("--html", type=_file, metavar="FILE", help="also write the report as one HTML file")
    add("--json", type=_file, metavar="FILE", help="also write the findings as JSON")
    add("--save", type=_file, metavar="FILE", help="save the trace, for gradlab.load")
    add(
        "--dump",
        type=_file,
        metavar="DIR",
        help="at a spike or a non-finite gradient, save the batch, the weights and the RNG state",
    )
    add("--select", action="append", metavar="RULES", help="report only these, comma-separated")
    add("--ignore", action="append", metavar="RULES", help="do not report these")
    add(
        "--why",
        action="append",
        default=[],
        metavar="NAME",
        help="explain the gradient of a parameter or module, such as model.fc or '*.lora_*'",
    )


def require_outputs(args: argparse.Namespace, script: Path | None = None) -> None:
    from gradlab._support import file_kinds, outputs

    taken: dict[str, str] = {}
    if args.dump is not None:
        outputs.require_folder(args.dump)
        taken[os.path.realpath(args.dump)] = "--dump"
    for flag, path, kind in (
        ("--json", args.json, file_kinds.RESULTS),
        ("--save", args.save, file_kinds.TRACE),
        ("--html", args.html, file_kinds.REPORT),
        ("--sarif", getattr(args, "sarif", None), file_kinds.SARIF),
    ):
        if path is None:
            continue
        outputs.require_output(path, kind, script)
        if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise UsageError(f"{other} and {flag} both name {path}")


def _file(text: str) -> Path:
    """No shell expands the `~` of a cell's options, or of `--html=~/report.html`."""
    return Path(os.path.expanduser(text))


def _step_range(text: str) -> tuple[int, int]:
    first, colon, last = text.partition(":")
    if not colon or not all(end.isdecimal() for end in (first, last) if end):
        raise argparse.ArgumentTypeError(
            f"expected steps as FROM:TO, such as 100:110, 100: or :50, not {text!r}"
        )
    start, stop = int(first or 0), min(int(last or sys.maxsize), sys.maxsize)
    if start >= stop:
        raise argparse.ArgumentTypeError(
            f"{text} holds no step, since TO is left out: step {start} alone is {start}:{start + 1}"
        )
    return start, stop
