"""Collects what a script measured. `gradlab run` shows the script's variable `report`."""

import math
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar


@dataclass
class Report:
    folder: ClassVar[Path] = Path("gradlab-out")  # for figures; a lab's --out sets it

    sections: list[dict[str, Any]] = field(default_factory=list)
    claims: list[dict[str, Any]] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # for the JSON only
    files: dict[str, str] = field(default_factory=dict)  # what the script wrote, by label

    def section(
        self,
        title: str,
        text: str = "",
        *,
        quote: str = "",
        columns: Sequence[str] = (),
        rows: Iterable[Sequence[object]] = (),
    ) -> None:
        """Add a paragraph, with someone else's words or a table below it."""
        cells = [[_cell(value) for value in row] for row in rows]
        self.sections.append(
            {"title": title, "text": text, "quote": quote, "columns": [*columns], "rows": cells}
        )

    def figure(self, figure: Any, name: str = "", *, script: str = "") -> None:
        """Write a matplotlib Figure as a PNG named after the script. A second one needs `name`."""
        script = script or sys.argv[0]  # which in a notebook is the kernel's launcher
        stem = "-".join(filter(None, [Path(script).stem.replace("_", "-"), name]))
        path = self.folder / f"{stem}.png"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=110)
        except OSError as error:
            print(f"error: cannot write to {path}: {error.strerror}", file=sys.stderr)
            sys.exit(2)
        self.files[name or "figure"] = str(path)

    def equal(self, claim: str, measured: float, expected: float) -> None:
        self._claim(claim, measured, "=", expected, measured == expected)

    def at_most(self, claim: str, measured: float, limit: float) -> None:
        self._claim(claim, measured, "<=", limit, measured <= limit)

    def above(self, claim: str, measured: float, limit: float) -> None:
        self._claim(claim, measured, ">", limit, measured > limit)

    def show(self) -> int:
        """Print as plain text, and return the exit status: 1 if a claim failed."""
        failed = not all(claim["holds"] for claim in self.claims)
        if not failed and os.environ.get("RANK", "0") != "0":
            return 0  # rank 0 says the same
        for section in self.sections:
            print(*filter(None, (section[key] for key in ("title", "text", "quote"))), sep="\n")
            table = [section["columns"], *section["rows"]]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            for row in filter(None, table):
                print("  ".join(map(str.ljust, row, widths)).rstrip())
            print()
        for claim in self.claims:
            verdict = "holds" if claim["holds"] else "FAILS"
            print(verdict, "{claim}: {measured:g} {relation} {expected:g}".format(**claim))
        for label, path in self.files.items():
            print(f"{label}: {path}")
        return int(failed)

    def _claim(
        self, claim: str, measured: float, relation: str, expected: float, holds: bool
    ) -> None:
        self.claims.append(
            {
                "claim": claim,
                "measured": float(measured),
                "relation": relation,
                "expected": float(expected),
                "holds": bool(holds) and math.isfinite(measured),
            }
        )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4e}"
    return f"{value:,}" if type(value) is int else str(value)
