"""Checks the arguments that the assertions share."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradlab._api.trace import Trace


def checked_trace(trace: object) -> "Trace":
    from gradlab._api.trace import Trace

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
