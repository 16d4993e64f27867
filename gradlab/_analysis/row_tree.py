"""The tree of modules and parameters that every table takes its rows from."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gradlab._analysis.facts import grouped
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record

_MAX_ROWS = 24


@dataclass(eq=False)
class Part:
    """A module, a parameter, or several siblings that share a row."""

    name: str
    paths: dict[ParamId, list[str]]  # the names of the parts that lead down to each parameter
    members: tuple[str, ...] = ()  # the siblings, if it stands for several

    @cached_property
    def params(self) -> tuple[ParamId, ...]:
        return tuple(self.paths)

    @cached_property
    def children(self) -> list["Part"]:
        paths: dict[str, dict[ParamId, list[str]]] = defaultdict(dict)
        for param, path in self.paths.items():
            if path:
                paths[path[0]][param] = path[1:]
        return [Part(name, own) for name, own in paths.items()]

    def split(self) -> list["Part"]:
        """What it opens into: none, or several. Wrappers of a single child are passed over."""
        parts = self.children
        while len(parts) == 1:
            parts = parts[0].children
        return parts


def module_tree(record: Record, params: Iterable[ParamId]) -> Part:
    """The root above the modules that hold these parameters."""
    paths = {}
    for param in params:
        info = record.params[param]
        modules = (record.modules[key] for key in record.lineage(info.module))
        paths[param] = [*(module.name or module.type for module in modules), info.name]
    return Part("", paths)


def name_tree(params: dict[str, ParamId]) -> Part:
    """The root above the dotted prefixes of these names, whether or not those are modules."""
    return Part(
        "", {key: [*accumulate(name.split("."), "{}.{}".format)] for name, key in params.items()}
    )


def choose_rows(
    root: Part, should_open: Callable[[Part], bool], likeness: Callable[[Part], Hashable]
) -> list[Part]:
    """Open the tree from the top, wherever it `should_open` and the table has room.

    Where there is too little room, siblings of equal `likeness` share a row.
    """
    single, rows = _fit(root.children, likeness, _MAX_ROWS)
    pending = deque(single)
    while pending:
        part = pending.popleft()
        room = _MAX_ROWS - len(rows) - len(pending)
        if part.split() and should_open(part):
            single, shared = _fit(part.split(), likeness, room)
            if 1 < len(single) + len(shared) <= room:
                pending += single
                rows += shared
                continue
        rows.append(part)
    return sorted(rows, key=lambda part: part.params)


def _fit(
    parts: list[Part], likeness: Callable[[Part], Hashable], room: int
) -> tuple[list[Part], list[Part]]:
    """The siblings that keep a row each, and the shared rows. The largest groups share first."""
    if len(parts) <= room:
        return parts, []
    single = {part.name: part for part in parts}
    shared: list[Part] = []
    for alike in sorted(grouped(parts, likeness).values(), key=len, reverse=True):
        if len(alike) == 1 or len(single) + len(shared) <= room:
            break
        names = tuple(part.name for part in alike)
        paths = {p: [name, *path] for name in names for p, path in single.pop(name).paths.items()}
        shared.append(Part(f"{names[0]} and {len(names) - 1} more", paths, names))
    return [*single.values()], shared
