"""Follows forward NaN and Inf values back to the operation that made them."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn import Parameter

from gradlab._capture.marks import Operand
from gradlab._capture.tensors import non_finite
from gradlab._trace.model import Origin, SiteId

_UNINITIALIZED = {"empty", "empty_like", "new_empty", "empty_strided", "resize_"}
_SELECTING = ("relu", "max_pool", "dropout", "contiguous", "clone")


def only_selects(call: str, operands: Sequence[Operand]) -> bool:
    """Whether the call cannot make a NaN or Inf, and its operands are known to hold none."""
    known = (m is not None and m.site is not None and m.non_finite is None for _, m in operands)
    return call.startswith(_SELECTING) and all(known)


def origin_of(
    call: str,
    operands: Sequence[Operand],
    arguments: Iterable[object],
    output: Tensor,
    site: SiteId | None,
) -> Origin | None:
    value = None if call in _UNINITIALIZED else non_finite(output)
    if value is None:
        return None
    inherited = []
    for tensor, marks in operands:
        known = marks.non_finite if marks is not None else None
        if tensor is output:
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
    asked = any(isinstance(a, float) and not math.isfinite(a) for a in arguments)
    if value == "Inf" and inherited:
        return inherited[0]
    if asked and value == "Inf":
        return Origin(call, site, value, "asked")
    return Origin(call, site, value, "made" if operands else "given")
