"""The page of `gradlab diff --html`: the verdict, and each layer's gap in each step."""

import math

from gradlab._comparison.result import Difference, DiffResult, share
from gradlab._views.diff import Diff
from gradlab._views.report.template import filled

_MOST_COLUMNS = 12
_TONES = {"identical": "note", "rounding": "note", "scaled": "warning", "different": "error"}


def diff_html(diff: Diff, a: str, b: str) -> str:
    """`a` and `b` name the runs, without their arguments."""
    result = diff.result
    steps = sorted(result.gaps)
    steps = sorted({*steps[:: math.ceil(len(steps) / _MOST_COLUMNS) or 1], *steps[-2:]})
    return filled(
        "diff.html",
        diff=diff,
        runs={"A": a, "B": b},
        tone=_TONES[result.verdict],
        steps=steps,
        all_steps=len(result.gaps),
        layers=_layers(result, steps),
        share=share,
    )


def _layers(result: DiffResult, steps: list[int]) -> dict[str, dict[int, Difference]]:
    """A layer is as far apart as its parameter that comes nearest to its allowance."""
    layers: dict[str, dict[int, Difference]] = {}
    for step in steps:
        for name, gap in result.gaps[step].items():
            cells = layers.setdefault(name.rpartition(".")[0] or name, {})
            cells[step] = max(
                cells.get(step, gap), gap, key=lambda g: g.seen / (g.allowed or 1e-30)
            )
    return layers
