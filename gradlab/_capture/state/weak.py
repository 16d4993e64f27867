"""Notes on objects that neither keep them alive nor compare them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress, repeat
from operator import call, is_not, itemgetter
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")
_REFERENCE, _NOTE = itemgetter(0), itemgetter(1)


class _NotedReference(weakref.ref):
    """A reference that keeps the note of its object, for after that has died."""

    __slots__ = ("note",)
    note: Any


class WeakTable(Generic[Note]):
    """A note for each object, by identity, which goes when the object does.

    No Python code runs as an object dies: an interrupt that landed there would be ignored, and
    training would go on. So the callbacks are built-ins, and `on_death` waits for `report_deaths`.
    The containers of `weakref` have that fault.
    """

    def __init__(self, on_death: Callable[[Note], None] | None = None) -> None:
        self._rows: dict[int, tuple[weakref.ref[Any], Note, _NotedReference | None]] = {}
        self._on_death = on_death
        self._dead: list[_NotedReference] = []

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, key: object) -> Note | None:
        row = self._rows.get(id(key))
        return None if row is None else row[1]

    def set(self, key: object, note: Note) -> Note:
        noted = None
        if self._on_death is not None:
            noted = _NotedReference(key, self._dead.append)
            noted.note = note
        forget = partial(self._rows.pop, id(key))  # called with the reference, as `pop`'s default
        self._rows[id(key)] = (weakref.ref(key, forget), note, noted)
        return note

    def pop(self, key: object) -> Note | None:
        row = self._rows.pop(id(key), None)
        return None if row is None else row[1]

    def report_deaths(self) -> None:
        """Call `on_death` with the note of each object that has died since the last time."""
        while self._dead and self._on_death is not None:
            self._on_death(self._dead.pop().note)

    def items(self) -> Iterator[tuple[Any, Note]]:
        """The objects that are alive now, with their notes.

        A list of thousands of pairs would set off garbage collections, in every step.
        """
        rows = [*self._rows.values()]
        keys = [*map(call, map(_REFERENCE, rows))]
        return compress(zip(keys, map(_NOTE, rows), strict=True), map(is_not, keys, repeat(None)))

    def items_where(self, wanted: Callable[[Note], object]) -> list[tuple[Any, Note]]:
        """As `items`, but quick where the notes of few objects are wanted."""
        rows = [*self._rows.values()]
        chosen = compress(rows, map(wanted, map(_NOTE, rows)))
        return [(key, note) for ref, note, _ in chosen if (key := ref()) is not None]

    def clear(self) -> None:
        self._rows.clear()
        self.report_deaths()

    @contextmanager
    def released(self, *keys: object) -> Iterator[None]:
        """Drop the weak references for a while: `swap_tensors` refuses a tensor that has one."""
        notes = [(key, self._rows.pop(id(key))[1]) for key in keys if id(key) in self._rows]
        try:
            yield
        finally:
            for key, note in notes:
                self.set(key, note)
