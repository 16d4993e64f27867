"""Follows forward NaN and Inf values back to the operation that made them."""

import math

from torch.nn import Parameter

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Output
from gradlab._capture.measure.tensors import non_finite
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import Origin

_UNINITIALIZED = {"empty", "empty_like", "new_empty", "empty_strided", "resize_"}
_SELECTING = ("relu", "max_pool", "dropout", "contiguous", "clone")


class NonFiniteOrigins(Evidence):
    """Stores the `non_finite` of each node whose output holds a NaN or Inf, in traced steps."""

    name = "non_finite"

    def on_output(self, output: Output) -> None:
        if (base_of(output.tensor) is None or output.in_place) and not _only_selects(output):
            origin = _origin_of(output)
        else:
            origin = next((m.non_finite for _, m in output.operands if m and m.non_finite), None)
        output.marks.non_finite = origin
        if output.node is not None:
            output.node.non_finite = origin


def _only_selects(output: Output) -> bool:
    """Whether the call cannot make a NaN or Inf, and its operands are known to hold none."""
    known = (m and m.site is not None and m.non_finite is None for _, m in output.operands)
    return output.call.name.startswith(_SELECTING) and all(known)


def _origin_of(output: Output) -> Origin | None:
    call, operands, site = output.call.name, output.operands, output.site
    value = None if call in _UNINITIALIZED else non_finite(output.tensor)
    if value is None:
        return None
    inherited = []
    for tensor, marks in operands:
        known = marks.non_finite if marks is not None else None
        if tensor is output.tensor:
            inherited += [known] if known is not None else []
        elif held := non_finite(tensor):
            in_weights = isinstance(tensor, Parameter)
            inherited.append(
                known or Origin(call, site, held, "weights" if in_weights else "given")
            )
    for origin in inherited:
        # A mask's Inf is innocent: the fault is the operation that turns it into NaN.
        if origin.how != "asked":
            return origin
    asked = any(isinstance(a, float) and not math.isfinite(a) for a in output.call.arguments())
    if value == "Inf" and inherited:
        return inherited[0]
    if asked and value == "Inf":
        return Origin(call, site, value, "asked")
    return Origin(call, site, value, "made" if operands else "given")
