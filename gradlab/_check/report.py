"""Turns records into the report, files and exit code of `gradlab check`. It runs no script."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.text import Text

from gradlab._check.formats import in_format, sarif_text
from gradlab._check.members import Members, members
from gradlab._check.request import Request
from gradlab._command import file_kinds, outputs
from gradlab._command.errors import ScriptError, UsageError
from gradlab._diagnosis.merge import Judged, merge
from gradlab._diagnosis.selection import Verdict, judge
from gradlab._diagnosis.why import why
from gradlab._files import strict_json
from gradlab._launch.blame import Blame
from gradlab._launch.messages import Ending, Outcome
from gradlab._stderr import conclude
from gradlab._trace import storage
from gradlab._trace.record import Record
from gradlab._views.check_json import check_json
from gradlab._views.finding import finding_text
from gradlab._views.prose import hanging, stacked
from gradlab._views.summary import Summary, headline, shortfall, summary_text
from gradlab._views.terminal import rendered, takes_colour
from gradlab._wording import printable

Show = Callable[[list[Text], str], None]  # is given the report's blocks, and their gist
INCOMPLETE = 4  # the exit code under --strict


def report(request: Request, record: Record, ending: Ending, show: Show | None = None) -> int:
    cause = Blame(ending, (0,) if ending.kind == "failed" else ())
    return _report(request, Members([(0, record, request.base)], 1, cause), show or _show)


def report_ranks(
    request: Request, outcomes: Sequence[Outcome], processes: int, interruption: Ending | None
) -> int:
    return _report(request, members(outcomes, processes, interruption), _show)


def _report(request: Request, job: Members, show: Show) -> int:
    """A mistake that shows only now is told last, and costs none of the run's other results."""
    traces, processes, cause = job.traces, job.processes, job.cause
    saved = traces[0][1] if traces else None
    # First, so that it survives whatever follows.
    unsaved = _save(request.save, saved) if request.save and saved else []
    ranks = [
        Judged(n, record, judge(record, request.rules), base, job.noun)
        for n, record, base in traces
    ]
    verdict, shared = merge(ranks) if ranks else (judge(Record(), request.rules), [])
    if request.save and shared and shared[0].source.record is not saved:
        unsaved = _save(request.save, shared[0].source.record)
    problems = [*job.problems, *unsaved, *verdict.bad_comments]
    blocks = [
        finding_text(
            s.source.record, s.finding, s.source.base, s.ranks if processes > 1 else (), job.noun
        )
        for s in shared
        if request.format == "full"
    ]
    ending = cause.ending
    # A bystander's error does not explain why another rank died.
    suspects = [r.verdict for r in ranks if not cause.culprits or r.rank in cause.culprits]
    stopped = _stopped(ending, suspects)
    summary = Summary(
        ranks, verdict, processes, stopped, cause.waiting, whole_job=True, followed=job.followed
    )
    answers = {}
    for name in request.why if ranks else ():
        try:
            answers[name] = why(summary.record, name)
            blocks.append(_answer_text(answers[name]))
        except LookupError as error:
            problems.append(f"--why: {error.args[0]}")
    if request.json:
        content = check_json(summary, shared)
        content |= {"ended": ending.kind, "failed_ranks": cause.culprits, "why": answers}
        content["incomplete"] = shortfall(summary) or None
        problems += _write(request.json, file_kinds.RESULTS, strict_json(content, indent=2))
    if request.sarif:
        problems += _write(request.sarif, file_kinds.SARIF, sarif_text(request, summary, shared))
    if request.html:
        from gradlab._views.report.page import report_html

        page = report_html(request.title, summary, shared)
        problems += _write(request.html, file_kinds.REPORT, page)
    if ending.traceback:
        blocks.insert(0, Text.from_ansi(ending.traceback.rstrip()))
    blocks.append(summary_text(summary, routes=request.format == "full"))
    blocks += [hanging("gradlab: error: ", problem, indent=2) for problem in problems]

    status = UsageError.exit_code if problems else int(bool(verdict.faults))
    if ending.kind == "signal":
        status = ending.status
    elif ending.kind == "failed" and not _explained(suspects):
        status = ScriptError.exit_code
    elif not status and request.strict and shortfall(summary):
        status = INCOMPLETE
        blocks.append(Text(f"gradlab: the check is incomplete, so --strict exits with {status}"))
    gist = "; ".join(filter(None, [headline(summary)[0], summary.ending, *problems]))
    show(
        blocks if request.format == "full" else in_format(request, shared, blocks), printable(gist)
    )
    return status


def _explained(verdicts: Sequence[Verdict]) -> bool:
    return any(finding.severity == "error" for v in verdicts for finding in v.findings)


def _stopped(ending: Ending, verdicts: Sequence[Verdict]) -> str:
    if ending.kind != "failed":
        return ending.detail
    if _explained(verdicts):
        return f"{ending.detail}; see the error above"
    if any(finding.severity == "error" for v in verdicts for finding in v.silenced):
        return f"{ending.detail}; a silenced error may explain it"
    return f"{ending.detail}, which no rule explains"


def _answer_text(answer: str) -> Text:
    lines = []
    for line in answer.splitlines():
        margin = len(line) - len(line.lstrip(" "))
        lines.append(hanging(line[:margin], line[margin:], indent=margin + 2))
    return stacked(lines)


def _save(path: Path, record: Record) -> list[str]:
    try:
        return _write(path, file_kinds.TRACE, storage.loadable(record, str(path)))
    except storage.TraceError as error:
        return [str(error)]


def _write(path: Path, kind: file_kinds.Kind, content: str) -> list[str]:
    try:
        outputs.require_kind(path, kind)
        outputs.write({path: content})
    except UsageError as error:
        return [str(error)]
    return []


def _show(blocks: list[Text], gist: str) -> None:
    """Rendered first, since rich answers a broken pipe by exiting with 1."""
    colour = takes_colour(sys.stderr)
    conclude("".join(f"\n{rendered(block, colour)}\n" for block in blocks), gist)
