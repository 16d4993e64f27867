"""`assert_trains_only`."""

from collections.abc import Iterable

from gradlab._analysis.facts import Facts
from gradlab._api.trace import Trace
from gradlab._support.name_patterns import fold_names
from gradlab._support.wording import counted, printable, stands_for
from gradlab._trace.record import UNREADABLE, Record
from gradlab.testing._shared import checked_trace

_SHOWN = 20


def assert_trains_only(trace: Trace, *globs: str) -> None:
    """Assert that the parameters which the globs match changed in training, and no other did.

    A glob matches a parameter's name or a module's, with or without the model's own name in front.
    It raises LookupError for a glob that matches nothing, and fails if no update was measured.
    """
    __tracebackhide__ = True
    record = checked_trace(trace)._record
    if not globs:
        raise ValueError('name what should train, as in assert_trains_only(trace, "*.lora_*")')
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError('pass each glob as a string of its own, as in (trace, "*.lora_*", "head")')
    if record.stop_cause:
        raise AssertionError(f"cannot tell: gradlab stopped watching after {record.stop_cause}")
    if UNREADABLE in record.missed.get("weight_changes", ()):
        raise AssertionError(f"cannot tell: gradlab cannot read {UNREADABLE}")
    changed, unsure, trainable = _changes(record)
    known = dict.fromkeys(info.name for info in record.params.values() if info.owned)
    known |= dict.fromkeys(sorted(changed))
    wanted = {name for glob in globs for name in _matching(record, glob, known)}
    still = wanted - changed - unsure
    groups = {
        "changed, but should not": changed - wanted,
        "frozen, but should change": still - trainable,
        "trainable, but did not change": still & trainable,
        "cannot tell, as no step that gave them gradient was traced in full": unsure,
    }
    lines = []
    for title, names in groups.items():
        if names:
            lines += ["", f"  {title}: {counted(len(names), 'parameter')}", *_folded(names, known)]
    if unsure:
        lines += ["", "  To trace every step, use gradlab.watch(deep=True)."]
    if lines:
        headline = f"the parameters that changed are not exactly {', '.join(map(repr, globs))}"
        raise AssertionError("\n".join(map(printable, [headline, *lines])))


def _changes(record: Record) -> tuple[set[str], set[str], set[str]]:
    """The parameters that changed, that may have changed unseen, and that are trainable."""
    run = Facts(record)
    if not any(update.measured for update in run.updates):
        raise AssertionError("nothing was checked: no update of the weights was measured")
    changed = run.written.union(*(update.moved for update in run.updates))
    pushed: dict[bool, set] = {True: set(), False: set()}
    for found in run.ledger.applications:
        if not found.zero and found.param not in found.step.paused:
            pushed[found.step.measured].add(found.param)
    names = {key: info.name for key, info in record.params.items() if not info.transient}
    moved = {names[key] for key in changed if key in names}
    unsure = {names[key] for key in pushed[False] - pushed[True] if key in names}
    return moved, unsure - moved, {names[key] for key in names if record.params[key].trainable}


def _matching(record: Record, glob: str, known: Iterable[str]) -> list[str]:
    found = [name for name in known if stands_for(glob, name)]
    found = found or [name for name in known if stands_for(glob, name.partition(".")[2])]
    return found or [record.params[key].name for key in record.params_called(glob)]


def _folded(names: set[str], known: Iterable[str]) -> list[str]:
    patterns = fold_names(
        [name for name in dict.fromkeys([*known, *names]) if name in names], known
    )
    lines = [
        f"    {pattern} ({len(members):,})" if len(members) > 1 else f"    {pattern}"
        for pattern, members in patterns.items()
    ]
    if hidden := lines[_SHOWN:]:
        lines[_SHOWN:] = [f"    and {counted(len(hidden), 'more pattern')}"]
    return lines
