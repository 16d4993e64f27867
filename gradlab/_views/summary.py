"""The end of a check: what was watched, what was checked, and what was not."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

from gradlab._analysis.coverage import backward_count, traced_steps
from gradlab._analysis.loops import by_loop
from gradlab._diagnosis.merge import Judged, rank_names
from gradlab._diagnosis.selection import Verdict
from gradlab._rules.catalogue import RULES
from gradlab._trace.events import Step
from gradlab._trace.record import CELL_MAGIC, CHILD_PROCESSES, Record
from gradlab._views.attribution import attribution_text
from gradlab._views.finding import STYLES
from gradlab._views.prose import hanging, short_path, stacked
from gradlab._views.routes import routes_text
from gradlab._wording import counted, listing

_LISTED = 4


@dataclass(frozen=True)
class Summary:
    """All that the closing lines of a check are made from."""

    ranks: Sequence[Judged]  # those that left a trace
    verdict: Verdict  # on all of them
    processes: int = 1
    ending: str = ""  # why the script stopped, if it did not run to its end
    waiting: str = ""  # where the ranks were that did not cause that
    whole_job: bool = False  # it speaks for every rank, and not only for one saved trace

    @property
    def record(self) -> Record:
        """That of the rank which got furthest."""
        return max((rank.record for rank in self.ranks), key=lambda r: r.steps, default=Record())

    @property
    def world_size(self) -> int:
        return max((rank.record.world_size for rank in self.ranks), default=self.processes)

    @property
    def missing(self) -> list[int]:
        return sorted(set(range(self.processes)) - {rank.rank for rank in self.ranks})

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


def summary_text(summary: Summary) -> Text:
    """The tables of routes and attribution, and then the closing lines."""
    base = summary.ranks[0].base if summary.ranks else Path()
    tables = [routes_text(summary.record, base), attribution_text(summary.record)]
    return Text("\n\n").join(block for block in (*tables, closing_text(summary)) if block)


def closing_text(summary: Summary) -> Text:
    record, verdict, ending = summary.record, summary.verdict, summary.ending
    if not ending and record.stopped_early and summary.processes == 1:  # a saved trace
        ending = "early: the trace ends before the script did"
    rows = [("stopped", ending), ("waiting", summary.waiting), ("ranks", _ranks(summary))]
    if verdict.trained:
        silenced = Counter(finding.rule for finding in verdict.silenced)
        rows += [
            ("watched", _watched(record)),
            ("checked", _checked(verdict)),
            ("not checked", "\n".join(_gaps(verdict))),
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
        unwatched = "Processes that it starts are not watched."
        rows.append(("help", f"gradlab judges gradients, so {advice}. {unwatched}"))
    if _unwatched(summary) and not summary.missing and record.command != (CELL_MAGIC,):
        advice = "let `gradlab check --processes N` start the ranks, each with RANK and WORLD_SIZE"
        rows.append(("help", f"to watch every process, {advice}"))
    lines = [hanging(Text(f"  {label:13}", "dim"), text) for label, text in rows if text]
    return stacked([hanging("gradlab: ", *headline(summary), indent=2), *lines])


def headline(summary: Summary) -> tuple[str, str]:
    """The verdict in a few words, and its style."""
    verdict, records = summary.verdict, [rank.record for rank in summary.ranks]
    counts = Counter(finding.severity for finding in verdict.findings)
    found = [counted(counts[kind], kind) for kind in ("error", "warning", "note") if counts[kind]]
    if verdict.faults:
        parts = [", ".join(found), _failure(summary) or _unwatched(summary)]
        return "; ".join(filter(None, parts)), STYLES[verdict.faults[0].severity]
    if no_verdict := _failure(summary) or _nothing_checked(summary):
        return no_verdict, STYLES["warning"]
    partial = summary.missing or any(record.stopped_early for record in records)
    clear = "no gradient faults found" + (" so far" if partial else "")
    if _ungrouped(summary):
        return ", ".join([clear, *found, "but the ranks never formed a group"]), STYLES["warning"]
    if unwatched := _unwatched(summary):
        return ", ".join([clear, *found, f"but {unwatched}"]), STYLES["warning"]
    return ", ".join([clear, *found]), "bold green"


def shortfall(summary: Summary) -> str:
    """Why having no findings would not clear the run. Empty if it would."""
    return _failure(summary) or _nothing_checked(summary) or _unwatched(summary)


def _failure(summary: Summary) -> str:
    failed = [rank for rank in summary.ranks if rank.record.stop_cause]
    if not failed:
        return ""
    where = f" {rank_names(rank.rank for rank in failed)}" if summary.processes > 1 else ""
    return f"stopped watching{where} after {failed[0].record.stop_cause}"


def _nothing_checked(summary: Summary) -> str:
    if not summary.ranks:
        return "nothing was checked, because no rank left a trace"
    if not summary.verdict.trained:
        where = " in a watched process" if _unwatched(summary) else ""
        return f"nothing was checked, because no backward pass ran{where}"
    if not summary.verdict.checked and not summary.verdict.findings:
        return "nothing was checked in full, because every rule that is on lacked evidence"
    return ""


def _unwatched(summary: Summary) -> str:
    if summary.missing:
        return f"{rank_names(summary.missing)} left no trace"
    if summary.whole_job and summary.world_size > summary.processes:
        return f"it watched only {summary.processes} of {summary.world_size} ranks"
    if any(CHILD_PROCESSES in rank.record.missed for rank in summary.ranks):
        return "child processes were not watched"
    return ""


def _ungrouped(summary: Summary) -> bool:
    return summary.processes > 1 and summary.world_size == 1 and summary.verdict.trained


def _ranks(summary: Summary) -> str:
    if summary.processes == 1:
        return ""
    lines = [counted(summary.processes, "process")]
    if _ungrouped(summary):
        lines[0] += (
            " that never formed a process group, so each trained a copy of its own. Call"
            " `init_process_group`, or make an `Accelerator`: on CPU, with `cpu=True`"
        )
    by_steps: dict[int, list[int]] = {}
    for rank in summary.ranks:
        by_steps.setdefault(rank.record.steps, []).append(rank.rank)
    if len(by_steps) > 1:
        lines += [f"{rank_names(on)} made {counted(n, 'step')}" for n, on in by_steps.items()]
    if summary.missing:
        lines.append(f"no trace from {rank_names(summary.missing)}")
    return "\n".join(lines)


def _watched(record: Record) -> str:
    lasting = record.by_name(key for key, info in record.params.items() if not info.transient)
    owners = Counter(
        param.name if param.module is None else record.modules[record.lineage(param.module)[0]].name
        for param in (record.params[key] for key in lasting.values())
    )
    roots = {module.name for module in record.modules.values() if module.parent is None}
    models = [
        f"`{name}` ({counted(count, 'parameter')})" if name in roots else f"`{name}`"
        for name, count in owners.items()
    ]
    updates = [event for event in record.events if isinstance(event, Step)]
    steppers = dict.fromkeys(update.optimizer for update in updates)
    optimizers = ["hand" if key is None else f"`{record.optimizers[key].name}`" for key in steppers]
    steps = counted(record.steps, "step")
    if (traced := traced_steps(record)) is not None and record.steps:
        steps += f" ({traced:,} traced in full)"
    passes = counted(backward_count(record), "backward pass")
    lines = [f"{steps}, {passes}"]
    if (loops := sum(map(bool, map(backward_count, by_loop(record))))) > 1:
        lines[0] = f"{loops} loops in threads, of up to {counted(record.steps, 'step')}; {passes}"
    if models:
        updaters = listing([*dict.fromkeys(optimizers)], _LISTED)
        held = {record.params[key].name for update in updates for key in update.params}
        verb = "updated" if held >= lasting.keys() else "updated in part"
        lines.append(listing(models, _LISTED) + (f", {verb} by {updaters}" if updaters else ""))
    return "\n".join(lines)


def _checked(verdict: Verdict) -> str:
    checked = verdict.checked
    if 0 < len(checked) <= _LISTED:
        return ", ".join(checked)
    share = "all" if len(checked) == len(RULES) else f"{len(checked)} of"
    return f"{share} {len(RULES)} rules (`gradlab explain` lists them)"


def _gaps(verdict: Verdict) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for gap in verdict.not_checked:
        by_reason.setdefault(gap.reason, []).append(gap.rule)
    if off := [rule for rule in RULES if rule not in verdict.rules]:
        by_reason["switched off"] = off
    return [
        f"{listing([*dict.fromkeys(rules)], _LISTED)}: {reason}"
        for reason, rules in by_reason.items()
    ]
