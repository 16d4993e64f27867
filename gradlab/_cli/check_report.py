"""Turns a record into the report, files and exit code of `gradlab check`. It runs no script."""

import sys
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gradlab._cli import outputs
from gradlab._cli.ending import Ending
from gradlab._cli.errors import ScriptError, UsageError
from gradlab._rules.selection import Verdict, judge
from gradlab._rules.why import why
from gradlab._trace import storage
from gradlab._trace.files import strict_json
from gradlab._trace.record import Record
from gradlab._views.finding import finding_text
from gradlab._views.prose import hanging, stacked
from gradlab._views.summary import report_json, summary_text


@dataclass(frozen=True)
class Request:
    rules: tuple[str, ...]
    base: Path  # paths are shown relative to it
    json: Path | None = None
    save: Path | None = None
    why: tuple[str, ...] = ()


def report(request: Request, record: Record, ending: Ending) -> int:
    """A mistake that shows only now is told last, and costs none of the run's other results."""
    problems = []
    if request.save:  # first, so that it survives whatever follows
        problems += _write(request.save, storage.dumps(record))
    verdict = judge(record, request.rules)
    problems += verdict.bad_comments
    blocks = [finding_text(record, finding, request.base) for finding in verdict.findings]
    answers = {}
    for name in request.why:
        try:
            answers[name] = why(record, name)
            blocks.append(_answer_text(answers[name]))
        except LookupError as error:
            problems.append(f"--why: {error.args[0]}")
    if request.json:
        content = report_json(record, verdict, request.base)
        content |= {"ended": ending.kind, "why": answers}
        problems += _write(request.json, strict_json(content, indent=2))
    blocks.append(summary_text(record, verdict, request.base, _stopped(ending, verdict)))
    _show([*blocks, *(hanging("gradlab: error: ", problem, indent=2) for problem in problems)])

    if ending.kind == "signal":
        return 128 + ending.signal
    if ending.kind == "failed" and not _explained(verdict):
        return ScriptError.exit_code
    return UsageError.exit_code if problems else int(bool(verdict.faults))


def _explained(verdict: Verdict) -> bool:
    return any(finding.severity == "error" for finding in verdict.findings)


def _stopped(ending: Ending, verdict: Verdict) -> str:
    if ending.kind != "failed":
        return ending.detail
    if _explained(verdict):
        return f"{ending.detail}; see the error above"
    if any(finding.severity == "error" for finding in verdict.silenced):
        return f"{ending.detail}; a silenced error may explain it"
    return f"{ending.detail}, which no rule explains"


def _answer_text(answer: str) -> Text:
    lines = []
    for line in answer.splitlines():
        margin = len(line) - len(line.lstrip(" "))
        lines.append(hanging(line[:margin], line[margin:], indent=margin + 2))
    return stacked(lines)


def _write(path: Path, content: str) -> list[str]:
    try:
        outputs.write({path: content})
    except UsageError as error:
        return [str(error)]
    return []


def _show(blocks: list[Text]) -> None:
    if sys.stderr is None or sys.stderr.closed:
        return
    # The views have folded their own text.
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
    for block in blocks:
        console.print()
        console.print(block)
