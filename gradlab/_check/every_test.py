"""`pytest --gradlab`: a plugin that watches each test by itself, and fails it on its findings."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from gradlab._check.watch import WatchOnImport
from gradlab._diagnosis.diagnose import RULE_FAULT
from gradlab._diagnosis.selection import SelectionError, choose, judge, rule_names
from gradlab._support.files import working_folder
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.events import Backward
from gradlab._trace.record import Record
from gradlab._views.finding import finding_text

if TYPE_CHECKING:
    from gradlab._api.trace import Trace


class _TestResult(NamedTuple):
    """What came of watching a test that trained."""

    failure: str  # its errors and warnings, as text
    gap: str  # why having none would not clear it


_PROJECT = pytest.StashKey[tuple[str, ...]]()  # the rules that the settings leave on
_RULES = pytest.StashKey[tuple[str, ...]]()  # those of one test; none if it is not watched
_RESULT = pytest.StashKey[_TestResult]()


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.stash[_PROJECT] = choose(config.rootpath, None, None)
    except SelectionError as error:
        raise pytest.UsageError(f"--gradlab: {error}") from None


@pytest.hookimpl(trylast=True)  # after a skip
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Ignored rules add up over the test, its class and its module. The nearest `watch` wins."""
    ignored, watch = set(), True
    try:
        for marker in reversed([*item.iter_markers("gradlab")]):
            watch = marker.kwargs.get("watch", watch)
            if marker.args or marker.kwargs.keys() - {"ignore", "watch"} or type(watch) is not bool:
                raise SelectionError('it takes ignore="graph-cut", a list of rules, or watch=False')
            ignored.update(rule_names(marker.kwargs.get("ignore", ()), "ignore"))
    except SelectionError as error:
        raise pytest.fail.Exception(f"pytest.mark.gradlab: {error}", pytrace=False) from None
    item.stash[_RULES] = tuple(r for r in item.config.stash[_PROJECT] if watch and r not in ignored)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if not (rules := item.stash.get(_RULES, ())):
        return (yield)
    watch = WatchOnImport(_watching())
    watch.arm()
    try:
        return (yield)
    except BaseException as error:
        watch.record.stopped_early = True
        watch.record.note_error(error)
        raise
    finally:
        watch.stop()
        if result := _judged(watch.record, rules):
            item.stash[_RESULT] = result


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, Any]:
    """Fail a passing test that has findings. Only its report shows if a unittest case passed."""
    report = yield
    if call.when == "call" and (result := item.stash.get(_RESULT, None)):
        del item.stash[_RESULT]
        fails = bool(result.failure) and report.passed and not hasattr(report, "wasxfail")
        if fails:
            report.outcome, report.longrepr = "failed", result.failure
        elif result.failure:
            report.sections.append(("gradlab", result.failure))
        report.gradlab = {"failed": fails, "gap": result.gap}  # plain, for xdist to carry
    return report


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    watched = [(r.nodeid, r.gradlab) for r in reports if hasattr(r, "gradlab")]
    line = "gradlab: nothing was checked, because no test ran a backward pass"
    if watched:
        failed = sum(result["failed"] for _, result in watched)
        line = f"gradlab: watched {counted(len(watched), 'test')} with a backward pass"
        line += f"; findings failed {failed or 'none'}"
    terminalreporter.write_line(line)
    for gap, count in Counter(result["gap"] for _, result in watched if result["gap"]).items():
        first = next(test for test, result in watched if result["gap"] == gap)
        tests = f"{first} and {count - 1:,} more" if count > 1 else first
        terminalreporter.write_line(printable(f"  not checked in full: {tests}: {gap}"))


@contextmanager
def _watching() -> Iterator["Trace"]:
    """A watch that imports torch only when it is entered."""
    from gradlab._api.watching import watching

    with watching(replay=True) as trace:
        yield trace


def _judged(record: Record, rules: tuple[str, ...]) -> _TestResult | None:
    """The result for one test, or None if it ran no backward pass."""
    if not record.stop_cause and not any(isinstance(e, Backward) for e in record.events):
        return None
    verdict = judge(record, rules)
    gap = ""
    if record.stop_cause:
        gap = f"stopped watching after {record.stop_cause}"
    elif broken := [item for item in verdict.not_checked if item.reason.startswith(RULE_FAULT)]:
        gap = f"{broken[0].rule}: {broken[0].reason}"
    elif record.unseen:
        gap = f"could not see {listing(list(record.unseen))}"
    problems = [finding_text(record, fault, working_folder()).plain for fault in verdict.faults]
    if problems:
        broken_rules = ", ".join(dict.fromkeys(fault.rule for fault in verdict.faults))
        problems.insert(0, f"{counted(len(problems), 'gradient fault')}: {broken_rules}")
    return _TestResult("\n\n".join([*problems, *verdict.bad_comments]), gap)
