"""Puts the report together as one HTML file that loads nothing else."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import reading
from gradlab._diagnosis.merge import MergedFinding
from gradlab._support.files import strict_json
from gradlab._support.wording import counted
from gradlab._trace.events import Backward
from gradlab._trace.model import SiteId
from gradlab._views.excerpt import Excerpt, Mark, excerpts
from gradlab._views.finding import STYLES, finding_excerpts
from gradlab._views.report.charts import curves, shares_over_time
from gradlab._views.report.graphs import GraphChoice, Spot, graphs
from gradlab._views.report.losses import heat_map
from gradlab._views.report.sight import grids
from gradlab._views.report.steps import step_through
from gradlab._views.report.template import asset, filled
from gradlab._views.summary import Summary, closing_rows, headline
from gradlab._views.vitals import vitals_rows

_VITALS = 12  # lines of one kind
_SCRIPTS = "vendor/dagre.min common rows charts checks layout camera graph"


@dataclass(frozen=True)
class Lesson:
    """A case in its own words, and the results as the terminal gives them."""

    title: str
    setting: str
    wiring: str
    text: str
    script: str  # the case's own file, as opposed to the helpers that it calls
    results: str

    def source(self, summary: Summary) -> list[Excerpt]:
        """The script's cuts, losses and calls of backward."""
        record, table = summary.record, summary.routes
        places: list[tuple[SiteId | None, str, bool]] = [
            (cell.site, "gradient stops here", True) for row in table.rows for cell in row.cells
        ]
        places += [(site, "", False) for reach in table.losses for site in reach.stack[:1]]
        places += [(e.site, "", False) for e in record.events if isinstance(e, Backward)]
        marks = [
            Mark(record.sites[key], label, primary)
            for site, label, primary in dict.fromkeys(places)
            for key in record.stack(site)
            if record.sites[key].file == self.script
        ]
        return excerpts(record, marks, summary.base)


@reading()
def report_html(
    title: str, summary: Summary, findings: Sequence[MergedFinding], lesson: Lesson | None = None
) -> str:
    record, base = summary.record, summary.base
    heat, choice = heat_map(record, summary.routes, base), GraphChoice(summary, [*findings])
    own = [shared.finding for shared in findings if shared.source is summary.shown]
    faults = [finding for finding in own if finding.severity != "note"]
    steps = [finding.step for finding in faults or own]
    data = {
        "checks": step_through(record, base, steps, lesson.script if lesson else None),
        "fault_step": next(iter(steps), None),
        "curves": curves(record),
        "shares": shares_over_time(record, heat),
        "graphs": graphs(summary, findings, choice),
    }
    tone = findings[0].finding.severity if findings else "note"
    doubtful = headline(summary)[1] == STYLES["warning"] or summary.job.ended == "failed"
    tensors = len(record.by_name(record.params.keys() - mere_inputs(record)))
    facts = [counted(summary.furthest.steps, "step"), counted(tensors, "parameter tensor")]
    if summary.shown and max(summary.job.processes, summary.world_size) > 1:
        facts.append(f"tables and curves from {summary.names([summary.shown.rank])}")
    # JSON has "<" only inside strings, where its escape keeps "</script>" from ending the element.
    embedded = strict_json(data).replace("<", "\\u003c")
    return filled(
        "page.html",
        title=title,
        headline=headline(summary)[0],
        tone="warning" if doubtful and not summary.verdict.faults else tone,
        facts=[lesson.setting] if lesson else facts,
        lesson=lesson,
        lesson_source=lesson and lesson.source(summary),
        job=summary.job,
        steps=record.steps,
        ending=summary.ending,
        closing=closing_rows(summary, with_vitals=False),
        vitals=vitals_rows(record, _VITALS),
        findings=[_card(summary, *pair) for pair in zip(findings, choice.spots, strict=True)],
        heat=heat,
        sight=grids(record, {finding.rule for finding in own}),
        data=data,
        embedded=Markup(embedded),
        licence=asset("vendor/dagre.LICENSE"),
        scripts=[asset(f"{name}.js") for name in _SCRIPTS.split()],
    )


def inline_frame(page: str) -> str:
    """For a notebook. The frame keeps the page's styles and scripts apart from the host's."""
    return (
        f'<iframe title="gradlab report" sandbox="allow-scripts" srcdoc="{html.escape(page)}"'
        ' style="width:100%;height:760px;border:1px solid #d9dee5;border-radius:8px"></iframe>'
    )


def _card(summary: Summary, shared: MergedFinding, spot: Spot) -> dict[str, object]:
    record, finding = shared.source.record, shared.finding
    return {
        "finding": finding,
        "ranks": summary.names(shared.ranks) if summary.job.processes > 1 else "",
        "files": finding_excerpts(record, finding, shared.source.base),
        "params": [*record.by_name(finding.params)],
        "spot": spot,
    }
