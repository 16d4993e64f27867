"""Decides which terms are repeats of one loss, and what each loss is called."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from pathlib import PurePath

from gradlab._analysis.reach import Reach
from gradlab._analysis.short_code import short_code
from gradlab._analysis.terms import stem
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record


def columns(
    record: Record, reaches: Iterable[Reach], sequences: Container[SiteId | None]
) -> list[Reach]:
    """Joins repeats, and gives each result a short name of its own.

    `sequences` are the expressions that some passes repeat more often than others.
    """
    joined = _same_line(record, _same_call(record, list(reaches), sequences))
    for reach in joined:
        reach.name = short_code(reach.name)
    _name_apart(record, joined)
    return joined


def _same_call(
    record: Record, reaches: list[Reach], sequences: Container[SiteId | None]
) -> list[Reach]:
    """Joins time steps, of which the early ones may not use all that the late ones do.

    A loop over different heads gives losses that each have parameters of their own: those stay.
    """
    groups: dict[Hashable, list[Reach]] = defaultdict(list)
    kept = []
    for reach in reaches:
        name, site, _ = reach.keys[0]
        group, own = groups[stem(name), site], _linked(record, reach)
        for first in group:
            theirs = _linked(record, first)
            if site in sequences or own <= theirs or theirs <= own:
                first.absorb(reach)
                first.name = stem(name)
                break
        else:
            group.append(reach)
            kept.append(reach)
    return kept


def _linked(record: Record, reach: Reach) -> frozenset[str]:
    return frozenset(record.by_name([*reach.reached, *reach.hidden]))


def _same_line(record: Record, reaches: list[Reach]) -> list[Reach]:
    """Joins the calls of one expression from different places, if their routes are the same."""
    merged: dict[Hashable, Reach] = {}
    for reach in reaches:
        place = [(record.sites[s].file, record.sites[s].line) for s in reach.stack[:1]]
        cut = frozenset(record.by_name(reach.cut.keys() - reach.reached))
        frozen = frozenset(record.by_name(reach.frozen - reach.reached))
        key = (reach.name, tuple(place), _linked(record, reach), cut, frozen)
        if (first := merged.setdefault(key, reach)) is not reach:
            first.absorb(reach)
    return list(merged.values())


def _name_apart(record: Record, reaches: list[Reach]) -> None:
    """Tell namesakes apart by the innermost lines that differ, or else by number."""
    namesakes = defaultdict(list)
    for reach in reaches:
        namesakes[reach.name].append(reach)
    for name, group in namesakes.items():
        if len(group) == 1:
            continue
        marks = [f"#{number}" for number in range(1, len(group) + 1)]
        for level in zip(*(reach.stack for reach in group), strict=False):
            sites = [record.sites[site] for site in level]
            lines = [f" (line {site.line})" for site in sites]
            if len({site.file for site in sites}) > 1:
                lines = [f" ({PurePath(site.file).name}:{site.line})" for site in sites]
            if len(set(lines)) == len(group):
                marks = lines
                break
        for reach, mark in zip(group, marks, strict=True):
            reach.name = name + mark
