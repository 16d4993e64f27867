"""Puts the report together as one HTML file that loads nothing else."""

import html
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import reading
from gradlab._diagnosis.merge import MergedFinding
from gradlab._support.files import strict_json
from gradlab._support.wording import counted, printable
from gradlab._views.report.curves import curves
from gradlab._views.report.findings import card
from gradlab._views.report.graph_choice import GraphChoice
from gradlab._views.report.graphs import graphs
from gradlab._views.report.lesson import Lesson
from gradlab._views.report.losses import heat_map, shares_over_time
from gradlab._views.report.steps import step_through
from gradlab._views.summary import Summary, closing_rows, headline, shortfall
from gradlab._views.vitals import vitals_rows

_ASSETS = Path(__file__).with_name("assets")
_VITALS = 12  # lines of one kind
_SCRIPTS = "vendor/dagre.min common rows charts checks layout camera graph"


@reading()
def report_html(
    title: str, summary: Summary, findings: Sequence[MergedFinding], lesson: Lesson | None = None
) -> str:
    record, base = summary.record, summary.base
    heat, choice = heat_map(record, summary.routes, base), GraphChoice(summary, [*findings])
    own = [shared.finding for shared in findings if shared.source is summary.shown]
    steps = [finding.step for finding in own if finding.severity != "note"]
    data = {
        "checks": step_through(record, base, steps, lesson.script if lesson else None),
        "fault_step": next(iter(steps), None),
        "curves": curves(record),
        "shares": shares_over_time(record, heat),
        "graphs": graphs(summary, findings, choice),
    }
    severities = [shared.finding.severity for shared in findings]
    tone = severities[0] if severities else "note"
    doubtful = shortfall(summary) or summary.job.ended == "failed"
    facts = [
        counted(summary.furthest.steps, "step"),
        counted(
            len(record.by_name(record.params.keys() - mere_inputs(record))), "parameter tensor"
        ),
    ]
    if summary.shown and max(summary.processes, summary.world_size) > 1:
        facts.append(f"tables and curves from {summary.names([summary.shown.rank])}")
    # JSON has "<" only inside strings, where its escape keeps "</script>" from ending the element.
    embedded = strict_json(data).replace("<", "\\u003c")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(prose=_prose, printable=printable, dotted=_dotted)
    return environment.from_string(_asset("page.html")).render(
        title=title,
        headline=headline(summary)[0],
        tone="warning" if doubtful and not summary.verdict.faults else tone,
        facts=[lesson.setting] if lesson else facts,
        lesson=lesson,
        lesson_source=lesson and lesson.source(summary),
        job=summary.job,
        steps=record.steps,
        spots=choice.spots,
        ending=summary.ending,
        closing=closing_rows(summary, with_vitals=False),
        vitals=vitals_rows(summary.vitals, _VITALS),
        findings=[card(shared, summary.processes > 1) for shared in findings],
        heat=heat,
        data=data,
        embedded=Markup(embedded),
        style=Markup(_asset("page.css")),
        licence=Markup(_asset("vendor/dagre.LICENSE")),
        scripts=[Markup(_asset(f"{name}.js")) for name in _SCRIPTS.split()],
    )


def inline_frame(page: str) -> str:
    """For a notebook. The frame keeps the page's styles and scripts apart from the host's."""
    return (
        f'<iframe title="gradlab report" sandbox="allow-scripts" srcdoc="{html.escape(page)}"'
        ' style="width:100%;height:760px;border:1px solid #d9dee5;border-radius:8px"></iframe>'
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _dotted(name: str) -> Markup:
    """A module's name, which may wrap after its dots."""
    return Markup(".<wbr>").join(printable(name).split("."))


def _prose(text: str) -> Markup:
    """A rule's text, with what it put in backticks as code."""
    parts = printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )
