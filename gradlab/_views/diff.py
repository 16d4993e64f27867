"""The verdict on two runs, as terminal text and as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from gradlab._comparison.result import DiffResult, Parting, share
from gradlab._support.wording import counted, listing
from gradlab._trace.model import Site
from gradlab._trace.record import Record
from gradlab._views.excerpt import Excerpt, Mark, diagnostic_text, excerpts
from gradlab._views.places import short_path, users_call

_STYLES = {"identical": "green", "rounding": "green", "scaled": "yellow", "different": "red"}


@dataclass(frozen=True)
class Diff:
    """A comparison, with the records that its sites are in. Paths are shown relative to `base`."""

    result: DiffResult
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
            if parting.stage:
                when += f", {parting.stage}"
            return f"{parting.message} ({when})"
        steps = counted(result.steps, "step")
        if not result.exact:
            return f"the runs differ by no more than {result.precision} rounding in {steps}"
        what = "losses and gradient norms" if result.by_norms else "weights and gradients"
        return f"the same {what}, bit for bit, in {steps}"

    @property
    def site(self) -> Site | None:
        parting = self.result.parting
        if parting is None or parting.site is None:
            return None
        return self.b.sites[users_call(self.b, parting.site)]

    def excerpts(self) -> list[Excerpt]:
        """The place in B where the runs part, and a cut that only A makes."""
        parting, files = self.result.parting, []
        if parting and self.site:
            files += excerpts(self.b, [Mark(self.site, parting.label)], self.base, " in B")
        if parting and parting.site_in_a is not None:
            cut = self.a.sites[users_call(self.a, parting.site_in_a)]
            files += excerpts(self.a, [Mark(cut, "B has no such cut")], self.base, " in A")
        return files

    def paragraphs(self) -> list[tuple[str, str]]:
        result, parting = self.result, self.result.parting
        if parting is None:
            rows = [("seen:", self._rounding())]
        else:
            rows = [("seen:", line) for line in parting.seen]
            earlier = [counted(parting.step, "earlier step")] if parting.step else []
            rows += [("agrees:", listing([*earlier, *parting.agrees], 9)), ("help:", parting.help)]
            rows.append(("next:", self._closer_look(parting)))
        rows += [("not checked:", note) for note in result.notes]
        return [(heading, text) for heading, text in rows if text]

    def _rounding(self) -> str:
        """How far apart two runs are that agree."""
        gaps = {step: gap for step, gap in self.result.overall.items() if gap.seen}
        if not gaps:
            return ""
        first, last = min(gaps), max(gaps)
        how = ", as measured by perturbing A" if self.result.probed else ""
        line = (
            f"in step {first} the gradient is off by {share(gaps[first].seen)}, where rounding"
            f" explains {share(gaps[first].allowed)}{how}"
        )
        if last > first:
            line += f"; in step {last}, by {share(gaps[last].seen)}"
        return line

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


def diff_text(diff: Diff) -> Text:
    verdict = diff.result.verdict
    style = f"bold {_STYLES[verdict]}"
    return diagnostic_text(verdict, style, diff.headline, diff.excerpts(), diff.paragraphs())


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
