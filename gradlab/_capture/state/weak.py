"""Notes on objects that neither keep them alive nor compare them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

Note = TypeVar("Note")


class WeakTable(Generic[Note]):
    """A note for each object, by identity, which goes when the object does."""

    def __init__(self, on_death: Callable[[Note], None] | None = None) -> None:
        self._rows: dict[int, tuple[weakref.ref[Any], Note]] = {}
        self._on_death = on_death

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, key: object) -> Note | None:
        row = self._rows.get(id(key))
        return None if row is None else row[1]

    def set(self, key: object, note: Note) -> Note:
        address, rows, on_death = id(key), self._rows, self._on_death

        def forget(_: object) -> None:
            if rows.pop(address, None) is not None and on_death is not None:
                on_death(note)

        rows[address] = (weakref.ref(key, forget), note)
        return note

    def items(self) -> list[tuple[Any, Note]]:
        """The objects that are alive, with their notes."""
        return [(key, note) for ref, note in [*self._rows.values()] if (key := ref()) is not None]

    def clear(self) -> None:
        self._rows.clear()

    @contextmanager
    def released(self, *keys: object) -> Iterator[None]:
        """Drop the weak references for a while: `swap_tensors` refuses a tensor that has one."""
        notes = [(key, self._rows.pop(id(key))[1]) for key in keys if id(key) in self._rows]
        try:
            yield
        finally:
            for key, note in notes:
                self.set(key, note)
