"""`--format` and `--sarif`: the report of `gradlab check`, for other programs to read."""

from collections.abc import Sequence

from rich.text import Text

from gradlab import __version__
from gradlab._check.request import Request
from gradlab._diagnosis.merge import MergedFinding
from gradlab._support.files import strict_json
from gradlab._views import annotations
from gradlab._views.summary import Summary


def in_format(
    request: Request, findings: Sequence[MergedFinding], blocks: list[Text]
) -> list[Text]:
    """A line for each finding, and then the report's other blocks."""
    line = annotations.concise_line
    if request.format == "github":
        line = annotations.github_line
        blocks = [Text(annotations.without_commands(block.plain)) for block in blocks]
    lines = "\n".join(line(finding, request.script) for finding in findings)
    return [Text(lines), *blocks] if lines else blocks


def sarif_text(request: Request, summary: Summary, findings: Sequence[MergedFinding]) -> str:
    log = annotations.sarif(summary, findings, request.script, request.base, __version__)
    return strict_json(log, indent=2)
