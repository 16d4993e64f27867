"""The end of a check: what was watched, what was checked, and what was not."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

from gradlab._analysis.coverage import backward_count, traced_steps
from gradlab._analysis.loops import by_loop
from gradlab._analysis.vitals import Vitals, vitals
from gradlab._diagnosis.merge import PROCESS, RANK, Judged, rank_names
from gradlab._diagnosis.selection import Verdict
from gradlab._rules.catalogue import RULES
from gradlab._trace.events import Step
from gradlab._trace.model import Parameter
from gradlab._trace.record import CELL_MAGIC, CHILD_PROCESSES, COMPILED_REGION, Record
from gradlab._views.attribution import attribution_text
from gradlab._views.finding import STYLES
from gradlab._views.prose import hanging, short_path, stacked
from gradlab._views.routes import routes_text
from gradlab._views.vitals import dumps_text, vitals_rows
from gradlab._wording import counted, listing

_LISTED = 4
_COVERS = "gradient flow and updates; not a wrong formula or wrong labels"
_REASONS = 3  # for what was not checked, in the terminal


@dataclass(frozen=True)
class Summary:
    """All that the closing lines of a check are made from."""

    ranks: Sequence[Judged]  # those that left a trace
    verdict: Verdict  # on all of them
    processes: int = 1
    ending: str = ""  # why the script stopped, if it did not run to its end
    waiting: str = ""  # where the ranks were that did not cause that
    whole_job: bool = False  # it speaks for every rank, and not only for one saved trace
    followed: bool = False  # the script started processes of its own, and they are among `ranks`

    @property
    def noun(self) -> str:
        return next((rank.noun for rank in self.ranks), PROCESS if self.followed else RANK)

    def names(self, numbers: Iterable[int]) -> str:
        return rank_names(numbers, self.noun)

    def source_of(self, record: Record) -> str:
        return self.names([next((r.rank for r in self.ranks if r.record is record), record.rank)])

    @property
    def record(self) -> Record:
        """That of the rank which got furthest."""
        return max((rank.record for rank in self.ranks), key=lambda r: r.steps, default=Record())

    @functools.cached_property
    def vitals(self) -> Vitals:
        return vitals(self.record)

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


def summary_text(summary: Summary, routes: bool = True) -> Text:
    """The tables of routes and attribution, and then the closing lines."""
    base = summary.ranks[0].base if summary.ranks else Path()
    tables = [
        routes_text(summary.record, base) if routes else None,
        attribution_text(summary.record),
    ]
    tables.append(dumps_text([dump for rank in summary.ranks for dump in rank.record.dumps], base))
    return Text("\n\n").join(
        block for block in (*tables, closing_text(summary, brief=True)) if block
    )


def closing_text(summary: Summary, brief: bool = False, with_vitals: bool = True) -> Text:
    record, verdict, ending = summary.record, summary.verdict, summary.ending
    if not ending and record.stopped_early and summary.processes == 1:  # a saved trace
        ending = "early: the trace ends before the script did"
    rows = [("stopped", ending), ("waiting", summary.waiting)]
    rows.append(("processes" if summary.followed else "ranks", _ranks(summary)))
    if verdict.trained:
        silenced = Counter(finding.rule for finding in verdict.silenced)
        rows += [
            ("watched", _watched(record)),
            *(vitals_rows(summary.vitals) if with_vitals else ()),
            ("checked", _checked(verdict)),
            ("covers", _COVERS if not (verdict.faults or shortfall(summary)) else ""),
            ("not checked", "\n".join(_gaps(verdict, brief))),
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
        and not (summary.missing or summary.followed)
        and record.command != (CELL_MAGIC,)
    ):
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
    where = f" {summary.names(rank.rank for rank in failed)}" if summary.processes > 1 else ""
    return f"stopped watching{where} after {failed[0].record.stop_cause}"


def _nothing_checked(summary: Summary) -> str:
    if not summary.ranks:
        return f"nothing was checked, because no {summary.noun} left a trace"
    if not summary.verdict.trained:
        where = " in a watched process" if _unwatched(summary) else ""
        return f"nothing was checked, because no backward pass ran{where}"
    if not summary.verdict.checked and not summary.verdict.findings:
        return "nothing was checked in full, because every rule that is on lacked evidence"
    return ""


def _unwatched(summary: Summary) -> str:
    if summary.missing:
        return f"{summary.names(summary.missing)} left no trace"
    if summary.whole_job and summary.world_size > summary.processes:
        return f"it watched only {summary.processes} of {summary.world_size} ranks"
    if any(CHILD_PROCESSES in rank.record.missed for rank in summary.ranks):
        return "child processes were not watched"
    return ""


def _ungrouped(summary: Summary) -> bool:
    """Processes that the script starts itself may well be meant to train apart."""
    apart = summary.processes > 1 and summary.world_size == 1
    return apart and summary.verdict.trained and not summary.followed


def _ranks(summary: Summary) -> str:
    if summary.processes == 1 and not summary.followed:
        return ""
    lines = [counted(summary.processes, "process")]
    if summary.followed:
        group = ", the ranks of one group" if summary.noun == RANK else ""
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
    return "\n".join(lines)


def _watched(record: Record) -> str:
    steps = counted(record.steps, "step")
    if (traced := traced_steps(record)) is not None and record.steps:
        steps += f" ({traced:,} traced in full)"
    passes = counted(backward_count(record), "backward pass")
    lines = [f"{steps}, {passes}"]
    if (loops := sum(map(bool, map(backward_count, by_loop(record))))) > 1:
        lines[0] = f"{loops} loops in threads, of up to {counted(record.steps, 'step')}; {passes}"
    if record.eager:
        lines[0] += ", with nothing compiled" * (COMPILED_REGION not in record.unseen)
    return "\n".join(filter(None, [*lines, _models(record)]))


def _models(record: Record) -> str:
    """What can be trained, and what updates it. A plain tensor counts only if it is stepped."""
    updates = [event for event in record.events if isinstance(event, Step)]
    held = {record.params[key].name for update in updates for key in update.params}
    owners: dict[str, list[Parameter]] = {}
    for key in record.by_name(
        k for k, info in record.params.items() if not info.transient
    ).values():
        param = record.params[key]
        if param.module is not None:
            owners.setdefault(record.modules[record.lineage(param.module)[0]].name, []).append(
                param
            )
        elif param.name in held or (param.trainable and not param.plain):
            owners[param.name] = [param]
    trained = {name: own for name, own in owners.items() if any(p.trainable for p in own)}
    text = listing([_model(name, params) for name, params in trained.items()], _LISTED)
    steppers = dict.fromkeys(update.optimizer for update in updates)
    optimizers = ["hand" if key is None else f"`{record.optimizers[key].name}`" for key in steppers]
    if trained and optimizers:
        whole = all(p.name in held for own in trained.values() for p in own if p.trainable)
        text += f", updated {'by' if whole else 'in part by'} "
        text += listing([*dict.fromkeys(optimizers)], _LISTED)
    return text


def _model(name: str, params: list[Parameter]) -> str:
    if params[0].module is None:
        return f"`{name}`"
    frozen = sum(not param.trainable for param in params)
    return f"`{name}` ({counted(len(params), 'parameter')}{f', {frozen:,} frozen' * bool(frozen)})"


def _checked(verdict: Verdict) -> str:
    checked = verdict.checked
    if 0 < len(checked) <= _LISTED:
        return ", ".join(checked)
    share = "all" if len(checked) == len(RULES) else f"{len(checked)} of"
    return f"{share} {len(RULES)} rules (`gradlab explain` lists them)"


def _gaps(verdict: Verdict, brief: bool) -> list[str]:
    """A line for each reason. A brief list gives the commonest, and counts the rest."""
    by_reason: dict[str, list[str]] = {}
    for gap in verdict.not_checked:
        by_reason.setdefault(gap.reason, []).append(gap.rule)
    gaps = [*by_reason.items()]
    if brief and len(gaps) > _REASONS + 1:
        gaps.sort(key=lambda gap: -len(gap[1]))
        others = [rule for _, rules in gaps[_REASONS:] for rule in rules]
        reasons = counted(len(gaps) - _REASONS, "more reason")
        gaps[_REASONS:] = [(f"{reasons}, which `--json` and `--html` give", others)]
    if off := [rule for rule in RULES if rule not in verdict.rules]:
        gaps.append(("switched off", off))
    return [f"{listing([*dict.fromkeys(rules)], _LISTED)}: {reason}" for reason, rules in gaps]
