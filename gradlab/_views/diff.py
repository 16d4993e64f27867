"""The verdict on two runs, as terminal text and as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from gradlab._comparison.result import DiffResult, Parting, share
from gradlab._support.wording import counted, listing
from gradlab._trace.model import Site
from gradlab._views.excerpt import Excerpt, Mark, diagnostic_text, excerpts
from gradlab._views.places import full_place, short_path, users_call

_STYLES = {"identical": "green", "rounding": "green", "different": "red"}  # the others are yellow


@dataclass(frozen=True)
class Diff:
    """A comparison. Paths are shown relative to `base`."""

    result: DiffResult
    base: Path

    @property
    def headline(self) -> str:
        result = self.result
        if (parting := result.parting) is not None:
            when = f"step {parting.step}"
            if parting.last_step is not None:
                when = f"steps {parting.step} to {parting.last_step}"
            place = [when, parting.stage, parting.rank and f"on rank {parting.rank}"]
            return f"{parting.message} ({', '.join(filter(None, place))})"  # type: ignore[arg-type]
        steps = counted(result.steps, "step")
        if result.first_step:
            steps += f" from B's resume at step {result.first_step}"
        if not result.exact:
            off = ", with dropout off in both" * result.dropout_off
            return f"the runs differ by no more than {result.precision} rounding in {steps}{off}"
        what = "losses and gradient norms" if result.by_norms else "weights, gradients and buffers"
        return f"the same {what}, bit for bit, in {steps}"

    @property
    def evidence(self) -> list[str]:
        result, parting = self.result, self.result.parting
        if parting is None:
            return [*result.seen, *self._rounding()]
        first = result.first_step
        resumed = [f"B starts from the weights that A has at step {first}"] * bool(first)
        inner = []
        if parting.site is not None and result.b.sites[parting.site].library:
            place = full_place(result.b, parting.site, self.base)
            inner = [f"inside that call, it is `{result.b.sites[parting.site].code}` at {place}"]
        return [*resumed, *inner, *parting.seen, *result.seen]

    @property
    def help(self) -> list[str]:
        parting = self.result.parting
        return [*filter(None, (parting.help, self._closer_look(parting)))] if parting else []

    @property
    def site(self) -> Site | None:
        parting = self.result.parting
        if parting is None or parting.site is None:
            return None
        return self.result.b.sites[users_call(self.result.b, parting.site)]

    def excerpts(self) -> list[Excerpt]:
        """The place in B where the runs part, and a cut that only A makes."""
        parting, files = self.result.parting, []
        if parting and self.site:
            files += excerpts(self.result.b, [Mark(self.site, parting.label)], self.base, " in B")
        if parting and parting.site_in_a is not None:
            cut = self.result.a.sites[users_call(self.result.a, parting.site_in_a)]
            files += excerpts(self.result.a, [Mark(cut, "B has no such cut")], self.base, " in A")
        return files

    def paragraphs(self) -> list[tuple[str, str]]:
        result, parting = self.result, self.result.parting
        rows = [("seen:", line) for line in self.evidence]
        if parting is not None and not parting.undecided:
            before = parting.step - result.first_step
            earlier = [counted(before, "earlier step")] if before else []
            rows.append(("agrees:", listing([*earlier, *parting.agrees], 9)))
        rows += [("help:", line) for line in self.help]
        rows += [("not checked:", note) for note in result.notes]
        return [(heading, text) for heading, text in rows if text]

    def _rounding(self) -> list[str]:
        """How far apart two runs are that agree, unless a finer precision has told."""
        gaps = {step: gap for step, gap in self.result.overall.items() if gap.seen}
        if not gaps or self.result.settled_in:
            return []
        first, last = min(gaps), max(gaps)
        line = (
            f"in step {first} the gradient is off by {share(gaps[first].seen)}, where rounding"
            f" explains {share(gaps[first].allowed)}"
        )
        return [line + f"; in step {last}, by {share(gaps[last].seen)}" * (last > first)]

    def _closer_look(self, parting: Parting) -> str:
        """How to find the step, the stage and the module, which saved traces do not tell."""
        result = self.result
        if (
            not result.by_norms
            or parting.undecided
            or "sketches" in result.b.missed | result.a.missed
        ):
            return ""
        end = (parting.step if parting.last_step is None else parting.last_step) + 1
        return f"compare the two commands with `gradlab diff --steps {end}`"


def diff_text(diff: Diff) -> Text:
    verdict = diff.result.verdict
    style = f"bold {_STYLES.get(verdict, 'yellow')}"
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
        "evidence": diff.evidence,
        "help": diff.help,
        "precision": result.precision,
        "only_in_a": result.only_in_a,
        "only_in_b": result.only_in_b,
        "not_checked": result.notes,
    }
