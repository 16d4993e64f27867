"""Runs torch's own GPU-only Python code on the CPU, by replacing only its native calls."""

import contextlib
import sys
from types import CodeType, SimpleNamespace

import torch
from torch import nn
from torch.nn.parallel import _functions, comm


def _native(function):
    """No torch function mode sees inside a native call."""

    def call(*args):
        with torch._C.DisableTorchFunction():
            return function(*args)

    return call


def _with_constant(code, old, new):
    constants = (
        _with_constant(c, old, new) if isinstance(c, CodeType) else new if c == old else c
        for c in code.co_consts
    )
    return code.replace(co_consts=tuple(constants))


def _broadcast(tensors, devices):
    """The first device keeps the tensors that it has."""
    return [[*tensors], *([t.detach().clone() for t in tensors] for _ in devices[1:])]


def _scatter(tensor, devices, sizes, axis, streams):
    return tuple(part.clone() for part in tensor.chunk(len(devices), axis))


def imitate_gpus(monkeypatch):
    """`replicate`, `parallel_apply`, `Broadcast`, `Scatter` and `Gather` stay torch's."""
    for forward in (_functions.Broadcast.forward, _functions.Gather.forward):
        monkeypatch.setattr(forward, "__code__", _with_constant(forward.__code__, "cpu", "none"))
    natives = {
        "broadcast_coalesced": _broadcast,
        "reduce_add_coalesced": lambda parts, _: tuple(map(sum, zip(*parts, strict=True))),
        "gather": lambda parts, axis, _: torch.cat(parts, axis),
        "scatter": _scatter,
    }
    for name, function in natives.items():
        monkeypatch.setattr(comm, name, _native(function))
    accelerator = SimpleNamespace(
        current_stream=contextlib.nullcontext,
        device_index=contextlib.nullcontext,
        is_available=lambda: True,
        current_accelerator=lambda: torch.device("cpu"),
    )
    with_gpus = SimpleNamespace(**vars(torch) | {"accelerator": accelerator})
    monkeypatch.setattr(sys.modules["torch.nn.parallel.parallel_apply"], "torch", with_gpus)


def data_parallel(model, devices):
    wrapper = nn.DataParallel(model)
    wrapper.dim, wrapper.device_ids, wrapper.output_device = 0, [*range(devices)], 0
    wrapper.src_device_obj = torch.device("cpu")
    return wrapper


def _gather_statistics(x, means, scales, running_mean, running_var, momentum, eps, counts):
    share = (counts / counts.sum())[:, None]
    mean = (means * share).sum(0)
    variance = ((scales**-2 - eps + (means - mean) ** 2) * share).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _reduce_gradient(grad, x, mean, scale, *_):
    product = (grad * (x - mean)).sum(0)
    return grad.sum(0), product, product * scale, grad.sum(0)


def _input_gradient(grad, x, mean, scale, weight, total, product, counts):
    return (grad - (total + (x - mean) * scale**2 * product) / counts.sum()) * scale * weight


def imitate_sync_batch_norm():
    """For inputs with two axes, and for good. It lasts as long as the result is held."""
    kernels = {
        "stats": lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt()),
        "gather_stats_with_counts": _gather_statistics,
        "elemt": lambda x, weight, bias, mean, scale, eps: (x - mean) * scale * weight + bias,
        "backward_reduce": _reduce_gradient,
        "backward_elemt": _input_gradient,
    }
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        library.impl(f"batch_norm_{name}", _native(kernel), "CPU")
    forward = nn.SyncBatchNorm.forward
    forward.__code__ = _with_constant(forward.__code__, "cuda", "cpu")
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
    return library
