"""The kind of values that each of torch's losses is given."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType

import torch
from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Output
from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import readable
from gradlab._capture.state.calls import ESCAPES, LOOKS, Call
from gradlab._capture.state.graph import grad_fn
from gradlab._trace.model import DIVISOR, LOG_PROB, READ, LossInputs, Values

_ROWS = 32  # along each axis but the classes'
_SAMPLE = 1 << 18
_OPTIONS = ("log_input", "log_target", "weight")
_BY_LABEL = ("cross_entropy", "nll_loss")
_TARGET_THIRD = ("cosine_embedding_loss", "margin_ranking_loss")
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)
_FRAMES_TO_CALLER = 10


class Losses(Evidence):
    """Stores the `loss` of the nodes that torch's losses return, in traced steps.

    In a node's `evidence` it also says that a distribution's `log_prob` made it, that the
    user's code looked at it, and which count a total was divided by.
    """

    name = "losses"
    calls = frozenset({*ESCAPES, *LOOKS, "detach", "data"})

    def after_call(self, call: Call) -> None:
        tensor = call.args[0] if call.args else None
        live = grad_fn(tensor) if isinstance(tensor, Tensor) else None
        if live is not None and (key := self.context.graph.id_of(live)) is not None:
            self.context.record.nodes[key].evidence[READ] = True

    def on_output(self, output: Output) -> None:
        node, call, readings = output.node, output.call, self.context.readings
        if node is None:
            return
        if _inside_log_prob():
            node.evidence[LOG_PROB] = True
        elif node.shape == () and node.op.startswith("Div") and not call.is_loss:
            count = call.argument(1, "other")
            if _has_values(count) and not count.is_floating_point():
                readings.later(count.clone(), lambda v: node.evidence.update({DIVISOR: int(v[0])}))
        elif call.is_loss and output.operands:
            given = call.argument(0, "input", output.operands[0][0])
            target = call.argument(2 if call.name in _TARGET_THIRD else 1, "target")
            axis = 1 if call.name in _BY_LABEL and given.dim() > 1 else -1
            loss = node.loss = LossInputs(
                source=self.context.graph.node_of(given) if given.requires_grad else None,
                options=tuple(name for name in _OPTIONS if _is_on(call.kwargs.get(name))),
            )
            _measure(readings, given, axis, partial(setattr, loss, "input"))
            _measure(readings, target, -1, partial(setattr, loss, "target"))
            if call.name in _BY_LABEL and _has_values(target) and not target.is_floating_point():
                labels = (target.long() != call.kwargs.get("ignore_index", -100)).sum()
                readings.later(labels, lambda values: setattr(loss, "count", int(values[0])))


def _is_on(option: object) -> bool:
    return option is not None and option is not False


def _inside_log_prob() -> bool:
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_FRAMES_TO_CALLER):
        if frame is None:
            break
        code = frame.f_code
        if code.co_name == "log_prob" and code.co_filename.startswith(_DISTRIBUTIONS):
            return True
        frame = frame.f_back
    return False


def _has_values(tensor: object) -> bool:
    if not (isinstance(tensor, Tensor) and tensor.layout is torch.strided and readable(tensor)):
        return False
    return tensor.numel() > 0 and not tensor.is_complex()


def _measure(
    readings: Readings, tensor: Tensor, axis: int, store: Callable[[Values], None]
) -> None:
    """From the first rows only: a language model's logits are too many to copy."""
    if not _has_values(tensor):
        return
    rows = torch.atleast_1d(tensor.detach()).movedim(axis, -1)
    for other in range(rows.dim() - 1):
        room = max(1, _SAMPLE * rows.shape[other] // rows.numel())
        rows = rows.narrow(other, 0, min(rows.shape[other], _ROWS, room))
    rows = rows.float()
    error = (rows.sum(-1) - 1).abs().max()
    tolerance, classes = 1e-4 if tensor.element_size() > 2 else 1e-2, rows.shape[-1]
    readings.later(
        torch.stack([*rows.aminmax(), error, rows.logsumexp(-1).max()]),
        lambda v: store(Values(v[0], v[1], classes > 1 and v[2] < tolerance, v[3])),
    )
