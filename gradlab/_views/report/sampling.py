"""Keeps the page small however long the run was."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` evenly spaced items, the first and the last among them."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")
