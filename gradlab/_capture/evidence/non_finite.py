"""Follows forward NaN and Inf values back to the operation that made them."""

import math
from functools import partial
from typing import NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Parameter

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Output
from gradlab._capture.measure.readings import AwaitedCondition
from gradlab._capture.measure.tensors import quick_sum
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import grad_fn
from gradlab._capture.state.marks import Marks
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import Node, Origin, SiteId

_UNINITIALIZED = {"empty", "empty_like", "new_empty", "empty_strided", "resize_"}
_SELECTING = ("relu", "max_pool", "dropout", "contiguous", "clone")


class _Operand(NamedTuple):
    """All that is kept of an operand until the readings arrive."""

    marks: Marks | None
    look: AwaitedCondition | None  # None where its marks tell
    is_weight: bool


class NonFiniteOrigins(Evidence):
    """Stores the `non_finite` of each node whose output holds a NaN or Inf, in traced steps."""

    name = "non_finite"

    def on_write(self, call: Call, tensor: Tensor, site: SiteId | None) -> None:
        """A weight is made of uninitialized memory, which may hold anything, and then filled."""
        if isinstance(tensor, Parameter):
            marks = self.context.registry.marks_of(tensor)
            self.context.readings.then(setattr, marks, "non_finite", None)

    def on_values(self, output: Output) -> None:
        readings, tensor, call = self.context.readings, output.tensor, output.call
        is_view = base_of(tensor) is not None and not output.in_place
        arrives = False  # a copy to the host may return before it has ended, so it is not read yet
        for operand, _ in output.operands if tensor.is_cpu else ():
            arrives |= not operand.is_cpu
        is_empty = call.name in _UNINITIALIZED
        if is_empty or arrives or is_view or _only_selects(output):
            given = [] if is_empty else output.operands
            sources = [m for operand, m in given if m and not (arrives and operand is tensor)]
            output.marks.unchecked = any(marks.unchecked for marks in sources)
            output.marks.blank = is_empty or arrives or any(marks.blank for marks in sources)
            readings.then(_inherit, output.marks, output.node, sources)
            return
        output.marks.blank = not output.operands  # as from `zeros`
        immediate, output.marks.unchecked = tensor.is_cpu and not readings.waiting, False
        if immediate and math.isfinite(quick_sum(tensor) or 0):
            output.marks.non_finite = None
            return
        looked_at = [
            operand
            for operand, marks in output.operands
            if operand is not tensor and (immediate or not _was_seen(operand, marks))
        ]
        own, *others = readings.conditions([tensor, *looked_at])
        looks = dict(zip(map(id, looked_at), others, strict=True))
        operands = [
            _Operand(marks, looks.get(id(operand)), self._is_weight(operand))
            for operand, marks in output.operands
        ]
        asked = any(isinstance(a, float) and not math.isfinite(a) for a in call.arguments())
        marks, node = output.marks, output.node
        origin = partial(_origin, call.name, output.site, own, operands, asked)
        readings.then(lambda: _store(marks, node, origin()))

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Parameter) or self.context.registry.twins.get(tensor) is not None


def _was_seen(operand: Tensor, marks: Marks | None) -> bool:
    """Whether a traced call made its present values.

    An optimizer's writes are not traced, nor are those of a kernel such as Triton's, which fills a
    blank tensor or works inside a custom Function.
    """
    if marks is None or marks.site is None or marks.unchecked or marks.blank:
        return False
    return not (isinstance(operand, Parameter) or isinstance(grad_fn(operand), BackwardCFunction))


def _store(marks: Marks, node: Node | None, origin: Origin | None) -> None:
    marks.non_finite = origin
    if node is not None:
        node.non_finite = origin


def _inherit(marks: Marks, node: Node | None, sources: list[Marks]) -> None:
    _store(marks, node, next((m.non_finite for m in sources if m.non_finite), None))


def _only_selects(output: Output) -> bool:
    """Whether the call cannot make a NaN or Inf, and its operands are known to hold none."""
    if not (output.tensor.is_cpu and output.call.name.startswith(_SELECTING)):
        return False  # on a device that is not known yet
    return all(m and _was_seen(t, m) and m.non_finite is None for t, m in output.operands)


def _origin(
    call: str, site: SiteId | None, result: AwaitedCondition, operands: list[_Operand], asked: bool
) -> Origin | None:
    value = result()
    if value != "NaN" and value != "Inf":
        return None
    inherited = []
    for marks, look, is_weight in operands:
        known = marks.non_finite if marks is not None else None
        if look is None:
            inherited += [known] if known is not None else []
        elif (held := look()) == "NaN" or held == "Inf":
            if known is None and marks is not None and marks.unchecked:
                known = Origin(call, marks.site, held, "skimmed")
            inherited.append(known or Origin(call, site, held, "weights" if is_weight else "given"))
        elif held == "unknown":  # so the call may not be the one that made it
            inherited.append(Origin(call, site, value, "unread"))
    for origin in inherited:
        # A mask's Inf is innocent: the fault is the operation that turns it into NaN.
        if origin.how != "asked":
            return origin
    if value == "Inf" and inherited:
        return inherited[0]
    if asked and value == "Inf":
        return Origin(call, site, value, "asked")
    return Origin(call, site, value, "made" if operands else "given")
