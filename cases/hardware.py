"""Chooses the device that a case or a lab runs on."""

import os

import torch

CPU = torch.device("cpu")


def choose(ranks: int = 1, dtype: torch.dtype = torch.float64) -> torch.device:
    """This rank's accelerator, if each rank has one that computes in `dtype`, or else the CPU.

    Only a trial tells: torch also counts GPUs that its build has no kernels for. Most claims are
    measured in float64, which Apple's MPS lacks.
    """
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or torch.accelerator.device_count() < ranks:
        return CPU
    device = torch.device(kind.type, int(os.environ.get("LOCAL_RANK", 0)))
    try:
        torch.ones(2, dtype=dtype, device=device).sum().item()
    except (RuntimeError, TypeError):
        return CPU
    return device
