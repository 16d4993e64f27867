"""The page of `gradlab diff --html`: the verdict, and each layer's gap in each step."""

import math
from itertools import takewhile

from gradlab._comparison.result import Difference, DiffResult, share
from gradlab._views.diff import Diff
from gradlab._views.report.template import filled

_MOST_COLUMNS = 8
_BEFORE = 3  # steps, that are shown with a parting
_TONES = {"identical": "note", "rounding": "note", "different": "error"}


def diff_html(diff: Diff, a: str, b: str) -> str:
    """`a` and `b` name the runs, without their arguments."""
    result = diff.result
    steps = _columns(result)
    layers = _layers(result, steps)
    parts = zip(*(name.split(".")[:-1] for name in layers), strict=False)
    prefix = ".".join(same[0] for same in takewhile(lambda part: len({*part}) == 1, parts))
    return filled(
        "diff.html",
        diff=diff,
        runs={"A": a, "B": b},
        tone=_TONES.get(result.verdict, "warning"),
        steps=steps,
        all_steps=len(result.overall),
        prefix=prefix,
        layers={name.removeprefix(f"{prefix}."): cells for name, cells in layers.items()},
        share=share,
    )


def _columns(result: DiffResult) -> list[int]:
    """The steps that can be shown by layer. After a parting, the latest comes first."""
    steps = [step for step, gap in result.overall.items() if step in result.gaps or not gap.seen]
    if result.parting is None or result.parting.undecided:
        return sorted({*steps[:: math.ceil(len(steps) / _MOST_COLUMNS) or 1], *steps[-1:]})
    return sorted({*steps[:1], *steps[-_BEFORE - 1 :]}, reverse=True)


def _layers(result: DiffResult, steps: list[int]) -> dict[str, dict[int, Difference]]:
    """A layer is as far apart as its parameter that comes nearest to its allowance.

    One without a gradient is left out. A step with no gaps was the same throughout.
    """
    layers: dict[str, dict[int, Difference]] = {}
    for step in (step for step in (*steps, result.first_step) if step in result.gaps):
        for row, gap in result.gaps[step].compared().items():
            name = (row.name.rpartition(".")[0] or row.name) + f" on rank {row.rank}" * bool(
                row.rank
            )
            cells = layers.setdefault(name, {})
            cells[step] = max(
                cells.get(step, gap), gap, key=lambda g: g.seen / (g.allowed or 1e-30)
            )
    for cells in layers.values():
        cells.update({step: result.overall[step] for step in steps if step not in result.gaps})
    if result.parting is None or not steps:
        return layers
    same = Difference(0.0, 0.0)
    return dict(sorted(layers.items(), key=lambda item: not item[1].get(steps[0], same).differs))
