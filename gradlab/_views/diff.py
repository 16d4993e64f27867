"""The verdict on two runs, as terminal text and as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from gradlab._comparison.result import Comparison, Parting, share
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.model import Site, SiteId
from gradlab._trace.record import Record
from gradlab._views.excerpt import FRAME, Mark, bar, excerpt
from gradlab._views.prose import hanging, short_path, stacked

_STYLES = {"identical": "green", "rounding": "green", "scaled": "yellow", "different": "red"}


@dataclass(frozen=True)
class Diff:
    """A comparison, with the records that its sites are in. Paths are shown relative to `base`."""

    result: Comparison
    a: Record
    b: Record
    base: Path

    @property
    def headline(self) -> str:
        result = self.result
        if (parting := result.parting) is not None:
            when = f"step {parting.step}"
            if parting.last_step is not None:
                when = f"steps {parting.step} to {parting.last_step}"
            return f"{parting.message} ({when}{f', {parting.stage}' if parting.stage else ''})"
        steps = counted(result.steps, "step")
        if not result.exact:
            return f"the runs differ by no more than {result.precision} rounding in {steps}"
        what = "losses and gradient norms" if result.by_norms else "weights and gradients"
        return f"the same {what}, bit for bit, in {steps}"

    @property
    def site(self) -> Site | None:
        parting = self.result.parting
        return None if parting is None else _users_site(self.b, parting.site)

    def excerpts(self) -> list[tuple[str, Site, str, Record]]:
        """The run's letter, the place, its label and its record."""
        if (parting := self.result.parting) is None:
            return []
        places = [
            ("B", self.site, parting.label, self.b),
            ("A", _users_site(self.a, parting.site_in_a), "B has no such cut", self.a),
        ]
        return [(run, site, label, record) for run, site, label, record in places if site]

    def paragraphs(self) -> list[tuple[str, str]]:
        result, parting = self.result, self.result.parting
        rows = [("seen:", line) for line in (parting.seen if parting else self._gaps())]
        if parting is not None:
            earlier = [counted(parting.step, "earlier step")] * bool(parting.step)
            rows += [("agrees:", listing([*earlier, *parting.agrees], 9)), ("help:", parting.help)]
            rows.append(("next:", self._closer_look(parting)))
        rows += [("not checked:", note) for note in result.notes]
        return [(heading, text) for heading, text in rows if text]

    def _gaps(self) -> list[str]:
        gaps = {step: gap for step, gap in self.result.overall.items() if gap.seen}
        if not gaps:
            return []
        first, last = min(gaps), max(gaps)
        how = ", as measured by perturbing A" if self.result.probed else ""
        line = (
            f"in step {first} the gradient is off by {share(gaps[first].seen)}, where rounding"
            f" explains {share(gaps[first].allowed)}{how}"
        )
        return [line + (f"; in step {last}, by {share(gaps[last].seen)}" if last > first else "")]

    def _closer_look(self, parting: Parting) -> str:
        """How to find the step, the stage and the module, if they are not known."""
        if any("sketches" in record.missed for record in (self.a, self.b)):
            return ""
        if not self.result.by_norms and parting.step in self.b.sketches:
            tapped = [n for n, s in self.b.sketches.items() if not all(t.is_data for t in s.taps)]
            if parting.stage not in (None, "backward") or parting.step in tapped or not tapped:
                return ""
        end = (parting.step if parting.last_step is None else parting.last_step) + 1
        advice = f"compare the two commands with `gradlab diff --steps {end}`"
        if parting.last_step is not None:
            advice += f", and begin each with `--deep {parting.step}:{end}`"
        return advice


def _users_site(record: Record, site: SiteId | None) -> Site | None:
    """People seldom edit an installed library."""
    stack = [record.sites[key] for key in record.stack(site)]
    return next((info for info in stack if not info.library), stack[0] if stack else None)


def diff_text(diff: Diff) -> Text:
    style = f"bold {_STYLES[diff.result.verdict]}"
    places = diff.excerpts()
    gutter = len(str(max((max(site.line, site.lines[1]) for _, site, _, _ in places), default=0)))
    title = Text.assemble((diff.result.verdict, style), ": ")
    rows = [hanging(title, diff.headline, "bold", indent=gutter + 3)]
    for run, site, label, record in places:
        place = f"{short_path(site.file, diff.base)}:{site.line}:{site.column + 1}"
        rows.append(Text.assemble((f"{'':{gutter}}--> ", FRAME), printable(place), f" in {run}"))
        lines = excerpt(record.sources.get(site.file, {}), [Mark(site, label, "^", style)], gutter)
        rows += [bar(gutter), *lines, bar(gutter)]
    for heading, text in diff.paragraphs():
        lead = Text.assemble((f"{'':{gutter}} = ", FRAME), (heading, "bold"), " ")
        rows.append(hanging(lead, text))
    return stacked(rows)


def diff_json(diff: Diff) -> dict[str, Any]:
    result, parting, site = diff.result, diff.result.parting, diff.site
    return {
        "verdict": result.verdict,
        "step": parting and parting.step,
        "stage": parting and parting.stage,
        "factor": parting and parting.factor,
        "module": parting and parting.module,
        "file": site and short_path(site.file, diff.base),
        "line": site and site.line,
        "parameters": parting.parameters if parting else [],
        "steps": result.steps,
        "last_step": parting and parting.last_step,
        "message": diff.headline,
        "precision": result.precision,
        "only_in_a": result.only_in_a,
        "only_in_b": result.only_in_b,
        "not_checked": result.notes,
    }
