"""The end of a check: what was watched, what was checked, and what was not."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from gradlab._analysis.dependence import proved
from gradlab._analysis.learning import Learning
from gradlab._analysis.route_table import RouteTable, route_table
from gradlab._diagnosis.diagnose import INTERRUPTED
from gradlab._diagnosis.merge import RANK, Judged, MergedFinding, rank_names
from gradlab._diagnosis.selection import Verdict
from gradlab._rules.catalogue import RULES, stage_of
from gradlab._support.progress import interrupted, stage
from gradlab._support.wording import counted, listing, printable, quoted
from gradlab._trace.events import Backward
from gradlab._trace.record import CELL_MAGIC, CHILD_PROCESSES, Job, Record
from gradlab._views.attribution import attribution_text
from gradlab._views.finding import STYLES, finding_text
from gradlab._views.places import short_path
from gradlab._views.routes import routes_text
from gradlab._views.stages import learning_clause, unseen_stages, worst_loss
from gradlab._views.terminal import hanging, stacked
from gradlab._views.vitals import dumps_text, vitals_rows, watched_text

_LISTED, _LISTED_IN_FULL = 4, 100
_SOUND = ("learns", "falls", "short")  # the states of a loss that give no cause for doubt
_REASONS = 3  # for what was not checked, in the terminal


@dataclass(frozen=True)
class Summary:
    """A judged job. The terminal, the JSON and the HTML all take their facts from it."""

    ranks: Sequence[Judged]  # those that left a trace
    verdict: Verdict  # on all of them
    job: Job = field(default_factory=lambda: Job(whole=False))

    def names(self, numbers: Iterable[int]) -> str:
        return rank_names(numbers, self.job.noun)

    def text_of(self, shared: MergedFinding) -> Text:
        source, ranks = shared.source, shared.ranks if self.job.processes > 1 else ()
        return finding_text(source.record, shared.finding, source.base, ranks, self.job.noun)

    @property
    def explanation(self) -> str:
        """The rule whose error explains a failure. Only the ranks that failed count."""
        errors = (f.rule for v in self._suspects for f in v.findings if f.severity == "error")
        return next(errors, "")

    @property
    def _suspects(self) -> list[Verdict]:
        culprits = self.job.culprits
        return [rank.verdict for rank in self.ranks if not culprits or rank.rank in culprits]

    @property
    def ending(self) -> str:
        """Why the script stopped, if it did not run to its end."""
        job, record = self.job, self.record
        if not job.whole and record.stopped_early:
            early = "early: the trace ends before the script did"
            return f"at {record.error}" if record.error else early
        if job.ended != "failed":
            return job.detail
        if self.explanation:
            return f"{job.detail}; see the {self.explanation} error"
        if any(finding.severity == "error" for v in self._suspects for finding in v.silenced):
            return f"{job.detail}; a silenced error may explain it"
        return f"{job.detail}, which no rule explains"

    @property
    def furthest(self) -> Record:
        return max((rank.record for rank in self.ranks), key=lambda r: r.steps, default=Record())

    @functools.cached_property
    def shown(self) -> Judged | None:
        """The rank that the tables are of: the lowest with the first finding, or the furthest."""
        if self.verdict.findings:
            first = self.verdict.findings[0]
            return next(r for r in self.ranks if any(f is first for f in r.verdict.findings))
        # Of a pipeline's stages, only the last has the loss.
        return max(self.ranks, key=lambda r: (r.record.steps, _has_loss(r.record)), default=None)

    @property
    def base(self) -> Path:
        return self.shown.base if self.shown else Path()

    @functools.cached_property
    def routes(self) -> RouteTable:
        return route_table(self.record)

    @property
    def record(self) -> Record:
        return self.shown.record if self.shown else Record()

    @property
    def world_size(self) -> int:
        return max((rank.record.world_size for rank in self.ranks), default=self.job.processes)

    @property
    def missing(self) -> list[int]:
        expected = range(self.job.processes if self.job.whole else 0)
        return sorted(set(expected) - {rank.rank for rank in self.ranks})

    @property
    def unseen(self) -> list[str]:
        """Each kind of code that ran out of sight, with the first place where it did."""
        lines: dict[str, str] = {}
        for rank in self.ranks:
            for kind, key in rank.record.unseen.items():
                site = None if key is None else rank.record.sites[key]
                place = f" ({short_path(site.file, rank.base)}:{site.line})" if site else ""
                lines.setdefault(kind, kind + place)
        return list(lines.values())


def traceback_text(summary: Summary) -> Text:
    return stacked([Text(printable(line)) for line in summary.job.traceback.split("\n")])


def summary_text(summary: Summary, routes: bool = True) -> Text:
    """The tables of routes and attribution, and then the closing lines."""
    record, base = summary.record, summary.base
    table = stage("following the routes", lambda: summary.routes) if routes else None
    blocks = [
        routes_text(record, base, table) if table else None,
        stage("adding up the attribution", lambda: attribution_text(record)),
        dumps_text([dump for rank in summary.ranks for dump in rank.record.dumps], base),
        closing_text(summary, brief=True),
    ]
    return Text("\n\n").join(block for block in blocks if block)


def closing_text(summary: Summary, brief: bool = False) -> Text:
    rows = closing_rows(summary, brief, with_vitals=not interrupted())
    lines = [hanging(Text(f"  {label:13}", "dim"), text) for label, text in rows]
    return stacked([hanging("gradlab: ", *headline(summary), indent=2), *lines])


def closing_rows(
    summary: Summary, brief: bool = False, with_vitals: bool = True
) -> list[tuple[str, str]]:
    """Labels and their text. A `brief` list counts what it has no room to name."""
    record, verdict, ending = summary.furthest, summary.verdict, summary.ending
    rows = [("stopped", ending), ("waiting", summary.job.waiting)]
    most = _LISTED if brief else _LISTED_IN_FULL
    if files := summary.job.held_back:
        rows.append(("held back", held_back_text(files, summary.base, most)))
    rows.append(("processes" if summary.job.followed else "ranks", _ranks(summary)))
    if verdict.trained:
        silenced = Counter(finding.rule for finding in verdict.silenced)
        rows.append(("watched", watched_text(record, most)))
        if with_vitals:
            rows += vitals_rows(summary.record)
        rows += [
            ("proved", ", ".join(proved([rank.record for rank in summary.ranks]))),
            ("checked", _checked(verdict)),
            ("covers", _covers(summary) if not (verdict.faults or shortfall(summary)) else ""),
            ("not checked", "\n".join(_not_checked(verdict, brief))),
            ("not seen", "\n".join(summary.unseen)),
            ("silenced", ", ".join(f"{count} {rule}" for rule, count in silenced.items())),
        ]
    elif CHILD_PROCESSES in record.missed:
        rows.append(("not seen", "\n".join(summary.unseen)))
    elif summary.ranks and not ending and record.stop_cause is None:
        advice = (
            f"put `{CELL_MAGIC}` on the cell that trains"
            if record.command == (CELL_MAGIC,)
            else "run the script with the arguments that make it train"
        )
        rows.append(("help", f"gradlab judges gradients, so {advice}"))
    if (
        _unwatched(summary)
        and not (summary.missing or summary.job.followed or _one_of_several(summary))
        and record.command != (CELL_MAGIC,)
    ):
        advice = "start the ranks with `gradlab check --processes N` or `gradlab check torchrun`"
        rows.append(("help", f"to watch every process, {advice}"))
    return [(label, text) for label, text in rows if text]


def _covers(summary: Summary) -> str:
    unseen = listing(unseen_stages(summary.record))
    return (f"saw {unseen}; " if unseen else "") + "a wrong formula is beyond gradlab"


def held_back_text(files: Sequence[str], base: Path, most: int = _LISTED) -> str:
    names = quoted((short_path(file, base) for file in files), most)
    return f"the changes to {names}: a stopped run replaces no file that was there before it"


def headline(summary: Summary) -> tuple[str, str]:
    """The verdict in a few words, and its style."""
    verdict, records = summary.verdict, [rank.record for rank in summary.ranks]
    counts = Counter(finding.severity for finding in verdict.findings)
    found = [counted(counts[kind], kind) for kind in ("error", "warning", "note") if counts[kind]]
    where = f": look at the {stage}" if (stage := look_at(summary)) else ""
    if verdict.faults:
        parts = [", ".join(found) + where, _failure(summary) or _unwatched(summary)]
        return "; ".join(filter(None, parts)), STYLES[verdict.faults[0].severity]
    if no_verdict := _failure(summary) or _nothing_checked(summary):
        return no_verdict, STYLES["warning"]
    partial = summary.missing or any(record.stopped_early for record in records)
    text = "no gradient faults found" + (" so far" if partial else "")
    if doubt := "the ranks never formed a group" if _ungrouped(summary) else _unwatched(summary):
        text += f", but {doubt}"
    loss = _worst(summary)
    is_failing = loss is not None and loss.state not in _SOUND
    if loss is not None and (is_failing or not (doubt or found)):
        text += f", {learning_clause(summary.record, loss)}"
    is_clear = not found and (loss is None or loss.state == "learns")
    style = (
        STYLES["warning"] if doubt or is_failing else "bold green" if is_clear else STYLES["note"]
    )
    return "; ".join([text, *found]) + where, style


def _worst(summary: Summary) -> Learning | None:
    return None if interrupted() else worst_loss(summary.record)


def look_at(summary: Summary) -> str | None:
    """The stage of the first finding. With none, it is None unless a loss is in doubt."""
    if summary.verdict.findings:
        return stage_of(summary.verdict.findings[0])
    if (loss := _worst(summary)) is None or loss.state in _SOUND:
        return None
    return "learning" if summary.record.steps else "optimizer"


def shortfall(summary: Summary) -> str:
    """Why having no findings would not clear the run. Empty if it would."""
    return _failure(summary) or _nothing_checked(summary) or _unwatched(summary)


def _failure(summary: Summary) -> str:
    failed = [rank for rank in summary.ranks if rank.record.stop_cause]
    if not failed:
        cut_short = any(gap.reason.startswith(INTERRUPTED) for gap in summary.verdict.not_checked)
        return INTERRUPTED if cut_short else ""
    where = f" {summary.names(rank.rank for rank in failed)}" if summary.job.processes > 1 else ""
    return f"stopped watching{where} after {failed[0].record.stop_cause}"


def _nothing_checked(summary: Summary) -> str:
    if not summary.ranks:
        return f"nothing was checked, because no {summary.job.noun} left a trace"
    if not summary.verdict.trained:
        where = " in a watched process" if _unwatched(summary) else ""
        return f"nothing was checked, because no backward pass ran{where}"
    if not summary.verdict.checked and not summary.verdict.findings:
        return "nothing was checked in full, because every rule that is on lacked evidence"
    return ""


def _unwatched(summary: Summary) -> str:
    if summary.missing:
        return f"{summary.names(summary.missing)} left no trace"
    if summary.job.culprits and summary.job.ended == "finished":
        return f"{summary.names(summary.job.culprits)} failed"
    if _one_of_several(summary):
        return f"the trace holds only rank {summary.record.rank} of {summary.world_size} ranks"
    if summary.world_size > summary.job.processes:
        return f"it watched only {summary.job.processes} of {summary.world_size} ranks"
    if any(CHILD_PROCESSES in rank.record.missed for rank in summary.ranks):
        return "child processes were not watched"
    return ""


def _one_of_several(summary: Summary) -> bool:
    """Whether the trace is one rank's alone, as from `Trace.save` or a `--save` in mid-run."""
    return not summary.job.whole and summary.world_size > 1


def _ungrouped(summary: Summary) -> bool:
    """Whether the ranks that gradlab started trained apart. A script's own children may do so."""
    apart = summary.job.processes > 1 and summary.world_size == 1
    return apart and summary.verdict.trained and not summary.job.followed


def _has_loss(record: Record) -> bool:
    return any(type(event) is Backward and event.value is not None for event in record.events)


def _ranks(summary: Summary) -> str:
    if summary.job.processes == 1 and not summary.job.followed:
        return ""
    lines = [counted(summary.job.processes, "process")]
    if summary.job.followed:
        group = ", the ranks of one group" if summary.job.noun == RANK else ""
        lines[0] = f"followed the script into {lines[0]}{group}"
    if _ungrouped(summary):
        lines[0] += (
            " that never formed a process group, so each trained a copy of its own. Call"
            " `init_process_group`, or make an `Accelerator`: on CPU, with `cpu=True`"
        )
    by_steps: dict[int, list[int]] = {}
    for rank in summary.ranks:
        by_steps.setdefault(rank.record.steps, []).append(rank.rank)
    if len(by_steps) > _LISTED:
        lines.append(f"they made {min(by_steps):,} to {counted(max(by_steps), 'step')}")
    elif len(by_steps) > 1:
        lines += [f"{summary.names(on)} made {counted(n, 'step')}" for n, on in by_steps.items()]
    if summary.missing:
        lines.append(f"no trace from {summary.names(summary.missing)}")
    if summary.shown and len(summary.ranks) > 1 and summary.verdict.trained:
        lines.append(f"tables and figures are from {summary.names([summary.shown.rank])}")
    return "\n".join(lines)


def _checked(verdict: Verdict) -> str:
    checked = verdict.checked
    if 0 < len(checked) <= _LISTED:
        return ", ".join(checked)
    share = "all" if len(checked) == len(RULES) else f"{len(checked)} of"
    return f"{share} {len(RULES)} rules (`gradlab explain` lists them)"


def _not_checked(verdict: Verdict, brief: bool) -> list[str]:
    """A line for each reason. A brief list gives the commonest, and counts the rest."""
    by_reason: dict[str, list[str]] = {}
    for gap in verdict.not_checked:
        by_reason.setdefault(gap.reason, []).append(gap.rule)
    skipped = [reason for reason in by_reason if reason.startswith(INTERRUPTED)]
    in_full = [f"{listing(by_reason.pop(reason), len(RULES))}: {reason}" for reason in skipped]
    gaps = [*by_reason.items()]
    if brief and len(gaps) > _REASONS + 1:
        gaps.sort(key=lambda gap: -len(gap[1]))
        others = [rule for _, rules in gaps[_REASONS:] for rule in rules]
        reasons = counted(len(gaps) - _REASONS, "more reason")
        gaps[_REASONS:] = [(f"{reasons}, which `--json` and `--html` give", others)]
    if off := [rule for rule in RULES if rule not in verdict.rules]:
        gaps.append(("switched off", off))
    most = _LISTED if brief else _LISTED_IN_FULL
    return in_full + [f"{listing([*dict.fromkeys(rules)], most)}: {why}" for why, rules in gaps]
