"""How a failed assertion reads."""

from dataclasses import dataclass

_SHOWN = 20


@dataclass(frozen=True)
class Mismatch:
    """One parameter that fails an assertion, in words."""

    parameter: str
    expected: str
    observed: str
    tolerance: str
    note: str = ""


def message(headline: str, mismatches: list[Mismatch]) -> str:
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
