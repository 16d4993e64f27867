"""`gradlab.graph`: a picture of live tensors' autograd graph."""

from collections.abc import Mapping
from typing import Literal

import graphviz
from torch import Tensor, nn

from gradlab._api.arguments import named_losses, named_modules, parameter_names
from gradlab._api.classic import torchviz_graph
from gradlab._capture.live import record_graph
from gradlab._views.graph import draw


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
        return torchviz_graph(tensors, parameter_names(owners))
    raise ValueError(
        f"there is no graph to draw: requires_grad is False for {', '.join(map(repr, tensors))}."
        " Compute the loss outside torch.no_grad(), from trainable parameters, without .detach()"
    )
