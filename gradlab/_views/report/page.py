"""Puts the report together as one HTML file that loads nothing else."""

import html
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from gradlab._diagnosis.merge import MergedFinding
from gradlab._files import strict_json
from gradlab._views.report.findings import card
from gradlab._views.report.graphs import graphs
from gradlab._views.report.losses import heat_map, shares_over_time
from gradlab._views.report.steps import curves, step_through
from gradlab._views.summary import Summary, closing_text, headline, shortfall
from gradlab._wording import counted, printable

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("vendor/dagre.min.js", "common.js", "charts.js", "checks.js", "layout.js", "graph.js")


def report_html(title: str, summary: Summary, findings: Sequence[MergedFinding]) -> str:
    record, base, table = summary.record, summary.base, summary.routes
    data = {
        "checks": step_through(record, base),
        "curves": curves(record),
        "shares": shares_over_time(record, table),
        "graphs": graphs(record, base, findings),
    }
    severities = [shared.finding.severity for shared in findings]
    tone = severities[0] if severities else "note"
    facts = [
        counted(record.steps, "step"),
        counted(sum(not param.transient for param in record.params.values()), "parameter tensor"),
    ]
    if summary.shown and max(summary.processes, summary.world_size) > 1:
        facts.append(f"tables and graph from {summary.names([summary.shown.rank])}")
    # JSON has "<" only inside strings, where its escape keeps "</script>" from ending the element.
    embedded = strict_json(data).replace("<", "\\u003c")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(prose=_prose, printable=printable)
    return environment.from_string(_asset("page.html")).render(
        title=title,
        headline=headline(summary)[0],
        tone="warning" if shortfall(summary) and not summary.verdict.faults else tone,
        facts=facts,
        ending=summary.ending,
        summary=closing_text(summary).plain,
        findings=[card(shared, summary.processes > 1) for shared in findings],
        heat=heat_map(record, table, base),
        data=data,
        embedded=Markup(embedded),
        style=Markup(_asset("page.css")),
        licence=Markup(_asset("vendor/dagre.LICENSE")),
        scripts=[Markup(_asset(name)) for name in _SCRIPTS],
    )


def inline_frame(page: str) -> str:
    """For a notebook. The frame keeps the page's styles and scripts apart from the host's."""
    return (
        f'<iframe title="gradlab report" sandbox="allow-scripts" srcdoc="{html.escape(page)}"'
        ' style="width:100%;height:760px;border:1px solid #d9dee5;border-radius:8px"></iframe>'
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _prose(text: str) -> Markup:
    """A rule's text, with what it put in backticks as code."""
    parts = printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )
