"""Turns records into the report, files and exit code of `gradlab check`. It runs no script."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.text import Text

from gradlab._analysis.memo import reading
from gradlab._api.report import summarized
from gradlab._check.members import Members, members
from gradlab._check.request import Request
from gradlab._diagnosis.merge import MergedFinding
from gradlab._diagnosis.why import why
from gradlab._launch.backups import HeldBack
from gradlab._launch.blame import Blame
from gradlab._launch.messages import Ending, Outcome
from gradlab._launch.writes import note_outputs
from gradlab._support import outputs
from gradlab._support.commands import ScriptError, UsageError
from gradlab._support.files import strict_json
from gradlab._support.progress import EXIT_CODE, interrupted, stage, working
from gradlab._support.secrets import masked
from gradlab._support.stderr import conclude
from gradlab._support.wording import listing, printable
from gradlab._trace import storage
from gradlab._trace.record import Job, Record
from gradlab._views import annotations
from gradlab._views.annotations import check_json
from gradlab._views.summary import headline, held_back_text, shortfall, summary_text
from gradlab._views.terminal import hanging, rendered, stacked, takes_colour

Show = Callable[[list[Text], str], None]  # is given the report's blocks, and their gist
INCOMPLETE = 4  # the exit code under --strict


def report(
    request: Request,
    record: Record,
    ending: Ending,
    files: HeldBack | None = None,
    show: Show | None = None,
    error: BaseException | None = None,
) -> int:
    """Report on one process. Python has printed the `error`, so only the files repeat it."""
    cause = Blame(ending, (0,) if ending.kind == "failed" else ())
    run = Members([(0, record, request.base)], 1, cause, first_rank=record.rank)
    return _report(request, run, files or HeldBack(), show or print_report, error)


def report_ranks(
    request: Request,
    outcomes: Sequence[Outcome],
    processes: int,
    interruption: Ending | None,
    files: HeldBack | None = None,
    error: BaseException | None = None,
    show: Show | None = None,
    rank: int = 0,
) -> int:
    """Report on several processes, from what each handed in. `rank` is the one that reports."""
    run = members(outcomes, processes, interruption)
    run = replace(run, first_rank=rank or run.first_rank)
    return _report(request, run, files or HeldBack(), show or print_report, error)


@working()
@reading()
def _report(
    request: Request, run: Members, files: HeldBack, show: Show, error: BaseException | None
) -> int:
    """Returns the exit code. A problem with one output is told last, and costs no other."""
    cause, ending = run.cause, run.cause.ending
    asked_for, request = request.outputs, request.for_rank(run.first_rank)
    note_outputs(*request.outputs)
    raised = error is not None and ending.kind == "failed"
    job = run.job(request.arguments, "".join(traceback.format_exception(error)) if raised else "")
    job.held_back = tuple(masked(file, request.arguments) for file in files.files)
    # First, so that it survives whatever follows.
    unsaved = _save(request.save, job) if request.save and job.records else []
    summary, shared = summarized(job, request.rules, {n: base for n, _, base in run.traces})
    ranks, verdict = summary.ranks, summary.verdict
    if request.save and summary.shown and summary.shown.rank != job.lead:
        job.lead = summary.shown.rank
        unsaved = _save(request.save, job)
    problems = [*run.problems, *files.problems, *unsaved, *verdict.bad_comments]
    blocks = [*map(summary.text_of, shared)] if request.format == "full" else []
    answers = {}
    for name in request.why:
        try:
            if ranks and (answer := stage("answering --why", partial(why, summary.furthest, name))):
                answers[name] = answer
                blocks.append(_answer_text(answer))
        except LookupError as unknown:
            problems.append(f"--why: {unknown.args[0]}")

    def results() -> str:
        content = check_json(summary, shared)
        content |= {"ended": ending.kind, "failed_ranks": cause.culprits, "why": answers}
        content["stopped"] = summary.ending or None
        content["incomplete"] = shortfall(summary) or None
        return outputs.results_json(content)

    def sarif() -> str:
        log = annotations.sarif(summary, shared, request.script, request.base, request.version)
        return strict_json(log, indent=2)

    if request.json:
        problems += _write(request.json, outputs.RESULTS, stage("writing the JSON", results))
    if request.sarif:
        problems += _write(request.sarif, outputs.SARIF, stage("writing the SARIF", sarif))
    if request.html:
        from gradlab._views.report.page import report_html

        page = stage("drawing the report", lambda: report_html(request.title, summary, shared))
        problems += _write(request.html, outputs.REPORT, page)
    job.held_back = tuple(files.files)  # the terminal may show an argument
    if ending.traceback:
        blocks.insert(0, Text.from_ansi(ending.traceback.rstrip()))
    blocks.append(summary_text(summary, routes=request.format == "full"))
    if own := [path.name for path in request.outputs if path not in asked_for]:
        apart = f"this report is not rank 0's, so it goes to {listing(own)}"
        blocks.append(hanging("gradlab: ", apart, indent=2))
    blocks += [hanging("gradlab: error: ", problem, indent=2) for problem in problems]

    status = UsageError.exit_code if problems else int(bool(verdict.faults))
    if interrupted():
        status = EXIT_CODE
    elif ending.kind == "signal":
        status = ending.status
    elif ending.kind == "failed" and not summary.explanation:
        status = ScriptError.exit_code
    elif not status and request.strict and shortfall(summary):
        status = INCOMPLETE
        blocks.append(Text(f"gradlab: the check is incomplete, so --strict exits with {status}"))
    gist = "; ".join(filter(None, [headline(summary)[0], summary.ending, *problems]))
    if request.format != "full":
        blocks = _one_line_each(request, shared, blocks)
    show(blocks, printable(gist))
    return status


def held_back_lines(files: HeldBack, base: Path) -> list[str]:
    """What to say of the files that were put back, for a run that has no summary of its own."""
    held = [f"held back {held_back_text(files.files, base)}"] if files.files else []
    return [printable(line) for line in (*held, *files.problems)]


def _one_line_each(
    request: Request, findings: Sequence[MergedFinding], blocks: list[Text]
) -> list[Text]:
    """`--format`: a line for each finding, and then the report's other blocks."""
    line = annotations.concise_line
    if request.format == "github":
        line = annotations.github_line
        blocks = [Text(annotations.without_commands(block.plain)) for block in blocks]
    lines = "\n".join(line(finding, request.script) for finding in findings)
    return [Text(lines), *blocks] if lines else blocks


def _answer_text(answer: str) -> Text:
    lines = []
    for line in answer.splitlines():
        margin = len(line) - len(line.lstrip(" "))
        lines.append(hanging(line[:margin], line[margin:], indent=margin + 2))
    return stacked(lines)


def _save(path: Path, job: Job) -> list[str]:
    """If the records of all the ranks are too large together, the leading one is saved alone."""
    try:
        return _write(path, outputs.TRACE, storage.loadable(job, str(path)))
    except storage.TraceError as error:
        if len(job.records) == 1:
            return [str(error)]
    alone = f"{path} holds only {job.noun} {job.lead}'s trace: all of them would be too large"
    return _save(path, Job.of(job.record)) or [alone]


def _write(path: Path, kind: outputs.OutputKind, content: str | None) -> list[str]:
    """Write one output file. Returns the problem, if there was one."""
    if content is None:
        return [f"{path} was not written, as gradlab was interrupted"]
    try:
        outputs.write_output(path, kind, content)
    except UsageError as error:
        return [str(error)]
    return []


def print_report(blocks: list[Text], gist: str, say: Callable[[str, str], None] = conclude) -> None:
    """Print to stderr, but not through rich, which answers a broken pipe by exiting with 1."""
    colour = takes_colour(sys.stderr)
    say("".join(f"\n{rendered(block, colour)}\n" for block in blocks), gist)
