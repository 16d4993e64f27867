"""What the source calls a tensor, on its way out through the functions that return it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradlab._trace.model import NodeId, SiteId
from gradlab._trace.record import Record

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Written(NamedTuple):
    """The outermost dict key and the outermost variable that a tensor is stored under."""

    key: str | None
    target: str | None
    depth: int  # in calls, of the code that names it, or else of the last that receives it


def written(record: Record, node: NodeId) -> Written:
    stack = record.stack(record.nodes[node].site)
    key = target = None
    level = 0
    for index, (own_key, own_target) in enumerate(_stores(record, stack)):
        if own_key or own_target or not (key or target):
            level = index
        key, target = own_key or key, own_target or target
    return Written(key, target, call_depth(record, stack[level:]))


def _stores(record: Record, stack: list[SiteId]) -> Iterator[tuple[str | None, str | None]]:
    """The key and the variable in each function that the value comes to, innermost first."""
    position = None  # in the tuple that it travels in
    for site in map(record.sites.__getitem__, stack):
        if position is None:
            yield site.key, site.target
        else:
            yield None, site.targets[position] if position < len(site.targets) else None
        if position is None and site.returned_at is not None:
            position = site.returned_at
        elif not site.returned:
            return


def call_of(record: Record, node: NodeId, user: NodeId) -> SiteId | None:
    """The outermost call that returned the node to the code that computes `user` from it."""
    running = record.stack(record.nodes[user].site)
    call, site = None, record.nodes[node].site
    while site is not None and (info := record.sites[site]).returned:
        if info.caller is None or info.caller in running:
            break
        call = site = info.caller
    return call


def shared_depth(record: Record, first: SiteId | None, second: SiteId | None) -> int:
    """How many calls deep the innermost function is that ran during both."""
    return 1 + call_depth(record, set(record.stack(first)[1:]).intersection(record.stack(second)))


def call_depth(record: Record, sites: Iterable[SiteId]) -> int:
    """The calls in a stack, but for comprehensions, which are calls before Python 3.12."""
    return sum(record.sites[site].function not in _COMPREHENSIONS for site in sites)
