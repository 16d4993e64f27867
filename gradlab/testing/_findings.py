"""`assert_no_findings`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradlab._support.files import working_folder
from gradlab._support.wording import counted
from gradlab.testing._arguments import checked_trace

if TYPE_CHECKING:
    from gradlab._api.trace import Trace
    from gradlab._rules.finding import Finding
    from gradlab._trace.record import Record


def assert_no_findings(
    trace: "Trace",
    *,
    select: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
) -> None:
    """Assert that `gradlab check` would report no error or warning. Notes never fail.

    It also fails if nothing was checked: no backward pass ran, or no selected rule had its
    evidence. `select` and `ignore` are those of `Trace.findings`.
    """
    __tracebackhide__ = True
    from gradlab._api.report import judged

    summary, findings = judged(checked_trace(trace)._job, select, ignore)
    verdict = summary.verdict
    if faults := verdict.faults:
        reports = [summary.text_of(s).plain for s in findings if s.finding.severity != "note"]
        raise AssertionError(_headed(faults, reports))
    if not verdict.checked:
        reasons = dict.fromkeys(gap.reason for gap in verdict.not_checked)
        raise AssertionError(f"nothing was checked: {'; '.join(reasons)}")


def faults_text(record: "Record", faults: "list[Finding]") -> str:
    """A headline, and each one's report. Empty if there are none."""
    from gradlab._views.finding import finding_text

    reports = [finding_text(record, fault, working_folder()).plain for fault in faults]
    return _headed(faults, reports) if faults else ""


def _headed(faults: "list[Finding]", reports: list[str]) -> str:
    rules = ", ".join(dict.fromkeys(fault.rule for fault in faults))
    return "\n\n".join([f"{counted(len(faults), 'gradient fault')}: {rules}", *reports])
