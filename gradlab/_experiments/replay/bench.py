"""What every experiment starts from: a pass that was repeated, and ways to change and compare."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.norms import norms
from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import readable
from gradlab._experiments.replay.player import Player, Values
from gradlab._experiments.replay.tape import CannotReplay, Value
from gradlab._experiments.replay.wiring import Prediction, Wiring

Array = np.ndarray[Any, Any]
_FINEST = 1e-4  # below this share of a prediction's size, a change may be rounding in float32
_SAMPLED = 4096  # values from which a typical size is taken


class Bench:
    """A pass whose replay gave the loss that training got, with the values of that replay."""

    def __init__(
        self, wiring: Wiring, player: Player, losses: Values, also: list[Value], readings: Readings
    ) -> None:
        self.wiring, self.player = wiring, player
        self.numbers = functools.cache(on_host)  # for tensors that it keeps: each read is a sync
        self._partners = functools.cache(_partners)
        self._generator = torch.Generator().manual_seed(0)
        dtypes = {value.dtype for value in wiring.maker if value.dtype.is_floating_point}
        self.epsilon = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
        self.rounding = max(_FINEST, 2 * self.epsilon)
        predicted = {prediction.value for prediction in wiring.predictions}
        targets = {prediction.target for prediction in wiring.predictions if prediction.target}
        sums = wiring.noisy_sums()
        wanted = {*losses, *also, *predicted, *targets, *wiring.entries, *sums, *sums.values()}
        wanted.update(map(wiring.source, predicted))
        self.plain = self.exact = player.run(wanted, {})
        for root, loss in losses.items():
            both = (self.plain[root] - loss).abs().max(), loss.abs().max()
            gap, size = torch.stack(both).tolist()
            if not math.isfinite(size):
                raise CannotReplay("its loss is not finite")
            if not gap <= size * max(_FINEST, self.epsilon) + 1e-7:
                raise CannotReplay("its calls gave another loss the second time")
        self.woken = self._wake_zero_weights(readings)
        if self.woken:
            self.exact = {value: self.exact[value] for value in also}
            del self.plain
            player.forget_decisions()
            self.plain = player.run(wanted, {})
        self._sizes = {value: _typical_size(self.plain[value]) for value in predicted}
        self.latents = [value for value, data in sums.items() if (self.plain[data].real < 0).any()]
        sources = map(wiring.source, wiring.entries)
        self._tokens = {value for value in sources if value.dtype in (torch.int32, torch.int64)}
        self._targets: dict[Prediction, tuple[Array, Array] | None] = {}

    def _wake_zero_weights(self, readings: Readings) -> int:
        """A layer that starts at zero would hide every dependence, until training has moved it."""
        leaves, factors = self.player.leaves, []
        for op in self.wiring.ops:
            if weights := [value for value in op.reads if value.is_weight and value.has_graph]:
                matrices = [value for value in weights if len(value.shape) > 1]
                factors += matrices or weights[: op.name != "add"]  # the rest are biases
        factors = [v for v in dict.fromkeys(factors) if v.size and readable(leaves[v])]
        factors = [value for value in factors if leaves[value].layout is torch.strided]
        sizes = norms(readings, [leaves[value] for value in factors])
        zero = [value for value, size in zip(factors, sizes, strict=True) if size == 0]
        for value in zero:
            fan_in = value.size // value.shape[0] if value.shape else 1
            leaves[value] = self.noise(leaves[value]) * (0.5 / math.sqrt(fan_in))
        return len(zero)

    def kinds_held(self) -> tuple[str, ...]:
        """What would otherwise have followed the inputs, for a claim to name."""
        wiring = self.wiring
        numbers = (v for value in self.player.held for v in wiring.maker[value].reads)
        kinds = {
            "batch norm": self.player.holds_batch_norm,
            "computed choices": any(
                v in wiring.varying and v.dtype.is_floating_point for v in numbers
            ),
            "values computed out of sight": any(
                model.loses_sight or model in wiring.with_unseen_data for model in wiring.models
            ),
        }
        return tuple(kind for kind, is_held in kinds.items() if is_held)

    def original(self, value: Value) -> Tensor:
        return self.plain[value] if value in self.plain else self.player.leaves[value]

    def noise(self, like: Tensor) -> Tensor:
        drawn = torch.randn(like.shape, generator=self._generator, device="cpu")
        return torch.empty_like(like).copy_(drawn)

    def changed_entry(self, entry: Value, where: Array) -> Values:
        """Other numbers in these places. An index becomes another that its embedding was given."""
        old = self.original(entry)
        if old.is_floating_point():
            other = old + self.noise(old) * max(2 * _typical_size(old), 0.1)
        else:
            known, places = np.unique(self.numbers(old), return_inverse=True)
            other = torch.from_numpy(known[(places + max(1, len(known) // 2)) % len(known)])
        return {entry: _patched(old, other.to(old).view(old.shape), where)}

    def changed_input(self, leaf: Value, axis: int, where: Array) -> Values:
        """The numbers of another row along the axis, which are valid whatever they stand for.

        Tokens are exchanged among themselves instead, since two rows may well end alike.
        """
        if leaf in self._tokens:
            return self.changed_entry(leaf, where)
        old = self.player.leaves[leaf]
        partners = self._partners(old, axis)
        if old.is_floating_point() and (partners == np.arange(len(partners))).all():
            return self.changed_entry(leaf, where)
        other = old.movedim(axis, 0)[partners].movedim(0, axis)
        return {leaf: _patched(old, other, where)}

    def effects(
        self, changes: Values, predictions: Iterable[Prediction], **options: bool
    ) -> dict[Prediction, Array]:
        """How far each prediction moves, as a share of its typical size.

        Scores over classes count as one prediction, so that the result has its target's shape.
        """
        predictions = [*predictions]
        moved = self.player.run({p.value for p in predictions}, changes, **options)
        effects = {}
        for prediction in predictions:
            plain, other = self.plain[prediction.value], moved.pop(prediction.value)
            gap = (other - plain).abs_() if not other.is_complex() else (other - plain).abs()
            if gap.sum().isnan():  # masked scores are infinite in both
                gap = gap.masked_fill_(other == plain, 0).nan_to_num_(1e30)
            if (axis := self.class_axis(prediction)) is not None:
                gap = torch.linalg.vector_norm(gap, dim=axis) / math.sqrt(gap.shape[axis])
            size = self._sizes[prediction.value]
            effects[prediction] = np.minimum(on_host(gap).astype(float) / size, 1e6)
        return effects

    def class_axis(self, prediction: Prediction) -> int | None:
        if (target := self.target(prediction)) is None:
            return None
        shape, count = prediction.value.shape, target[0].size
        axes = (1, -1) if prediction.reader.is_loss and len(shape) > 1 else (-1,)
        fits = (a for a in axes if shape and shape[a] > 1 and count * shape[a] == math.prod(shape))
        return next(fits, None)

    def target(self, prediction: Prediction) -> tuple[Array, Array] | None:
        """Its target's values, and which of them are not ignored."""
        if prediction not in self._targets:
            self._targets[prediction] = None
            if prediction.target and self.plain[prediction.target].layout is torch.strided:
                values = symbols(self.numbers(self.plain[prediction.target]))
                ignored = prediction.reader.kwargs.get("ignore_index")
                scored = np.isfinite(values) if ignored is None else values != ignored
                self._targets[prediction] = values, scored
        return self._targets[prediction]

    def scored(self, prediction: Prediction, effect: Array) -> Array | None:
        """Which of a prediction's effects the loss looks at. None if they match no target."""
        target = self.target(prediction)
        return target[1].reshape(effect.shape) if target and target[1].size == effect.size else None


def _partners(tensor: Tensor, axis: int) -> Array:
    """For each row along the axis, one shortly before it that differs, or else the row itself."""
    rows = tensor.movedim(axis, 0)
    own = np.arange(len(rows))
    partners = own
    for shift in range(1, min(len(rows), 6)):
        differs = on_host((rows.roll(shift, 0) != rows).reshape(len(rows), -1).any(1))
        partners = np.where(differs & (partners == own), np.roll(own, shift), partners)
        if (partners != own).all():
            break
    return partners


def _patched(old: Tensor, other: Tensor, where: Array) -> Tensor:
    """A copy with the strides of `old`, which a later `view` may rely on."""
    chosen = torch.from_numpy(np.broadcast_to(where, old.shape).copy()).to(old.device)
    return old.clone().copy_(other.where(chosen, old))


def on_host(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def symbols(values: Array) -> Array:
    """One-hot rows as their indexes, and anything else as it is."""
    if values.ndim > 1 and values.shape[-1] > 2 and values.dtype.kind != "c" and values.size:
        first = values.reshape(-1, values.shape[-1])[0]
        is_hot = first.max() == 1 == first.sum() and ((values == 0) | (values == 1)).all()
        if is_hot and (values.sum(-1) == 1).all():
            return np.asarray(values.argmax(-1))
    return values


def along(chosen: Array, axis: int, axes: int) -> Array:
    """A vector, shaped to broadcast along one of so many axes."""
    return chosen.reshape([-1 if index == axis else 1 for index in range(axes)])


def _typical_size(tensor: Tensor) -> float:
    """A median, which masked scores of -1e9 do not move."""
    flat = tensor.reshape(-1) if tensor.size() else tensor[None]
    sizes = np.abs(on_host(flat[:: len(flat) // _SAMPLED | 1]))
    sizes = np.sort(sizes[(sizes > 0) & (sizes < 1e4)] if (sizes < 1e4).any() else sizes)
    return float(sizes[len(sizes) // 2]) if len(sizes) else 1.0
