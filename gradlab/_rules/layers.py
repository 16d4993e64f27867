"""Gradient size layer by layer, for the notes on scale."""

import math

from gradlab._rules.run import Run
from gradlab._trace.events import Backward
from gradlab._trace.model import ParamId


def layer_sizes(run: Run, backward: Backward) -> list[tuple[ParamId, float]]:
    """The root-mean-square gradient of each weight matrix, in order of first use."""
    first_use = {node.param: key for key, node in reversed(run.record.nodes.items())}
    sizes = []
    for param, stats in backward.grads.items():
        info = run.record.params[param]
        if (
            stats
            and stats.finite
            and not stats.zero
            and len(info.shape) > 1
            and param in run.stepped
        ):
            sizes.append((param, stats.norm / math.sqrt(max(1, math.prod(info.shape)))))
    return sorted(sizes, key=lambda size: first_use.get(size[0], 0))
