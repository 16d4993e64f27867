"""Counts and lists in English, for the rules and the views."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listing(items: list[str], most: int = 3) -> str:
    """As in `a, b and c`. Past `most` items the rest are counted, unless only one is left."""
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
