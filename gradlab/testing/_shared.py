"""What the assertions share: checks of their arguments, and how a failure reads."""

import math
from dataclasses import dataclass

from gradlab._api.trace import Trace

_SHOWN = 20


@dataclass(frozen=True)
class Failure:
    """One parameter that fails an assertion, in words."""

    parameter: str
    expected: str
    observed: str
    tolerance: str
    note: str = ""


def message(headline: str, mismatches: list[Failure]) -> str:
    lines = [headline]
    for item in mismatches[:_SHOWN]:
        lines += [
            "",
            f"  parameter: {item.parameter}",
            f"  expected:  {item.expected}",
            f"  observed:  {item.observed}",
            f"  tolerance: {item.tolerance}",
        ]
        if item.note:
            lines.append(f"  note:      {item.note}")
    if hidden := mismatches[_SHOWN:]:
        lines += ["", f"  and {len(hidden)} more: {', '.join(m.parameter for m in hidden)}"]
    return "\n".join(lines)


def number(value: complex | None) -> str:
    return "None" if value is None else f"{value:.9g}"


def tolerance(allowed: float, rtol: float, atol: float) -> str:
    return f"{allowed:.3g} (rtol={rtol:.3g}, atol={atol:.3g})"


def checked_trace(trace: object) -> Trace:
    if not isinstance(trace, Trace):
        raise TypeError(
            "trace must come from gradlab.watch() or the gradlab_trace fixture,"
            f" not be a {type(trace).__name__}"
        )
    return trace


def check_tolerances(**tolerances: float | None) -> None:
    for name, value in tolerances.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number, zero or more, not {value!r}")
