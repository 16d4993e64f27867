"""Predicts a recipe's memory by running its training step on fake tensors, which hold no data."""

import argparse
import contextlib
import dataclasses
import itertools
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from memory_parts import DEVICE
from recipe import HOST, Recipe, Trainer, adam
from tensor_memory import tensor_bytes
from torch._subclasses.fake_tensor import FakeTensorMode
from workloads import Workload


@dataclass(frozen=True)
class Plan:
    """Bytes on the device, but for `host`. The parts peak at different times."""

    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    peak: int
    host: int


def budget(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?([kmgt])(i?)b", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a size like 12GB or 512MiB, not {text!r}")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def recipes(micro_batch: int | None) -> list[Recipe]:
    """Every combination, least intrusive first: a technique comes in once milder ones fail."""
    sizes = dict.fromkeys([None, micro_batch])
    switches = itertools.product((False, True), (False, True), (False, True), sizes)
    return [Recipe(*reversed(chosen)) for chosen in switches]


@cache
def state_bytes(count: int, eight_bit: bool) -> int:
    """What the real optimizer allocates for one tensor of `count` values."""
    weight = torch.empty(count, device="meta", requires_grad=True)
    weight.grad = torch.empty_like(weight)
    if eight_bit:  # its step needs data, so only set the state up
        optimizer = adam([weight], eight_bit)
        optimizer.init_state(optimizer.param_groups[0], weight, 0, 0)
    else:
        optimizer = torch.optim.Adam([weight])
        optimizer.step()
    # All tensors share 8-bit Adam's two small tables of levels.
    return tensor_bytes(v for k, v in optimizer.state[weight].items() if not k.startswith("qmap"))


@dataclass
class _Rehearsal:
    """One pass on fake tensors. Each list has a peak for the time between two gradients."""

    weights: int
    gradients: int
    device: list[int]
    without_gradients: list[int]
    host: list[int]


class Planner:
    def __init__(self, workload: Workload, batch_size: int) -> None:
        self._workload, self._batch_size = workload, batch_size
        self._passes: dict[Recipe, _Rehearsal] = {}
        with FakeTensorMode(allow_non_fake_inputs=True):
            parameters = [*workload.build().parameters()]
            self._count = sum(p.numel() for p in parameters)
            self._trained = [p.numel() for p in parameters if p.requires_grad]
            # Fake operations are slow. If the layers are alike, two and three tell the rest.
            self._alike = workload.depth > 3 and self._count == self._extend(
                *(sum(p.numel() for p in workload.build(n).parameters()) for n in (2, 3))
            )

    def plan(self, recipe: Recipe) -> Plan:
        key = dataclasses.replace(recipe, adam_8bit=False)  # the optimizer does not alter a pass
        if key not in self._passes:
            self._passes[key] = self._deepen(key) if self._alike else self._rehearse(key)
        seen = self._passes[key]
        state = sum(state_bytes(count, recipe.adam_8bit) for count in self._trained)
        on_device, on_host = (0, state) if recipe.half else (state, 0)
        return Plan(
            parameters=self._count,
            weights=seen.weights,
            gradients=seen.gradients,
            optimizer=on_device,
            activations=max(seen.without_gradients) - seen.weights,
            peak=max(seen.device) + on_device,
            host=max(seen.host) + on_host,
        )

    def _extend(self, two: int, three: int) -> int:
        return two + (three - two) * (self._workload.depth - 2)

    def _deepen(self, recipe: Recipe) -> _Rehearsal:
        """Depth can move the peak from backward's start to its end, so extend each moment alone."""

        def extend(two: Any, three: Any) -> Any:
            if isinstance(two, int):
                return self._extend(two, three)
            middle = len(two) // 2
            return [*map(self._extend, two, three[:middle] + three[middle - len(two) :])]

        shallow = (dataclasses.astuple(self._rehearse(recipe, depth)) for depth in (2, 3))
        return _Rehearsal(*map(extend, *shallow))

    def _rehearse(self, recipe: Recipe, *depth: int) -> _Rehearsal:
        with FakeTensorMode(allow_non_fake_inputs=True):
            trainer = Trainer(self._workload.build(*depth), recipe, HOST)
            meter = trainer.meter
            weights, grads, moments = meter.live, [], [0]

            def arrived(weight: torch.Tensor) -> None:
                grads.append(weight.grad)
                moments.append(meter.now)

            for weight in trainer.working:
                weight.register_post_accumulate_grad_hook(arrived)
            if recipe.micro_batch:  # the micro-batches after the first find gradients in place
                with meter, meter.host() if recipe.half else contextlib.nullcontext():
                    for master in trainer.masters:
                        master.grad = torch.empty_like(master)
            batch = self._workload.random_batch(recipe.micro_batch or self._batch_size)
            with meter:
                trainer.backward(batch)
        spans = [*itertools.pairwise([*moments, meter.now])]
        timelines = meter.timeline(), meter.timeline(without=grads), meter.timeline(host=True)
        peaks = ([max(line[a : b + 1]) for a, b in spans] for line in timelines)
        return _Rehearsal(weights, tensor_bytes(grads), *peaks)


def measured_peak(workload: Workload, recipe: Recipe, batch_size: int) -> int:
    """Really train for two steps: only the second has the optimizer's state throughout."""
    trainer = Trainer(workload.build(), recipe, DEVICE)
    optimizer = adam(trainer.masters, recipe.adam_8bit)
    batch = workload.random_batch(batch_size)
    with trainer.meter:
        for _ in range(2):
            trainer.backward(batch)
            trainer.update(optimizer)
            trainer.refresh()
    return trainer.meter.peak
