"""Gives the nodes of a traced pass the names of the variables that hold their tensors."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.source.names import loss_variables
from gradlab._capture.source.namespace import is_a
from gradlab._capture.state.graph import grad_fn, node_behind

_FULL_SEARCHES = 2


class TensorNames:
    """Searches all variables at the first passes of a kind, and then those that proved useful."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._useful: dict[Hashable, set[str]] = defaultdict(set)
        self._searches: Counter[Hashable] = Counter()

    def assign(self, kind: Hashable) -> None:
        """Call each tensor by the variable it was assigned to, or else by any that holds it."""
        context, record, useful = self._context, self._context.record, self._useful[kind]
        self._searches[kind] += 1
        only = useful if self._searches[kind] > _FULL_SEARCHES else None
        for variable in loss_variables(context.sites, only):
            if not is_a(variable.value, Tensor):
                continue
            if grad_fn(variable.value) is not None:
                key = context.graph.id_of(node_behind(variable.value))
            else:
                marks = context.registry.marks.get(variable.value)
                key = marks.node if marks is not None else None
            node = record.nodes.get(key) if key is not None else None
            if node is not None:
                useful.add(variable.root)
                targets = {record.sites[site].target for site in record.stack(node.site)}
                if node.name is None or (variable.path in targets and node.name not in targets):
                    node.name = variable.path
