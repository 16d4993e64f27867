"""Measures what one of torch's losses is given."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import has_values
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import LossInputs, Values

BY_LABEL = ("cross_entropy", "nll_loss")
_ROWS = 32  # along each axis but the classes'
_SAMPLE = 1 << 18
_OPTIONS = ("log_input", "log_target", "weight")


def loss_inputs(
    readings: Readings, name: str, given: Tensor, target: Any, options: dict[str, Any]
) -> LossInputs:
    """It is filled in by the next fetch."""
    on = (key for key in _OPTIONS if options.get(key) is not None and options[key] is not False)
    loss, axis = LossInputs(options=tuple(on)), 1 if name in BY_LABEL and given.dim() > 1 else -1
    if (base := base_of(given)) is not None and base.numel() > given.numel():
        loss.start = int(given.storage_offset())
    _measure(readings, given, axis, partial(setattr, loss, "input"))
    _measure(readings, target, -1, partial(setattr, loss, "target"))
    if name in BY_LABEL and has_values(target) and not target.is_floating_point():
        labels = (target.long() != options.get("ignore_index", -100)).sum()
        readings.later(labels, lambda values: setattr(loss, "count", int(values[0])))
    return loss


def _measure(
    readings: Readings, tensor: Tensor, axis: int, store: Callable[[Values], None]
) -> None:
    """From the first rows only: a language model's logits are too many to copy."""
    if not has_values(tensor):
        return
    rows = torch.atleast_1d(tensor.detach()).movedim(axis, -1)
    for other in range(rows.dim() - 1):
        room = max(1, _SAMPLE * rows.shape[other] // rows.numel())
        rows = rows.narrow(other, 0, min(rows.shape[other], _ROWS, room))
    rows = rows.float()
    error = (rows.sum(-1) - 1).abs().max()
    # A model in half precision often has its output cast to float32 for the loss.
    was_half = (rows.half().float() == rows).all() | (rows.bfloat16().float() == rows).all()
    classes = rows.shape[-1]
    readings.later(
        torch.stack([*rows.aminmax(), error, rows.logsumexp(-1).max(), was_half.float()]),
        lambda v: store(Values(v[0], v[1], classes > 1 and v[2] < (1e-2 if v[4] else 1e-4), v[3])),
    )
