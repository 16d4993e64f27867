"""Joins the verdicts on the ranks of one job, so that each fault is told once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradlab._diagnosis.diagnose import urgency
from gradlab._diagnosis.selection import Verdict
from gradlab._rules.finding import Finding, NotChecked
from gradlab._trace.record import Record

# What the members of a job are called: "process" where the script started them, in no one group.
RANK, PROCESS = "rank", "process"


@dataclass(frozen=True)
class Judged:
    """One rank's record, and the verdict on it."""

    rank: int
    record: Record
    verdict: Verdict
    base: Path  # the rank's working folder, which may differ between machines
    noun: str = RANK


@dataclass(frozen=True)
class MergedFinding:
    """A finding, and the ranks that have it."""

    finding: Finding  # as the lowest rank has it; its ids belong to `source.record`
    source: Judged
    ranks: list[int]


def merge(ranks: Sequence[Judged]) -> tuple[Verdict, list[MergedFinding]]:
    """The job's verdict, and where each of its findings comes from. Needs one rank at least."""
    merged = _distinct(ranks, lambda verdict: verdict.findings)
    silenced = _distinct(ranks, lambda verdict: verdict.silenced)
    verdict = Verdict(
        rules=ranks[0].verdict.rules,
        trained=any(rank.verdict.trained for rank in ranks),
        findings=[item.finding for item in merged],
        silenced=[item.finding for item in silenced],
        not_checked=_not_checked(ranks),
        bad_comments=list(dict.fromkeys(c for rank in ranks for c in rank.verdict.bad_comments)),
    )
    return verdict, merged


def rank_names(ranks: Iterable[int], noun: str = RANK) -> str:
    """As in "rank 1", "ranks 0, 1" and "ranks 0-6, 9"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs]
    plural = "" if sum(map(len, runs)) == 1 else "es" if noun == PROCESS else "s"
    return f"{noun}{plural} {', '.join(parts)}"


def _distinct(
    ranks: Sequence[Judged], pick: Callable[[Verdict], list[Finding]]
) -> list[MergedFinding]:
    found: dict[Hashable, MergedFinding] = {}
    for rank in ranks:
        repeats: Counter[Hashable] = Counter()  # one rank's own findings never fold together
        for finding in pick(rank.verdict):
            key = _identity(rank, finding)
            repeats[key] += 1
            merged = found.setdefault((key, repeats[key]), MergedFinding(finding, rank, []))
            merged.ranks.append(rank.rank)
    return sorted(found.values(), key=lambda merged: urgency(merged.finding))


def _identity(rank: Judged, finding: Finding) -> Hashable:
    """What makes two ranks' findings one. Not the message, whose numbers may differ."""
    place = None
    if finding.site is not None:
        site = rank.record.sites[finding.site]
        place = Path(site.file).name, site.line, site.column  # the folder differs between machines
    names = frozenset(rank.record.params[param].name for param in finding.params)
    return finding.rule, finding.severity, place, names


def _not_checked(ranks: Sequence[Judged]) -> list[NotChecked]:
    holders: dict[tuple[str, str], set[int]] = {}
    for rank in ranks:
        for item in rank.verdict.not_checked:
            holders.setdefault((item.rule, item.reason), set()).add(rank.rank)
    not_checked = []
    for (rule, reason), on in holders.items():
        where = f" (on {rank_names(on, ranks[0].noun)})" if len(on) < len(ranks) else ""
        not_checked.append(NotChecked(rule, reason + where))
    return not_checked
