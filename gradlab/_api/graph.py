"""`gradlab.graph`: a picture of live tensors' autograd graph."""

import re
import sys
import warnings
from collections.abc import Mapping
from typing import Literal

import graphviz
from torch import Tensor, nn

from gradlab._api.arguments import named_losses, named_modules, parameter_names
from gradlab._capture.live import record_graph
from gradlab._capture.state.graph import live_nodes
from gradlab._views.graph import draw
from gradlab._views.render import Digraph, literal

# torchviz starts each statement with one memory address, or with two for an edge.
_ADDRESSES = re.compile(r"^\t(\d+)(?: -> (\d+))?")


def graph(
    losses: Tensor | Mapping[str, Tensor],
    modules: nn.Module | Mapping[str, nn.Module] | None = None,
    style: Literal["gradlab", "torchviz"] = "gradlab",
) -> graphviz.Digraph:
    """Draw the autograd graph, grouped by module and coloured by the losses that reach each node.

    `losses` is a dict of named tensors, or one tensor. `modules` names the parameters; a lone
    module is called "model". `style="torchviz"` gives the classic view instead.

    No backward pass runs. The result displays in Jupyter, and its `render` and `pipe` need no
    `dot` program.

    A `.detach()` leaves no mark in PyTorch's graph, so only some cuts can be inferred. For all
    of them, with their lines, run the forward pass inside `gradlab.watch()`.
    """
    if style not in ("gradlab", "torchviz"):
        raise ValueError(f'style must be "gradlab" or "torchviz", not {style!r}')
    tensors, owners = named_losses(losses), named_modules(modules)
    if style == "gradlab":
        record, roots = record_graph(tensors, owners)
        # Inside `watch`, a loss without a graph still has the cut that explains it.
        if any(record.nodes[n].kind != "value" or record.nodes[n].inputs for n in roots.values()):
            return draw(record, roots)
    elif any(tensor.requires_grad for tensor in tensors.values()):
        return _torchviz_graph(tensors, parameter_names(owners))
    raise ValueError(
        f"there is no graph to draw: requires_grad is False for {', '.join(map(repr, tensors))}."
        " Compute the loss outside torch.no_grad(), from trainable parameters, without .detach()"
    )


def _torchviz_graph(losses: dict[str, Tensor], names: dict[Tensor, str]) -> graphviz.Digraph:
    """The classic torchviz view, made reproducible and safe on deep graphs."""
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
