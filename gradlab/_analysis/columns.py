"""Decides which terms are repeats of one loss, and what each loss is called."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from pathlib import PurePath

from gradlab._analysis.facts import grouped
from gradlab._analysis.reach import Reach
from gradlab._analysis.short_code import short_code
from gradlab._analysis.terms import stem
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record


def columns(record: Record, reaches: list[Reach]) -> list[Reach]:
    """Joins the calls of one line, and gives each result a short name of its own."""
    joined = _same_line(record, reaches)
    for reach in joined:
        reach.name = short_code(reach.name)
    _name_apart(record, joined)
    return joined


def join_repeats(
    record: Record, reaches: Iterable[Reach], sequences: Container[SiteId | None]
) -> list[Reach]:
    """Joins time steps, of which the early ones may not use all that the late ones do.

    A loop over different heads gives losses that each have parameters of their own: those stay.
    `sequences` are the expressions that some passes repeat more often than others.
    """
    reaches, absorbed = list(reaches), set()
    for (name, site), group in grouped(reaches, _expression).items():
        linked = [_linked(record, reach) for reach in group]
        shared = frozenset.intersection(*linked)  # left out, to keep the comparisons short
        firsts: list[tuple[Reach, set[str]]] = []
        for reach, own in zip(group, (names - shared for names in linked), strict=True):
            for first, theirs in firsts:
                if site in sequences or own <= theirs or theirs <= own:
                    first.absorb(reach)
                    first.name = name
                    theirs.update(own)
                    absorbed.add(id(reach))
                    break
            else:
                firsts.append((reach, set(own)))
    return [reach for reach in reaches if id(reach) not in absorbed]


def _expression(reach: Reach) -> tuple[str, SiteId | None]:
    name, site, _ = reach.keys[0]
    return stem(name), site


def _linked(record: Record, reach: Reach) -> frozenset[str]:
    """Names, and not ids: a model that is built anew has other parameters of the same names."""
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
    namesakes = defaultdict(list)
    for reach in reaches:
        namesakes[reach.name].append(reach)
    for name, group in namesakes.items():
        if len(group) == 1:
            continue
        marks = telling_marks(record, [reach.stack for reach in group])
        for reach, mark in zip(group, marks, strict=True):
            reach.name = name + mark


def telling_marks(record: Record, stacks: Sequence[Sequence[SiteId]]) -> list[str]:
    """What tells namesakes apart: the innermost lines that differ, or else numbers."""
    for level in zip(*stacks, strict=False):
        sites = [record.sites[site] for site in level]
        lines = [f" (line {site.line})" for site in sites]
        if len({site.file for site in sites}) > 1:
            lines = [f" ({PurePath(site.file).name}:{site.line})" for site in sites]
        if len(set(lines)) == len(stacks):
            return lines
    return [f"#{number}" for number in range(1, len(stacks) + 1)]
