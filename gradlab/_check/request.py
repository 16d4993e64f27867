"""What the user asks of a checked run: the options that `gradlab check` and `%%gradlab` share."""

import argparse
import os
import sys
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from gradlab._support.commands import UsageError, file_path, positive
from gradlab._support.outputs import rank_file


@dataclass(frozen=True)
class Request:
    """The settled options of one `gradlab check` or `%%gradlab`. Each rank gets a copy."""

    rules: tuple[str, ...]
    title: str  # of the HTML report
    command: tuple[str, ...]  # names the program, for files that people share
    base: Path  # paths are shown relative to it
    arguments: tuple[str, ...] = ()  # the script's, which may be secrets
    script: Path = Path()  # the place of a finding that has no line
    version: str = ""  # gradlab's, for the SARIF log
    _: KW_ONLY  # Each of the rest holds the option of the same name.
    steps: int | None = None
    deep: tuple[int, int] = (0, 0)
    attribute: bool = False
    replay: bool = True
    eager: bool = False
    why: list[str] = field(default_factory=list)
    strict: bool = False
    pdb: bool = False
    format: str = "full"
    json: Path | None = None
    save: Path | None = None
    html: Path | None = None
    sarif: Path | None = None
    dump: Path | None = None

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.json, self.save, self.html, self.sarif) if path]

    def for_rank(self, rank: int) -> "Request":
        """With output files of this rank's own."""
        paths = {name: getattr(self, name) for name in ("json", "save", "html", "sarif")}
        own: dict[str, Any] = {name: rank_file(path, rank) for name, path in paths.items() if path}
        return replace(self, **own)

    @classmethod
    def of(
        cls, args: argparse.Namespace, rules: tuple[str, ...], title: str, *command: str
    ) -> "Request":
        """From parsed options. Paths become absolute, because the script may change directory."""
        names = {option.name for option in fields(cls) if option.kw_only} & vars(args).keys()
        options = {name: getattr(args, name) for name in names}
        for name, value in options.items():
            if isinstance(value, Path):
                options[name] = value.absolute()
        return cls(rules, title, command, Path.cwd(), **options)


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
        "--no-replay",
        dest="replay",
        action="store_false",
        help="do not replay a forward pass to see which predictions depend on which inputs",
    )
    add(
        "--eager",
        action="store_true",
        help="run torch.compile'd code uncompiled, to see inside it; can change random numbers",
    )
    add("--html", type=file_path, metavar="FILE", help="also write the report as one HTML file")
    add("--json", type=file_path, metavar="FILE", help="also write the findings as JSON")
    add("--save", type=file_path, metavar="FILE", help="save the trace, for gradlab.load")
    add(
        "--dump",
        type=file_path,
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
    """Refuse, before the run, each output file that could not or must not be written."""
    from gradlab._support import outputs

    taken: dict[str, str] = {}
    if dump := getattr(args, "dump", None):
        outputs.require_folder(dump)
        taken[os.path.realpath(dump)] = "dump"
    for option, kind in (
        ("json", outputs.RESULTS),
        ("save", outputs.TRACE),
        ("html", outputs.REPORT),
        ("sarif", outputs.SARIF),
    ):
        if path := getattr(args, option, None):
            outputs.require_output(path, kind, script)
            if (other := taken.setdefault(os.path.realpath(path), option)) != option:
                raise UsageError(f"--{other} and --{option} both name {path}")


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
