"""The report on one record, for those that hold a trace and not a running job."""

from pathlib import Path

from gradlab._api.findings import verdict_on
from gradlab._diagnosis.merge import Judged, MergedFinding, merge
from gradlab._diagnosis.selection import Names
from gradlab._files import working_folder
from gradlab._trace.record import Record
from gradlab._views.summary import Summary


def judged(
    record: Record, select: Names | None = None, base: Path | None = None
) -> tuple[Summary, list[MergedFinding]]:
    """Raises SelectionError for a setting or an ignore comment that cannot be obeyed."""
    ranks = [
        Judged(record.rank, record, verdict_on(record, select, None), base or working_folder())
    ]
    verdict, findings = merge(ranks)
    return Summary(ranks, verdict), findings
