"""What the user asked of a checked run."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """The settled options of one `gradlab check` or `%%gradlab`. Each rank gets a copy."""

    rules: tuple[str, ...]
    title: str  # of the HTML report
    command: tuple[str, ...]  # names the program, for files that people share
    base: Path  # paths are shown relative to it
    arguments: tuple[str, ...] = field(default=(), kw_only=True)  # the script's: perhaps secrets
    # Only the command has these four.
    format: str = field(default="full", kw_only=True)
    sarif: Path | None = field(default=None, kw_only=True)
    script: Path = field(default=Path(), kw_only=True)  # the place of a finding that has no line
    pdb: bool = field(default=False, kw_only=True)
    json: Path | None
    save: Path | None
    html: Path | None
    why: list[str]
    steps: int | None
    deep: tuple[int, int]
    attribute: bool
    strict: bool
    eager: bool = False
    dump: Path | None = None

    @property
    def outputs(self) -> list[Path]:
        return [path for path in (self.json, self.save, self.html, self.sarif) if path]

    @classmethod
    def of(
        cls, args: argparse.Namespace, rules: tuple[str, ...], title: str, *command: str
    ) -> "Request":
        # Absolute, because the script may change directory.
        json, save, html = (path and path.absolute() for path in (args.json, args.save, args.html))
        as_given = args.why, args.steps, args.deep, args.attribute, getattr(args, "strict", False)
        dump = args.dump and args.dump.absolute()
        return cls(rules, title, command, Path.cwd(), json, save, html, *as_given, args.eager, dump)
