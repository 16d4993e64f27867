"""The end of a check: what was watched, what was checked, and what was not."""

from collections import Counter
from pathlib import Path
from typing import Any

from rich.text import Text

from gradlab._rules.catalogue import RULES
from gradlab._rules.selection import Verdict
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import ModuleId
from gradlab._trace.record import Record
from gradlab._views.finding import STYLES, finding_json
from gradlab._views.prose import counted, hanging, short_path, stacked

_LISTED = 4


def summary_text(record: Record, verdict: Verdict, base: Path, ending: str = "") -> Text:
    """`ending` says why the script stopped, if it did not run to its end."""
    rows = [("stopped", ending)]
    if verdict.trained:
        silenced = Counter(finding.rule for finding in verdict.silenced)
        rows += [
            ("watched", _watched(record)),
            ("checked", _checked(verdict)),
            ("not checked", "\n".join(_gaps(verdict))),
            ("not seen", "\n".join(_unseen(record, base))),
            ("silenced", ", ".join(f"{count} {rule}" for rule, count in silenced.items())),
        ]
    elif not ending and record.failure is None:
        advice = "gradlab judges gradients, so run the script with the arguments that make it"
        rows.append(("help", f"{advice} train. Processes that it starts are not watched."))
    lines = [hanging(Text(f"  {label:13}", "dim"), text) for label, text in rows if text]
    return stacked([hanging("gradlab: ", *_headline(record, verdict), indent=2), *lines])


def report_json(record: Record, verdict: Verdict, base: Path) -> dict[str, Any]:
    return {
        "steps": record.steps,
        "world_size": record.world_size,
        "findings": [finding_json(record, finding, base) for finding in verdict.findings],
        "not_checked": [{"rule": gap.rule, "reason": gap.reason} for gap in verdict.not_checked],
        "not_seen": _unseen(record, base),
        "silenced": len(verdict.silenced),
    }


def _headline(record: Record, verdict: Verdict) -> tuple[str, str]:
    counts = Counter(finding.severity for finding in verdict.findings)
    found = [counted(counts[kind], kind) for kind in ("error", "warning", "note") if counts[kind]]
    if verdict.faults:
        return ", ".join(found), STYLES[verdict.faults[0].severity]
    if record.failure is not None:
        return f"stopped watching after a fault of its own: {record.failure}", STYLES["warning"]
    if not verdict.trained:
        return "nothing was checked, because no backward pass ran", STYLES["warning"]
    clear = "no gradient faults found" + (" so far" if record.stopped_early else "")
    return ", ".join([clear, *found]), "bold green"


def _watched(record: Record) -> str:
    backwards = sum(isinstance(event, Backward) for event in record.events)
    owners = Counter(
        param.name if param.module is None else _root(record, param.module)
        for param in record.params.values()
        if not param.transient
    )
    roots = {module.name for module in record.modules.values() if module.parent is None}
    models = [
        f"`{name}` ({counted(count, 'parameter')})" if name in roots else f"`{name}`"
        for name, count in owners.items()
    ]
    steppers = dict.fromkeys(e.optimizer for e in record.events if isinstance(e, Step))
    optimizers = ["hand" if key is None else f"`{record.optimizers[key].name}`" for key in steppers]
    lines = [
        f"{counted(record.steps, 'step')}, {counted(backwards, 'backward pass', 'backward passes')}"
    ]
    if models:
        lines.append(_some(models) + (f", updated by {_some(optimizers)}" if optimizers else ""))
    return "\n".join(lines)


def _root(record: Record, key: ModuleId) -> str:
    module = record.modules[key]
    while module.parent is not None:
        module = record.modules[module.parent]
    return module.name


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def _checked(verdict: Verdict) -> str:
    checked = verdict.checked
    if 0 < len(checked) <= _LISTED:
        return ", ".join(checked)
    share = "all" if len(checked) == len(RULES) else f"{len(checked)} of"
    return f"{share} {len(RULES)} rules (`gradlab explain` lists them)"


def _gaps(verdict: Verdict) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for gap in verdict.not_checked:
        by_reason.setdefault(gap.reason, []).append(gap.rule)
    if off := [rule for rule in RULES if rule not in verdict.rules]:
        by_reason["switched off"] = off
    return [f"{_some(rules)}: {reason}" for reason, rules in by_reason.items()]


def _unseen(record: Record, base: Path) -> list[str]:
    lines = []
    for kind, key in record.unseen.items():
        site = None if key is None else record.sites[key]
        lines.append(f"{kind} ({short_path(site.file, base)}:{site.line})" if site else kind)
    return lines
