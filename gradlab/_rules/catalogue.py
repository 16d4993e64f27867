"""Every rule, in the order that the docs list them. Their names are permanent."""

from gradlab._rules import (
    clip_ineffective,
    double_optimized,
    exploding_gradient,
    gradient_discarded,
    graph_cut,
    graph_freed,
    graph_retained,
    inplace_modified,
    loss_broadcast,
    no_gradient,
    non_finite,
    not_optimized,
    stale_gradient,
    symmetric_init,
    vanishing_gradient,
    zero_gradient,
)
from gradlab._rules.rule import Rule

_MODULES = (
    graph_freed,
    inplace_modified,
    graph_cut,
    no_gradient,
    not_optimized,
    double_optimized,
    stale_gradient,
    gradient_discarded,
    non_finite,
    loss_broadcast,
    zero_gradient,
    clip_ineffective,
    graph_retained,
    vanishing_gradient,
    exploding_gradient,
    symmetric_init,
)
RULES: dict[str, Rule] = {module.RULE.name: module.RULE for module in _MODULES}
