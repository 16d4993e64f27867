"""`assert_no_findings`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradlab._files import working_folder
from gradlab._wording import counted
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
    from gradlab._api.findings import verdict_on

    record = checked_trace(trace)._record
    verdict = verdict_on(record, select, ignore)
    if faults := verdict.faults:
        raise AssertionError(faults_text(record, faults))
    if not verdict.checked:
        reasons = dict.fromkeys(gap.reason for gap in verdict.not_checked)
        raise AssertionError(f"nothing was checked: {'; '.join(reasons)}")


def faults_text(record: "Record", faults: "list[Finding]") -> str:
    """A headline, and each one's report. Empty if there are none."""
    from gradlab._views.finding import finding_text

    rules = ", ".join(dict.fromkeys(fault.rule for fault in faults))
    reports = [finding_text(record, fault, working_folder()).plain for fault in faults]
    headline = f"{counted(len(faults), 'gradient fault')}: {rules}"
    return "\n\n".join([headline, *reports]) if faults else ""
