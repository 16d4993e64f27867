"""The state of the global random generators, which an experiment must leave as it found it."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor


def default_devices() -> list[torch.device]:
    """The device that "cuda" stands for, if CUDA is in use. Asking does not start CUDA."""
    if torch.cuda.is_initialized():
        return [torch.device("cuda", torch.cuda.current_device())]
    return []


def state_of(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device.type).get_rng_state(device)
    return state


def set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device.type).set_rng_state(state, device)


def _torch_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The state of the CPU's generator, and then of each device's."""
    return {device: state_of(device) for device in (torch.device("cpu"), *devices)}


@contextmanager
def undisturbed(devices: Iterable[torch.device]) -> Iterator[Callable[[], bool]]:
    """Undo what the block draws from torch's generators, on the CPU and on these devices.

    It yields a function that tells whether the block has drawn anything so far.
    """
    before = _torch_states(devices)

    def has_drawn() -> bool:
        return not all(map(torch.equal, before.values(), _torch_states(before).values()))

    try:
        yield has_drawn
    finally:
        if has_drawn():
            for device, state in before.items():
                set_state(device, state)


@contextmanager
def all_generators_restored(devices: Iterable[torch.device]) -> Iterator[None]:
    """`undisturbed`, and the same for Python's and NumPy's generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with undisturbed(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def torch_checksum(devices: Iterable[torch.device]) -> int:
    """Of torch's generators, on the CPU and on these devices. Nothing is drawn."""
    return sum(crc32(state.numpy().data) for state in _torch_states(devices).values())


def other_checksums() -> tuple[int, int]:
    """Of Python's generator, and of NumPy's."""
    numpy_state: Any = np.random.get_state()
    return hash(random.getstate()[1]), crc32(numpy_state[1].data, numpy_state[2])
