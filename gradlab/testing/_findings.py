"""`assert_no_findings`."""

from collections.abc import Iterable

from gradlab._api.report import judged
from gradlab._api.trace import Trace
from gradlab._support.wording import counted
from gradlab.testing._shared import checked_trace


def assert_no_findings(
    trace: Trace,
    *,
    select: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
) -> None:
    """Assert that `gradlab check` would report no error or warning. Notes never fail.

    It also fails if nothing was checked: no backward pass ran, or no selected rule had its
    evidence. `select` and `ignore` are those of `Trace.findings`.
    """
    __tracebackhide__ = True
    summary, findings = judged(checked_trace(trace)._job, select, ignore)
    verdict = summary.verdict
    if faults := verdict.faults:
        reports = [summary.text_of(s).plain for s in findings if s.finding.severity != "note"]
        rules = ", ".join(dict.fromkeys(fault.rule for fault in faults))
        headline = f"{counted(len(faults), 'gradient fault')}: {rules}"
        raise AssertionError("\n\n".join([headline, *reports]))
    if not verdict.checked:
        reasons = dict.fromkeys(gap.reason for gap in verdict.not_checked)
        raise AssertionError(f"nothing was checked: {'; '.join(reasons)}")
