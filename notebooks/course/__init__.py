"""The lessons' plumbing: tables, plots, the exercise checker and the playground.

It travels with the notebooks, and uses only gradlab's public API and the scripts in cases/.
"""

from course.checking import check
from course.commands import installed, run, source
from course.models import fashion_batch, tiny_models
from course.playground import playground
from course.plots import bars, lines
from course.tables import checks, compare, findings, routes, side_by_side, table

__all__ = [
    "bars",
    "check",
    "checks",
    "compare",
    "fashion_batch",
    "findings",
    "installed",
    "lines",
    "playground",
    "routes",
    "run",
    "side_by_side",
    "source",
    "table",
    "tiny_models",
]
