"""What a rank did to each parameter on the way to a step, in a form that another rank can read."""

import os
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gradlab._trace.events import Backward, Clip, Edit, Gap, Step, Write
from gradlab._trace.model import ParamId, Site, SiteId
from gradlab._trace.record import Record


class History(Struct, array_like=True):
    """One parameter's. Its sites are the last first."""

    at_backward: tuple[float | None, float] | None = None  # the sum, if measured, and the norm
    reduced: list[SiteId] = []
    edited: list[SiteId] = []
    written: list[SiteId] = []


class Place(Struct, array_like=True):
    """A site without its callers, and the text of its statement."""

    site: Site
    lines: dict[int, str]

    @property
    def key(self) -> tuple[str, int, int]:
        """The same on every machine."""
        return os.path.basename(self.site.file), self.site.line, self.site.column


def histories(
    record: Record, step: Step, reduced: Mapping[ParamId, SiteId]
) -> dict[ParamId, History]:
    """Those of the step's parameters, back to its optimizer's previous step."""
    found = {param: History() for param in step.params}
    for param in found.keys() & reduced.keys():
        found[param].reduced.append(reduced[param])
    for event in reversed(record.events):
        if event is step or event.loop != step.loop:
            continue
        if isinstance(event, Gap) or (isinstance(event, Step) and _precedes(event, step)):
            break
        if isinstance(event, Write) and event.site is not None:
            for param in found.keys() & event.params:
                found[param].written.append(event.site)
        for param in found.keys() & event.grads.keys():
            history, stats = found[param], event.grads[param]
            if history.at_backward is not None or stats is None:
                continue
            if isinstance(event, Backward):
                history.at_backward = None if stats.brief else stats.sum, stats.norm
            elif isinstance(event, Edit | Clip) and event.site is not None:
                history.edited.append(event.site)
    return found


def _precedes(earlier: Step, step: Step) -> bool:
    return earlier.effective and earlier.optimizer == step.optimizer


def place_of(record: Record, site: SiteId) -> Place:
    """The innermost of the user's own lines on the site's stack."""
    stack = [record.sites[key] for key in record.stack(site)]
    info = next((info for info in stack if not info.library), stack[0])
    (first, last), text = info.lines, record.sources.get(info.file, {})
    lines = {number: text[number] for number in range(first, last + 1) if number in text}
    return Place(replace(info, caller=None), lines)


def site_of(record: Record, place: Place) -> SiteId:
    """Another rank's place as a site of this record, so that both ranks mark the same line."""
    site = next((key for key, info in record.sites.items() if info == place.site), None)
    if site is None:
        record.sites[site := SiteId(len(record.sites))] = place.site
        record.sources[place.site.file] = place.lines | record.sources.get(place.site.file, {})
    return site
