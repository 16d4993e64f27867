"""Writes many dotted names as a few patterns, such as `h.*.attn.c_attn.lora_{A,B}`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

_NUMBERED = re.compile(r"(.*?)(\d+)")
_LONGEST_NUMBERED = 30  # characters; a longer name ends in no index
_WORD_START = re.compile(r".*_|")

Path = tuple[str, ...]


def fold_names(names: Iterable[str], among: Iterable[str] = ()) -> dict[str, list[str]]:
    """Patterns for the names, each with those that it stands for.

    No pattern matches a name that is in `among` but not in `names`. A module that is wholly
    chosen goes by its own name, `*` is every index, `[2-4]` a range, and `{a,b}` a choice.
    """
    chosen = {name: tuple(name.split(".")) for name in names}
    others = [tuple(name.split(".")) for name in among if name not in chosen]
    mixed = {path[:end] for path in others for end in range(len(path) + 1)}
    groups: dict[Path, list[str]] = defaultdict(list)
    for name, path in chosen.items():
        starts = (path[:end] for end in range(1, len(path)))
        groups[next((start for start in starts if start not in mixed), path)].append(name)
    indexes: dict[Path, set[str]] = defaultdict(set)
    for path in (*chosen.values(), *others):
        for place, part in enumerate(path):
            if part.isdecimal():
                indexes[_without_indexes(path[:place])].add(part)
    places = range(max(map(len, groups), default=0) - 1, 0, -1)
    for numbers, place in itertools.product((True, False), places):
        groups = _joined(groups, place, indexes if numbers else None)
    return {".".join(path): members for path, members in groups.items()}


def _without_indexes(path: Path) -> Path:
    return tuple("*" if part.isdecimal() else part for part in path)


def _joined(
    groups: dict[Path, list[str]], place: int, indexes: dict[Path, set[str]] | None
) -> dict[Path, list[str]]:
    """Joins the paths that differ only in this place: in an index, or without `indexes` a word."""
    alike: dict[Hashable, list[Path]] = defaultdict(list)
    for path in groups:
        part = path[place] if place < len(path) else "*"
        joins = part.isdecimal() if indexes is not None else part.isidentifier()
        alike[(path[:place], path[place + 1 :]) if joins else path].append(path)
    joined = {}
    for paths in alike.values():
        first = paths[0]
        if len(paths) > 1:
            parts = [path[place] for path in paths]
            every = indexes is not None and indexes[_without_indexes(first[:place])] == {*parts}
            first = (*first[:place], "*" if every else _choice(parts), *first[place + 1 :])
        joined[first] = [name for path in paths for name in groups[path]]
    return joined


def _choice(parts: list[str]) -> str:
    if len(spans := ranges(parts)) == 1:
        return spans[0]
    start = _WORD_START.findall(shared_start(parts))[0]
    return f"{start}{{{','.join(span.removeprefix(start) for span in spans)}}}"


def common_prefix(names: Sequence[str]) -> str:
    """The modules that hold them all, with the last dot."""
    shared = shared_start([name.removesuffix(".*") for name in names])
    return shared[: shared.rfind(".") + 1]


def shared_start(texts: Sequence[str]) -> str:
    same = itertools.takewhile(lambda chars: len(set(chars)) == 1, zip(*texts, strict=False))
    return "".join(chars[0] for chars in same)


def ranges(names: list[str]) -> list[str]:
    """Writes `layer2`, `layer3` and `layer4` as `layer[2-4]`."""

    def run(pair: tuple[int, str]) -> Hashable:
        match = _NUMBERED.fullmatch(pair[1]) if len(pair[1]) < _LONGEST_NUMBERED else None
        return (match[1], int(match[2]) - pair[0]) if match else pair

    found = []
    for _, group in itertools.groupby(enumerate(names), run):
        first, *rest = (name for _, name in group)
        if rest:
            start = first.rstrip("0123456789")
            first = f"{start}[{first.removeprefix(start)}-{rest[-1].removeprefix(start)}]"
        found.append(first)
    return found
