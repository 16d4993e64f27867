"""What `gradlab check --json` writes."""

from collections.abc import Sequence
from typing import Any

import msgspec

from gradlab._analysis.vitals import vitals
from gradlab._diagnosis.merge import MergedFinding
from gradlab._views.attribution import attribution_json
from gradlab._views.finding import finding_json
from gradlab._views.prose import short_path
from gradlab._views.summary import Summary


def check_json(summary: Summary, findings: Sequence[MergedFinding]) -> dict[str, Any]:
    verdict, table = summary.verdict, summary.routes
    routes = table.records(summary.record)
    for cell in routes:
        cell["file"] = cell["file"] and short_path(cell["file"], summary.base)
    return {
        "steps": summary.furthest.steps,
        "world_size": summary.world_size,
        "processes": summary.job.processes,
        "missing_ranks": summary.missing,
        "shown_rank": summary.shown.rank if summary.shown else None,
        "findings": [
            finding_json(s.source.record, s.finding, s.source.base)
            | ({"ranks": s.ranks} if summary.job.processes > 1 else {})
            for s in findings
        ],
        "not_checked": [{"rule": gap.rule, "reason": gap.reason} for gap in verdict.not_checked],
        "not_seen": summary.unseen,
        "held_back": [short_path(file, summary.base) for file in summary.job.held_back],
        "silenced": len(verdict.silenced),
        "vitals": msgspec.to_builtins(vitals(summary.record)),
        "dumps": [
            {"folder": dump.folder, "step": dump.step, "cause": dump.cause, "error": dump.error}
            for rank in summary.ranks
            for dump in rank.record.dumps
        ],
        "routes": routes,
        "route_caveats": table.caveats,
        "attribution": attribution_json(summary.record),
    }
