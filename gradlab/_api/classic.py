"""The classic torchviz view, made reproducible and safe on deep graphs."""

import re
import sys
import warnings

import graphviz
from torch import Tensor

from gradlab._capture.state.graph import live_nodes
from gradlab._views.render import Digraph, literal

# torchviz starts each statement with one memory address, or with two for an edge.
_ADDRESSES = re.compile(r"^\t(\d+)(?: -> (\d+))?")


def torchviz_graph(losses: dict[str, Tensor], names: dict[Tensor, str]) -> graphviz.Digraph:
    labelled = {**{loss: name for name, loss in losses.items()}, **names}
    params = {literal(name): tensor for tensor, name in labelled.items()}
    limit = sys.getrecursionlimit()
    # torchviz recurses once for each node of a chain. Python-to-Python calls use no C stack,
    # so a higher limit is safe.
    sys.setrecursionlimit(limit + sum(1 for _ in live_nodes(t.grad_fn for t in losses.values())))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # it uses distutils
            from torchviz import make_dot

            drawn = make_dot(tuple(losses.values()), params=params)
    except RuntimeError as error:
        if "second time" not in str(error):
            raise
        raise ValueError(
            "torchviz reads the tensors that a custom autograd.Function saved, and backward has"
            ' freed them: draw before backward, or use style="gradlab"'
        ) from error
    finally:
        sys.setrecursionlimit(limit)

    numbers: dict[str, int] = {}

    def renumber(match: re.Match[str]) -> str:
        ids = [numbers.setdefault(address, len(numbers)) for address in match.groups() if address]
        return "\t" + " -> ".join(f"n{number}" for number in ids)

    body = [_ADDRESSES.sub(renumber, statement) for statement in drawn.body]
    return Digraph(graph_attr=drawn.graph_attr, node_attr=drawn.node_attr, body=body)
