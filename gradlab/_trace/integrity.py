"""Checks what a schema cannot: that a loaded record's ids lead somewhere, and never in circles."""

import functools
import itertools
import typing
from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

import msgspec
from msgspec import Struct

from gradlab._trace.events import Attribution
from gradlab._trace.model import ModuleId, NodeId, OptimizerId, ParamId, SiteId
from gradlab._trace.record import Job, Record

_TABLES = {
    SiteId: "sites",
    ParamId: "params",
    ModuleId: "modules",
    OptimizerId: "optimizers",
    NodeId: "nodes",
}
_INT32, _INT64 = 2**31, 2**63
_Collect = Callable[[Any], list[tuple[str, int]]]
_MOST_PROCESSES = 2**20  # a report goes through them all, to name those without a trace


def broken_job(job: Job) -> str | None:
    """The first inconsistency in the job or in one of its records, in words."""
    if not 0 < job.processes <= _MOST_PROCESSES:
        return "the number of processes is out of range"
    if job.whole and not all(0 <= n < job.processes for n in (*job.records, *job.culprits)):
        return "the number of a process is out of range"
    return next(filter(None, map(broken_link, job.records.values())), None)


def broken_link(record: Record) -> str | None:
    """The first inconsistency, in words."""
    for table, key in references(record):
        if key not in getattr(record, table):
            return f"it refers to entry {key} of `{table}`, which is missing"
    for site_id, site in record.sites.items():
        if site.caller is not None and site.caller >= site_id:
            return f"site {site_id} is older than its caller"
    for module_id, link in itertools.product(record.modules, ("parent", "holder")):
        ancestors, above = set(), module_id
        while above is not None:
            if above in ancestors:
                return f"module {module_id} contains itself"
            ancestors.add(above)
            above = getattr(record.modules[above], link)
    for node_id, node in record.nodes.items():
        if any(source >= node_id for source in node.inputs):
            return f"node {node_id} is older than its inputs"
        if node.weights is not None and len(node.weights) != len(node.inputs):
            return f"node {node_id} has not one weight for each input"
    for event in record.events:
        if isinstance(event, Attribution) and not _is_square(event):
            return f"event {event.id} has not one product for each pair of terms"
        if isinstance(event, Attribution) and len(event.keys) not in (0, len(event.terms)):
            return f"event {event.id} has not one key for each term"
        if not _are_rates(event.evidence.get("learning_rates", [])):
            return f"event {event.id} has learning rates that are not numbers"
    curves = (curve for tally in record.tallies.values() for curve in tally.curves)
    if not all(0 < span.count < _INT64 for curve in curves for span in curve.spans):
        return "the count of a curve's span is out of range"
    if any(a.id >= b.id for a, b in itertools.pairwise(record.events)):
        return "its events are out of order"
    for what, number, end in _numbers(record):
        if not 0 <= number < end:
            return f"{what} is out of range"
    return None


def _are_rates(value: Any) -> bool:
    """A rate that was not read is None, and one that is not finite is saved as text."""
    try:
        msgspec.convert(value, list[float | None], strict=False)
    except msgspec.ValidationError:
        return False
    return True


def _numbers(record: Record) -> Iterator[tuple[str, int, int]]:
    """Those that readers count up to or lay text out by, each with its bound."""
    yield "the number of steps", record.steps, _INT64
    yield "the number of ranks", record.world_size, _INT32
    yield "the rank", record.rank, _INT32
    for count in record.folded.values():
        yield "a count of what was folded", count, _INT64
    for site_id, site in record.sites.items():
        for number in (site.line, site.column, site.end_column, *site.lines):
            yield f"a position of site {site_id}", number, _INT32
    for key, param in record.params.items():
        for size in param.shape:
            yield f"the shape of parameter {key}", size, _INT64
    for event in record.events:
        yield f"the step of event {event.id}", event.step, record.steps + 1


def _is_square(event: Attribution) -> bool:
    return all(
        len(event.products.get(param, ())) == len(terms) ** 2
        and all(0 <= term < len(event.terms) for term in terms)
        for param, terms in event.reach.items()
    )


def references(value: Struct, skip: tuple[str, ...] = ()) -> list[tuple[str, int]]:
    """Every (table, id) inside the value, but for those of the tables to `skip`."""
    found: list[tuple[str, int]] = []
    for field, collect in _collectors(type(value), skip):
        if (held := getattr(value, field)) is not None:
            found += collect(held)
    return found


@functools.cache
def _collectors(struct: type, skip: tuple[str, ...]) -> list[tuple[str, _Collect]]:
    fields = ((name, _collector(hint, skip)) for name, hint in _linking_fields(struct))
    return [(name, collect) for name, collect in fields if collect]


def _collector(hint: Any, skip: tuple[str, ...]) -> _Collect | None:
    """What finds the ids in a value with this annotation. None if it can have none."""
    if not _links(hint) or _TABLES.get(hint) in skip:
        return None
    if table := _TABLES.get(hint):
        return lambda key: [] if key is None else [(table, key)]
    origin, parts = typing.get_origin(hint), [h for h in typing.get_args(hint) if h is not ...]
    if origin in (typing.Union, UnionType):
        collect = _collector(next(part for part in parts if _links(part)), skip)
        return collect and (lambda value: [] if value is None else collect(value))
    if origin is None:
        return lambda struct: references(struct, skip)
    inner = [_collector(part, skip) for part in parts]

    def of_items(value: Any) -> list[tuple[str, int]]:
        items = itertools.chain.from_iterable(value.items()) if origin is dict else value
        pairs = zip(items, itertools.cycle(inner)) if value else ()
        return [entry for item, collect in pairs if collect for entry in collect(item)]

    return of_items if any(inner) else None


@functools.cache
def _linking_fields(struct: type) -> list[tuple[str, Any]]:
    return [(name, hint) for name, hint in typing.get_type_hints(struct).items() if _links(hint)]


def _links(hint: Any) -> bool:
    if isinstance(hint, type) and issubclass(hint, Struct):
        return bool(_linking_fields(hint))
    return hint in _TABLES or any(_links(argument) for argument in typing.get_args(hint))
