"""`assert_grad_sums`."""

import cmath
import difflib
from collections.abc import Mapping
from typing import Any

from gradlab._api.trace import Snapshot, Trace
from gradlab._support.wording import listing, stands_for
from gradlab.testing._shared import (
    Failure,
    check_tolerances,
    checked_trace,
    message,
    number,
    tolerance,
)

_Grads = dict[str, Snapshot | None]


def assert_grad_sums(
    trace: Trace,
    expected: Mapping[str, complex | None],
    *,
    check: int = 3,
    step: int = 0,
    optimizer: str | None = None,
    rtol: float = 1e-4,
    atol: float = 0.0,
) -> None:
    """Assert the sum of `.grad`, or that it is None, for each named parameter or module.

    A module's sum is over its parameters that have a gradient; None means that none has one.
    A sum passes if `|observed - expected| <= atol + rtol * |expected|`. None is not zero, and a
    gradient with NaN or Inf in it never passes. `check`, `step` and `optimizer` are those of
    `Trace.grads`.

    Raises LookupError for a name that the trace lacks, or a check that the run never reached,
    and ValueError for a sum in a step that kept only norms.
    """
    __tracebackhide__ = True
    checked_trace(trace)
    if not isinstance(expected, Mapping):
        raise TypeError('expected must be a dict such as {"model.fc.weight": 1.5, "head": None}')
    if not expected:
        raise ValueError("expected is empty, so nothing would be checked")
    check_tolerances(rtol=rtol, atol=atol)
    grads = trace.grads(check=check, step=step, optimizer=optimizer)
    results = [
        _compare(name, _as_number(name, value), _select(grads, name), rtol, atol)
        for name, value in expected.items()
    ]
    if mismatches := [result for result in results if result]:
        headline = f"{len(mismatches)} of {len(results)} gradient sums differ"
        raise AssertionError(message(f"{headline} at Check{check} of step {step}", mismatches))


def _as_number(name: str, value: Any) -> complex | None:
    if value is None:
        return None
    try:
        result = complex(value + 0)  # the addition refuses strings, which complex() would parse
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"expected[{name!r}] must be one number or None, not {value!r}") from None
    return result if result.imag else result.real


def _select(grads: _Grads, name: str) -> _Grads:
    if not isinstance(name, str):
        raise TypeError(f'expected takes names such as "model.fc", not a {type(name).__name__}')
    if found := {key: grad for key, grad in grads.items() if stands_for(name, key)}:
        return found
    paths = [key.split(".") for key in grads]
    known = sorted({".".join(path[: n + 1]) for path in paths for n in range(len(path))})
    nearest = [key for key in known if key.endswith(f".{name}")]
    nearest = nearest or difflib.get_close_matches(name, known, n=1)
    if nearest:
        advice = f"did you mean {' or '.join(map(repr, nearest[:3]))}?"
    else:
        advice = f"the trace has {', '.join(sorted({path[0] for path in paths})) or 'none'}"
    raise LookupError(f"no parameter or module is called {name!r}; {advice}")


def _compare(
    name: str, expected: complex | None, grads: _Grads, rtol: float, atol: float
) -> Failure | None:
    present = {key: grad for key, grad in grads.items() if grad is not None}
    label = name if name in grads else f"{name} (module, {len(grads)} parameter(s))"

    if expected is None:
        if not present:
            return None
        zero = all(grad.zero for grad in present.values())
        note = f"{listing(list(present), 1)}: .grad is {'all zero' if zero else 'set'}, not None"
        try:
            shown = number(sum(grad.sum for grad in present.values()))
        except ValueError:  # only norms were measured, which is enough to tell
            shown = "a gradient"
        return Failure(label, "None", shown, "exact", note)

    observed = sum(grad.sum for grad in present.values()) if present else None
    allowed = atol + rtol * abs(expected)
    if observed is None:
        note = ".grad is None, which is not the same as zero" if expected == 0 else ""
    elif spoiled := [key for key, grad in present.items() if not grad.finite]:
        note = f"{listing(spoiled, 1)}: NaN or Inf never passes"
    elif not cmath.isfinite(expected):
        note = "NaN or Inf never passes"
    elif abs(observed - expected) <= allowed:
        return None
    elif expected == 0 and atol == 0:
        note = "rtol allows nothing around zero: pass atol"
    else:
        note = f"off by {abs(observed - expected):.3g}"
    return Failure(label, number(expected), number(observed), tolerance(allowed, rtol, atol), note)
