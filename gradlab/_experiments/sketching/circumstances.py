"""What a step depends on besides its tensors: generators, optimizers, schedulers and operations."""

from collections import Counter
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer

from gradlab._analysis.graph import ops
from gradlab._capture.context import Context
from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.measure.tensors import has_values, number
from gradlab._capture.patches import PatchedCall
from gradlab._capture.source.attributes import groups_of, stored
from gradlab._capture.state.graph import edges_of, live_nodes, output_shape
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import PASS_THROUGH
from gradlab._experiments.sketching.gathering import Gathered
from gradlab._experiments.sketching.projection import Pack
from gradlab._experiments.state import other_checksums, torch_checksum

_NO_SETTINGS = ("params", "initial_lr", "foreach", "fused", "capturable", "differentiable")


class Circumstances:
    """Notes them in a step's digests. They decide no verdict, but name its cause."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._schedulers: WeakTable[bool] = WeakTable()
        self._untouched, self._restored = other_checksums(), False
        self._saved_at = 0  # the step before which an optimizer's state was last asked for
        self._devices: set[torch.device] = set()  # of the models, and not only the current one
        self._drawn_before: int | None = None  # the generators, as the forward pass began
        context.patches.around(Optimizer, "state_dict", self._note_saving)
        context.patches.around(LRScheduler, "__init__", self._note_scheduler)
        context.patches.around(torch.random, "set_rng_state", self._note_restoring)

    def _note_scheduler(self, call: PatchedCall) -> None:
        self._schedulers.set(call.args[0], True)

    def _note_saving(self, call: PatchedCall) -> None:
        self._saved_at = self._context.thread.loop.counter.steps

    def _note_restoring(self, call: PatchedCall) -> None:
        self._restored |= not self._context.record.steps and self._drawn_before is None

    def before_forward(self, gathered: Gathered, model: nn.Module) -> None:
        if self._drawn_before is not None:
            return
        weight = next(nn.Module.parameters(model))
        self._devices.update([] if weight.is_meta else [weight.device])
        self._drawn_before, gathered.restored = torch_checksum(self._devices), self._restored
        if not gathered.digests.generators:
            pairs = zip(other_checksums(), self._untouched, strict=True)
            others = sum(now for now, first in pairs if now != first)
            gathered.digests.generators = self._drawn_before + others % 2**32

    def before_backward(self, gathered: Gathered) -> None:
        if self._drawn_before is not None:
            gathered.draws |= torch_checksum(self._devices) != self._drawn_before

    def after_backward(self) -> None:
        self._drawn_before = None

    def note_optimizer(self, gathered: Gathered, optimizer: Any) -> None:
        memory = stored(optimizer, "state", {})
        for group in groups_of(optimizer):
            for name, value in group.items():
                parts = () if name in _NO_SETTINGS else value if type(value) is tuple else [value]
                for place, found in enumerate(map(number, parts)):
                    if found is not None:
                        label = f"{name}[{place}]" if type(value) is tuple else str(name)
                        gathered.settings.setdefault(label, set()).add(found)
        held = [own for own in memory.values() if own and isinstance(own, dict)]
        gathered.digests.optimizer += bool(held)
        if self._context.record.steps - self._saved_at <= 1:
            kept = [local_part(v) for own in held for v in own.values() if isinstance(v, Tensor)]
            gathered.digests.optimizer += sum(Pack([*filter(has_values, kept)]).checksums())
        positions = [stored(s, "last_epoch", 0) for s, _ in self._schedulers.items()]
        gathered.digests.schedule = _digest(positions) if positions else 0


def operations_behind(tops: list[Any]) -> int:
    """How a loss is reduced to one number and scaled is left out: a split batch changes that."""
    below, pending = [], dict.fromkeys(top for top in tops if top is not None)
    while pending:
        live, _ = pending.popitem()
        if output_shape(live) in ((), (1,)):
            pending.update((edge, None) for edge in edges_of(live) if edge is not None)
        else:
            below.append(live)
    names = Counter(type(live).__name__ for live in live_nodes(below))
    ignored = (*PASS_THROUGH, *(f"{kind}Backward" for kind in ops.RESHAPES))
    return _digest(sorted(pair for pair in names.items() if not pair[0].startswith(ignored)))


def _digest(values: list[Any]) -> int:
    return crc32(repr(values).encode())
