"""A stand-in accelerator in pure Python, for testing device behaviour without a GPU.

Load it before the first backward pass, as `pytest -p fakegpu` does, and use the device "fake".
Autograd treats its tensors as an accelerator's: backward runs on a device thread, and mixing them
with CPU tensors raises. Their memory is the host's and CPU kernels do the work, so results equal
the CPU's. It has no streams and no real asynchrony. It cannot be unloaded, so it needs a process of
its own.
"""

import contextlib
import ctypes
import functools
from dataclasses import dataclass

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten


@dataclass
class State:
    """How the device behaves, and what it has counted."""

    has_float64: bool = True  # MPS has none
    capturing: bool = False  # a CUDA graph, during which a host sync is an error
    pending_error: Exception | None = None  # a failed kernel's, which the next host sync raises
    syncs: int = 0
    syncs_in_capture: int = 0


state = State()


class _Module(backend_registration._DummyBackendModule):
    """Random operations draw from the CPU's generator."""

    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])

    def device(self, device):
        return contextlib.nullcontext()


class _Guard(torch._C._acc.DeviceGuard):
    """Autograd calls this while unwinding from a Python error, which would abort the process."""

    def type_(self):
        try:
            ctypes.pythonapi.PyErr_Occurred()  # raises the error that is pending, and so clears it
        except BaseException as error:
            _pending.append(error.__cause__ if type(error) is SystemError else error)
        return _TYPE


def _backward(*args, _engine=torch.autograd._engine_run_backward, **kwargs):
    try:
        return _engine(*args, **kwargs)
    except SystemError:
        if _pending:
            raise _pending.pop() from None
        raise


_pending, _TYPE = [], torch._C._autograd.DeviceType.PrivateUse1
ctypes.pythonapi.PyErr_Occurred  # noqa: B018 (looked up now, while no error is pending)
torch.autograd._engine_run_backward = _backward
backend_registration._setup_privateuseone_for_python_backend("fake", _Module(), None, _Guard())
DEVICE, HOST = torch.device("fake", 0), torch.device("cpu")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library, _fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_SET = aten.set_.source_Storage_storage_offset


def _on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "fake"


def _to_device(host):
    """A device tensor over the same memory."""
    if not state.has_float64 and host.dtype in (torch.float64, torch.complex128):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype (simulated)")
    memory = host.untyped_storage()
    size = memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, size)
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _SET.redispatch(_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())


def _to_host(value):
    if isinstance(value, torch.device) and value.type == "fake":
        return HOST
    if not _on_device(value):
        return value
    memory = value.untyped_storage().host
    host = torch.empty(0, dtype=value.dtype, device=HOST)
    return host.set_(memory, value.storage_offset(), value.shape, value.stride())


def _sync():
    state.syncs += 1
    if state.capturing:
        state.syncs_in_capture += 1  # one ruins the capture, even if its error is caught
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if (error := state.pending_error) is not None:
        state.pending_error = None
        raise error


_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select"}
_MAY_MIX = {"copy_", "index", "_index_put_impl_"}


def _run(op, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        name = op.overloadpacket.__name__
        given = [v for v in tree_leaves((args, kwargs)) if isinstance(v, torch.Tensor)]
        if name not in _MAY_MIX and any(t.is_cpu and t.dim() for t in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in _SYNCING or (name == "copy_" and args[0].is_cpu):
            _sync()
        originals = {}

        def lower(value):
            host = _to_host(value)
            originals[id(host)] = (host, value)
            return host

        def lift(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in originals:
                return _to_device(value)
            original = originals[id(value)][1]
            if _on_device(original) and original.shape != value.shape:  # resized
                new = _to_device(value).untyped_storage()
                _SET.redispatch(_CPU, original, new, 0, value.shape, value.stride())
            return original

        return tree_map(lift, op(*tree_map(lower, args), **tree_map(lower, kwargs)))


def _register(name, kernel):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    _library.impl(name, lambda *args, **kwargs: kernel(op, *args, **kwargs), "PrivateUse1")


_fallback.fallback(_run, "PrivateUse1")
# These touch only sizes and strides, so the CPU's kernels serve as they are.
for _name in ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
              "set_.source_Storage_storage_offset", "set_.source_Tensor",
              "set_.source_Storage"):  # fmt: skip
    _register(_name, lambda op, *args, **kwargs: op.redispatch(_CPU, *args, **kwargs))
# These have generic kernels, which would pass the fallback by.
_GENERIC = ("copy_", "convolution", "convolution_backward", "native_layer_norm", "mse_loss")
_GENERIC += ("remainder.Scalar",)
_ALL = {n.removeprefix("aten::") for n in torch._C._dispatch_get_all_op_names() if "aten::" in n}
for _name in _ALL:
    if _name in _GENERIC or (_name.startswith("_foreach_") and not _name.endswith("out")):
        _register(_name, _run)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    """Torch expects every accelerator to have this kernel."""
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


_library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")


def _autocast(op, dtype, *args):
    dtype = dtype or torch.get_autocast_dtype("fake")
    with torch.autocast("fake", enabled=False):
        return op(*(arg.to(dtype) if _on_device(arg) else arg for arg in args))


# Autocast, for the operations that the tests use under it.
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name, _dtype in {"linear": None, "conv2d": None, "mse_loss": torch.float32}.items():
    _kernel = functools.partial(_autocast, getattr(aten, _name).default, _dtype)
    _library.impl(_name, _kernel, "AutocastPrivateUse1")


def _restore(storage, location):
    """Puts what `torch.load` has read on the device that it was saved from."""
    if not location.startswith("fake"):
        return None
    host = torch.empty(0, dtype=torch.uint8, device=HOST).set_(storage)
    return _to_device(host).untyped_storage()


torch.serialization.register_package(0, lambda storage: None, _restore)
