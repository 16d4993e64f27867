"""What the report of a teaching case opens with."""

from dataclasses import dataclass

from gradlab._trace.events import Backward
from gradlab._trace.model import SiteId
from gradlab._views.excerpt import Excerpt, Mark, excerpts
from gradlab._views.summary import Summary


@dataclass(frozen=True)
class Lesson:
    """A case in its own words, and the results as the terminal gives them."""

    title: str
    setting: str
    wiring: str
    text: str
    script: str  # the case's own file, as opposed to the helpers that it calls
    results: str

    def source(self, summary: Summary) -> list[Excerpt]:
        """The script's cuts, losses and calls of backward."""
        record, table = summary.record, summary.routes
        places: list[tuple[SiteId | None, str, bool]] = [
            (cell.site, "gradient stops here", True) for row in table.rows for cell in row.cells
        ]
        places += [(site, "", False) for reach in table.reaches for site in reach.stack[:1]]
        places += [(e.site, "", False) for e in record.events if isinstance(e, Backward)]
        marks = [
            Mark(record.sites[key], label, primary)
            for site, label, primary in dict.fromkeys(places)
            for key in record.stack(site)
            if record.sites[key].file == self.script
        ]
        return excerpts(record, marks, summary.base)
