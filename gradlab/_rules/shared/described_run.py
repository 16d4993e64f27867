"""The phrases in which findings speak of a run."""

import functools
from collections.abc import Iterable, Iterator

from gradlab._analysis.coverage import steps_around, tracing_options
from gradlab._analysis.evidence import wording
from gradlab._analysis.facts import Facts
from gradlab._analysis.terms import loss_name
from gradlab._analysis.vitals import loss_label, passes_at
from gradlab._rules.finding import Finding, Related, related
from gradlab._support.name_patterns import fold_names, ranges
from gradlab._support.wording import counted, listing, quoted
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import ModuleId, ParamId, SiteId
from gradlab._trace.record import CELL_MAGIC

_LISTED = 4  # names, beyond which `listing` would leave some out
_SAMPLES = 16  # ranges of a dataset's indices that are listed


class DescribedRun(Facts):
    """A rule's one argument: the facts of a run, and phrases that name its parts for the user.

    Phrases put the user's names in `backticks`.
    """

    def names(self, params: Iterable[ParamId]) -> str:
        """The parameters in few words: whole modules by their own name."""
        chosen, names = set(params), []

        @functools.cache
        def is_whole(module: ModuleId, trainable: bool) -> bool:
            """Frozen parameters count as part of a module only when one of them is being named."""
            return (self.contents if trainable else self.all_contents)[module] <= chosen

        for param in sorted(chosen):
            info = self.record.params[param]
            whole = [m for m in self.record.lineage(info.module) if is_whole(m, info.trainable)]
            names.append(self.record.modules[whole[0]].name if whole else info.name)
        if len(names := [*dict.fromkeys(names)]) > _LISTED:
            own = [self.record.params[param].name for param in sorted(chosen)]
            patterns = fold_names(own, among=(info.name for info in self.record.params.values()))
            names = [*patterns] if len(patterns) < _LISTED - 1 else names
        return quoted(names)

    def counted(self, params: Iterable[ParamId]) -> str:
        """Their names, and how many they are."""
        chosen = set(params)
        # Models that were built in turn share their names, and only some of them were kept.
        some = "params" in self.record.folded and len(self.record.by_name(chosen)) < len(chosen)
        count = counted(len(chosen), "parameter")
        return f"{self.names(chosen)} ({f'at least {count}' if some else count})"

    def count_phrase(self, count: int, noun: str) -> str:
        """A count of events, of which a long run has dropped some."""
        return f"at least {counted(count, noun)}" if self.thinned else counted(count, noun)

    def steps_phrase(self, steps: Iterable[int]) -> str:
        """How often something happened, as in "in 3 of 8 steps"."""
        hit, kept = set(steps), {update.step for update in self.updates}
        if len(kept) < self.record.steps:
            first = min(hit & kept or hit)
            return f"in {len(hit & kept)} of the {len(kept)} steps kept, first in step {first}"
        return f"in {len(hit)} of {counted(max(self.record.steps, max(hit) + 1), 'step')}"

    @wording
    def loss_name(self, backward: Backward) -> str:
        """The loss's bare name, to build code from."""
        return loss_name(self.record, self.with_graph(backward))

    @wording
    def loss_label(self, site: SiteId | None) -> tuple[str, float]:
        """What the vitals call this call's loss, and the factor from a pass's value to theirs."""
        return loss_label(self.record, passes_at(self.record, site))

    def loss(self, backward: Backward | None) -> str:
        """Where a gradient came from: a pass's loss or, with no pass, an assignment."""
        return "an assigned gradient" if backward is None else f"`{self.loss_name(backward)}`"

    def updater(self, step: Step) -> str:
        """What took this step."""
        if step.optimizer is None:
            return "the hand-written update"
        return f"`{self.record.optimizers[step.optimizer].name}`"

    def other_lines(
        self, site: SiteId | None, *places: tuple[SiteId | None, str]
    ) -> tuple[Related, ...]:
        """The `related` of a finding at `site`: those of the places that are on another line."""
        return related(*(place for place in places if self.line(place[0]) != self.line(site)))

    def one_per_line(self, findings: Iterable[Finding | None]) -> list[Finding]:
        """The first of the findings on each line."""
        first: dict[object, Finding] = {}
        for finding in filter(None, findings):
            first.setdefault(self.line(finding.site), finding)
        return list(first.values())

    def rerun_advice(self, step: int) -> str:
        """How to run again so that a steady step is traced."""
        first, last = steps_around(step)
        if not self.record.command:
            return f"to find the line, run again under `gradlab.watch(deep=range({first}, {last}))`"
        if self.record.command == (CELL_MAGIC,):
            magic = f"{CELL_MAGIC} --eager" if self.record.eager else CELL_MAGIC
            return f"to find the line, train again under `{magic} --deep {first}:{last}`"
        return f"to find the line, add `{tracing_options(step)}` to your command, before the script"


def batch_lines(backward: Backward) -> Iterator[str]:
    """What is known of the batch that a bad pass was given."""
    for batch in backward.batches:
        if (odd := batch.outlier) is not None:
            known = 0 <= odd.row < len(batch.samples)
            row = f"sample {batch.samples[odd.row]} (row {odd.row})" if known else f"row {odd.row}"
            others = "" if odd.others is None else f"; a typical row reaches {odd.others:.3g}"
            yield f"{row} has {odd.value:.6g} in `{odd.tensor}`{others}"
        if batch.samples:
            spans = [span.strip("[]") for span in ranges([*map(str, batch.samples)])]
            yield f"the batch has the dataset's samples {listing(spans, _SAMPLES)}"
