"""How views name a place in the source: its file and line, its code, and the user's call."""

from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from gradlab._support.user_files import as_imported
from gradlab._support.wording import printable
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record


def short_path(file: str, base: Path) -> str:
    path = Path(file)
    return str(path.relative_to(base)) if path.is_relative_to(base) else file


def brief_places(record: Record, sites: Iterable[SiteId]) -> dict[SiteId, str]:
    """`line 7` if all are in one file of the user's, or else with enough of each file's path."""
    found = {key: record.sites[key] for key in sites}
    # This flavour of path splits at both separators: a trace can come from any system.
    paths = {site.file: PureWindowsPath(site.file).parts for site in found.values()}
    if len(paths) == 1 and not any(site.library for site in found.values()):
        return {key: f"line {site.line}" for key, site in found.items()}
    names = {}
    for file, parts in paths.items():
        others = [other for name, other in paths.items() if name != file]
        lengths = (n for n in range(1, len(parts)) if all(o[-n:] != parts[-n:] for o in others))
        names[file] = "/".join(parts[-next(lengths, len(parts)) :])
    return {key: f"{names[site.file]}:{site.line}" for key, site in found.items()}


def full_place(record: Record, key: SiteId | None, base: Path) -> str:
    """`file:line`. A library's file is given from its package down."""
    if key is None:
        return ""
    site = record.sites[key]
    file = as_imported(site.file) if site.library else site.file
    return printable(f"{short_path(file, base)}:{site.line}")


def code_at(record: Record, key: SiteId | None) -> str:
    """The site's whole line."""
    if key is None:
        return ""
    site = record.sites[key]
    return printable(record.sources.get(site.file, {}).get(site.line, site.code).strip())


def users_call(record: Record, key: SiteId) -> SiteId:
    """For a line in a library, the user's call that led there. Otherwise the site itself."""
    return next((site for site in record.stack(key) if not record.sites[site].library), key)
