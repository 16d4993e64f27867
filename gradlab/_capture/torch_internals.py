"""Every private name of torch that gradlab relies on, and the feature that each one serves.

No other module spells one. A name that this torch lacks is None here, and `lacking` reports it, so
that its feature is said to be unchecked instead of failing or going blind.
"""

import dis
import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter, methodcaller
from types import CellType
from typing import Any

import torch
from torch import Tensor

WATCHING = "watching"  # the feature that all others depend on
SAVED_TENSORS = "saved tensors"
CLIPPING = "clipping"
COMPILED_REGIONS = "compiled regions"
DDP = "DDP"
DATA_PARALLEL = "nn.DataParallel"
SYNC_BATCH_NORM = "SyncBatchNorm"
LOADERS = "data loaders"
RANKS = "other ranks"
FSDP1 = "FSDP1"
FSDP2 = "FSDP2"
PIPELINES = "pipeline stages"
CHECKPOINTS = "distributed checkpoints"
ATTRIBUTION = "attribution"
REPLAY = "the replay"

FEATURES: dict[str, str] = {}  # by private name


def exists(path: str) -> bool:
    """Whether torch has the name. An instance attribute counts if its class declares it."""
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    return hasattr(owner, name) or name in getattr(owner, "__annotations__", ())


@functools.cache
def lacking(feature: str) -> str | None:
    """What this torch lacks for the feature, in words. It imports the modules concerned."""
    absent = (path for path, served in FEATURES.items() if served == feature and not exists(path))
    return next((f"torch {torch.__version__} has no {path}" for path in absent), None)


def _name(path: str, feature: str = WATCHING) -> str:
    FEATURES[path] = feature
    return path.rpartition(".")[2]


def _value(path: str, feature: str = WATCHING) -> Any:
    _name(path, feature)
    return pkgutil.resolve_name(path) if exists(path) else None


def _getter(path: str, feature: str = WATCHING) -> Callable[[Any], Any]:
    return attrgetter(_name(path, feature))


# Where patches go.
RUN_BACKWARD = _name("torch.autograd._engine_run_backward")  # all three backward APIs call it
CLIP_WITH_NORM = _name("torch.nn.utils.clip_grad._clip_grads_with_norm_", CLIPPING)
XLA_REPLACEMENTS = "torch_xla._patched_functions"  # has a `clip_grad_norm_` that calls no other
DDP_PRE_FORWARD = _name("torch.nn.parallel.DistributedDataParallel._pre_forward", DDP)
MODULE_APPLY = _name("torch.nn.Module._apply", DDP)  # every cast and move of a module calls it
COMPILER = "torch._dynamo"
DYNAMO = "torch._dynamo.eval_frame"
# Called on the way into a compiled function and on the way out, both times with Dynamo off.
COMPILE_ENTRY_HOOK = _name(f"{DYNAMO}.set_skip_guard_eval_unsafe", COMPILED_REGIONS)
# On torch 2.7 this class's wrapper calls it too. It is around every `zero_grad`, compiled or not.
NOT_COMPILING = _name(f"{DYNAMO}.DisableContext", COMPILED_REGIONS)
stance_of = attrgetter(_name(f"{DYNAMO}._stance", COMPILED_REGIONS) + ".stance")
# Not declared, as their modules may be half imported when those above are looked for.
SET_STANCE = "_set_stance"  # in the compiler's `decorators`
_COMPILED_AUTOGRAD, _COMPILES_BACKWARD = (
    f"{COMPILER}.compiled_autograd",
    "compiled_autograd_enabled",
)
FSDP_PARAMS = "torch.distributed.fsdp._fully_shard._fsdp_param"
FSDP_GATHER = _name(f"{FSDP_PARAMS}.FSDPParam.to_unsharded", FSDP2)
FSDP_STATES = "torch.distributed.fsdp._fully_shard._fsdp_state"
FSDP_FINISH = _name(f"{FSDP_STATES}.FSDPState._root_post_backward_final_callback", FSDP2)

# Modes and transforms.
no_function_modes = _value("torch._C.DisableTorchFunction")
no_dispatch_modes = _value("torch._C._DisableTorchDispatch")
no_autocast = _value("torch._C._DisableAutocast")
mode_count = _value("torch._C._len_torch_function_stack")
dispatch_mode_count = _value("torch._C._len_torch_dispatch_stack")
pop_mode = _value("torch._C._pop_torch_function_stack")
push_mode = _value("torch._C._push_on_torch_function_stack")
DeviceContext = _value("torch.utils._device.DeviceContext")
DispatchMode = _value("torch.utils._python_dispatch.TorchDispatchMode")
schema_of = attrgetter("_schema")  # of an operator, which a dispatch mode is given
SET_GRAD_ENABLED = _name("torch._C._set_grad_enabled")
in_transform = _value("torch._C._are_functorch_transforms_active")
in_jit_trace = _value("torch._C._is_tracing")
_infrastructure_mode = _value("torch._C._get_dispatch_mode")
_ModeKey = _value("torch._C._TorchDispatchModeKey")
_is_key_on = _value("torch._C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH_KEY = _value("torch._C.DispatchKey.PreDispatch")
running_backward_id = _value("torch._C._current_graph_task_id")  # -1 outside a backward pass
_set_strategy = _value("torch._C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _value("torch._C._dynamo.eval_frame._FrameExecStrategy")
_Action = _value("torch._C._dynamo.eval_frame._FrameAction")

# Tensors.
VERSION = _name("torch.Tensor._version")
version_of = attrgetter(VERSION)
autograds_grad = inspect.getattr_static(Tensor, "grad").__get__  # past a subclass's property
base_of = _getter("torch.Tensor._base")
BASE = _name("torch.Tensor._base")
hooks_of = _getter("torch.Tensor._backward_hooks", ATTRIBUTION)
accumulation_hooks_of = _getter("torch.Tensor._post_accumulate_grad_hooks")
foreach_norm = _value("torch._foreach_norm")
flatten_together = _value("torch._C._nn.flatten_dense_tensors")
_has_storage = _value("torch._C._has_storage")
_storage_address = _getter("torch.UntypedStorage._cdata")
_dispatch_keys = _value("torch._C._dispatch_keys")
_PYTHON_KEY = _value("torch._C.DispatchKey.Python")


def scale_of(scaler: Any) -> Any:
    """A GradScaler's scale as a tensor, or None. The attribute is not declared."""
    return getattr(scaler, "_scale", None)


# Autograd nodes.
AccumulateGrad = _value("torch._C._functions.AccumulateGrad")
sequence_number = methodcaller(_name("torch._C._functions.MulBackward0._sequence_nr"))
outputs_of = _getter("torch._C._functions.MulBackward0._input_metadata")
RAW_SAVED = _name("torch._C._functions.MulBackward0._raw_saved_self").removesuffix("self")
SAVED = _name("torch._C._functions.MulBackward0._saved_self").removesuffix("self")
unpack_hook_of = _getter("torch._C._autograd.SavedTensor.unpack_hook", SAVED_TENSORS)
packed_value_of = _getter("torch._C._autograd.SavedTensor.data", SAVED_TENSORS)
function_of = _getter(
    "torch.utils.checkpoint.CheckpointFunction._backward_cls._forward_cls", ATTRIBUTION
)
next_sequence_number = _value("torch._C._autograd._get_sequence_nr", REPLAY)
forward_grad_is_on = _value("torch._C._is_fwd_grad_enabled", REPLAY)  # not in a Function's forward
FUNCTION_APPLY = torch.autograd.Function.apply.__code__
_engine = _value("torch.autograd.Variable._execution_engine", REPLAY)
# The node of an in-place call on a view. It hides the call's own node, which may be a Function's.
WRITE_INTO_VIEW = "CopySlices"
# These pass their last arguments' gradient through, and do bookkeeping that must not run twice.
HOOK = "BackwardHookFunctionBackward"
PASS_THROUGH = ("_DDPSinkBackward", HOOK)
# DataParallel's Functions, and the one that a SyncBatchNorm trains with on several ranks.
_COPYING = "torch.nn.parallel._functions"
Scatter, Gather = (_value(f"{_COPYING}.{name}", DATA_PARALLEL) for name in ("Scatter", "Gather"))
BroadcastBackward = _value(f"{_COPYING}.Broadcast._backward_cls", DATA_PARALLEL)
REPLICATING = "torch.nn.parallel.replicate"
PARALLEL_APPLY = torch.nn.parallel.parallel_apply.__code__
SyncBatchNorm = _value("torch.nn.modules._functions.SyncBatchNorm", SYNC_BATCH_NORM)
# The nodes of those Functions, with the ordinary operations that they amount to.
_AMOUNTS_TO = {
    getattr(function, "_backward_cls", None): f"{name}Backward0"
    for function, name in ((Scatter, "Split"), (Gather, "Cat"), (SyncBatchNorm, "NativeBatchNorm"))
}
# The modules whose Functions may run again: DataParallel's copies between devices, and compiled
# regions, which autograd's engine tells to keep their saved tensors.
REPEATABLE_FUNCTIONS = (_COPYING, "torch._functorch._aot_autograd.runtime_wrappers")

# Modules. The public iterators can be overridden, and skip a child that is held twice.
PARAMETERS, BUFFERS, CHILDREN = (
    _name(f"torch.nn.Module.{name}") for name in ("_parameters", "_buffers", "_modules")
)
parameters_of, buffers_of, children_of = map(attrgetter, (PARAMETERS, BUFFERS, CHILDREN))
unsaved_buffers_of = _getter("torch.nn.Module._non_persistent_buffers_set")
module_hooks_of = _getter("torch.nn.Module._backward_hooks")
# The children that torch's wrappers keep a model under. One that is missed only lengthens names.
WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
CALL_IMPL = _name("torch.nn.Module._call_impl")
LAST_RATES = "_last_lr"  # of a scheduler. Its `get_last_lr` may be the user's
MODULE_CALL = getattr(_value("torch.nn.Module._call_impl"), "__code__", None)
# The code of the wrapper around every optimizer's `step`, which calls the step hooks.
STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
# Its line that makes the update, after the pre-hooks. 0 if this torch writes it in another way.
STEP_LINE = next(
    (
        i.positions.lineno or 0
        for i in dis.Bytecode(STEP_WRAPPER)
        if i.positions and i.argval == "out"
    ),
    0,
)

# Data loaders.
_ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
LOADER_ITERATOR = _name(_ITERATOR, LOADERS)
LOADER_RESET = _name(f"{_ITERATOR}._reset", LOADERS)  # begins an epoch of lasting workers
LOADER_NEXT_INDEX = _name(f"{_ITERATOR}._next_index", LOADERS)

# Ranks.
_DEFAULT_STORE = _name("torch.distributed.distributed_c10d._get_default_store", RANKS)
LOCAL_TENSOR = _name("torch.distributed.tensor.DTensor._local_tensor", FSDP2)
FSDP_STATE = _name("torch.distributed.fsdp.FSDPModule._get_fsdp_state", FSDP2)
gathered_twin_of = _getter(f"{FSDP_PARAMS}.FSDPParam._unsharded_param", FSDP2)
_SHARD_LAYOUT = "torch.distributed.tensor._utils.compute_local_shape_and_global_offset"
_name(_SHARD_LAYOUT, FSDP2)
PIPELINE_STAGES = "torch.distributed.pipelining.stage"
STAGE_BASE = _name(f"{PIPELINE_STAGES}._PipelineStageBase", PIPELINES)
STAGE_TRIALS = tuple(
    _name(f"{PIPELINE_STAGES}.PipelineStage._prepare_{way}_infra", PIPELINES)
    for way in ("forward", "backward")
)
INPUT_HALF = _name(f"{PIPELINE_STAGES}.stage_backward_input", PIPELINES)
WEIGHT_HALF = _name(f"{PIPELINE_STAGES}.stage_backward_weight", PIPELINES)
CHECKPOINT_STATE = "torch.distributed.checkpoint.state_dict"
PRIME_OPTIMIZER = _name(f"{CHECKPOINT_STATE}._init_optim_state", CHECKPOINTS)

# FSDP1. A handle's and a flat parameter's own attributes are not declared, and cannot be listed.
FSDP1_WRAPPER = "torch.distributed.fsdp.fully_sharded_data_parallel"
FSDP1_ROOT_PRE_FORWARD = _name(f"{FSDP1_WRAPPER}._root_pre_forward", FSDP1)
FSDP1_PRE_FORWARD = _name(f"{FSDP1_WRAPPER}._pre_forward", FSDP1)
FSDP1_POST_FORWARD = _name(f"{FSDP1_WRAPPER}._post_forward", FSDP1)
_FLAT = "torch.distributed.fsdp._flat_param"
FSDP1_USE_VIEWS = _name(f"{_FLAT}.FlatParamHandle._use_unsharded_views", FSDP1)
_originals = _getter(f"{_FLAT}.FlatParameter._params", FSDP1)
_places = _getter(f"{_FLAT}.FlatParameter._param_infos", FSDP1)
_shapes = _getter(f"{_FLAT}.FlatParameter._shapes", FSDP1)
_contiguities = _getter(f"{_FLAT}.FlatParameter._contiguities", FSDP1)
_slices = _getter(f"{_FLAT}.FlatParameter._shard_param_infos", FSDP1)
_whole_size = _getter(f"{_FLAT}.FlatParameter._unpadded_unsharded_size", FSDP1)
_shard_size = _getter(f"{_FLAT}.FlatParameter._sharded_size", FSDP1)
flat_handle_of = attrgetter("_handle")
syncs_gradients = attrgetter("_sync_gradients")

IN_PLACE_ERROR = "modified by an inplace operation"
UNFINISHED_REDUCTION_ERROR = "Expected to have finished reduction"
FOLDER = os.path.dirname(torch.__file__) + os.sep
# These files handle gradients on the user's behalf, and have events of their own or none.
HOUSEKEEPING_FILES = tuple(
    FOLDER + os.path.join(*part.split("/"))
    for part in ("nn/utils/clip_grad", "nn/modules/module", "amp", "optim", "utils/_foreach")
)
CLIPPING_FILE = FOLDER + os.path.join("nn", "utils", "clip_grad.py")
# These compile their operators, such as `torch.cond`, wherever they are called.
ALWAYS_COMPILING_FILES = tuple(
    FOLDER + os.path.join(*part.split("/")) for part in ("_higher_order_ops", "nn/attention")
)


def in_fx_trace() -> bool:
    """Whether `make_fx` or `torch.export` is recording the operations that run."""
    if dispatch_mode_count() and _infrastructure_mode(_ModeKey.PROXY) is not None:
        return True
    return _is_key_on(_PRE_DISPATCH_KEY)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It traces the hooks of each node into its graph."""
    return getattr(sys.modules.get(_COMPILED_AUTOGRAD), _COMPILES_BACKWARD, False)


def gradients_unseen(outputs: list[Tensor], seeds: list[Tensor], inputs: list[Tensor]) -> Any:
    """As `torch.autograd.grad`, but past the patches of every watch."""
    arguments = tuple(outputs), tuple(seeds), False, False, tuple(inputs)
    return _engine.run_backward(*arguments, allow_unreachable=True, accumulate_grad=False)


def never_compile(function: Any, nor_its_calls: bool = False) -> None:
    """Keep torch.compile from taking gradlab's frames for the user's, after a graph break."""
    if _set_strategy and _Strategy and _Action:
        inner = _Action.SKIP if nor_its_calls else _Action.DEFAULT
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, inner))


@functools.cache
def saved_attributes(kind: type) -> tuple[str, ...]:
    """The names under which this kind of node keeps tensors for backward."""
    return tuple(name.removeprefix(RAW_SAVED) for name in dir(kind) if name.startswith(RAW_SAVED))


@functools.cache
def operation_name(kind: type) -> str:
    """What the record calls this kind of node."""
    return _AMOUNTS_TO.get(kind) or kind.__name__


def cpp_function_name(node: Any) -> str:
    """The name of the C++ custom Function that the node belongs to, or else nothing."""
    return node.name().partition("CppNode<")[2].removesuffix(">")


def decorated_function(decorated: Any) -> CellType:
    """The cell in which one of torch's decorators holds the function that it wraps."""
    return decorated.__closure__[decorated.__code__.co_freevars.index("func")]


def storage_of(tensor: Tensor) -> int | None:
    """An id of the tensor's memory that also works for meta tensors."""
    return _storage_address(tensor.untyped_storage()) if _has_storage(tensor) else None


def dispatches_to_python(tensor: Tensor) -> bool:
    return _dispatch_keys(tensor).has(_PYTHON_KEY)


def default_store() -> Any:
    return getattr(torch.distributed.distributed_c10d, _DEFAULT_STORE)()


def flat_handle_class() -> type:
    return pkgutil.resolve_name(f"{_FLAT}.FlatParamHandle")


def original_params(handle: Any) -> list[Tensor] | None:
    """The user's parameters in an FSDP1 unit. None without `use_orig_params`."""
    return _originals(handle.flat_param)


def flat_views(handle: Any) -> list[Any]:
    """What the unit's modules now hold in place of each original parameter."""
    return [getattr(at.module, at.param_name, None) for at in _places(handle.flat_param)]


def flat_layout(handle: Any) -> list[tuple[Tensor, tuple[int, ...], int, int, bool]]:
    """For each tensor of the unit that gets a `.grad`: itself, its whole shape, the start and the
    size of this rank's part, and whether it was flattened in the order of its indexes.
    """
    flat = handle.flat_param
    if (originals := _originals(flat)) is None:
        (whole,), (size,) = _whole_size(flat), _shard_size(flat)
        start = handle.rank * size if handle.uses_sharded_strategy else 0
        return [(flat, (whole,), start, max(0, min(size, whole - start)), True)]
    parts = zip(originals, _shapes(flat), _slices(flat), _contiguities(flat), strict=True)
    return [
        (param, tuple(shape), part.intra_param_start_idx or 0, part.numel_in_shard or 0, in_order)
        for param, shape, part, in_order in parts
    ]


def shard_offset(tensor: Any) -> tuple[int, ...]:
    """The index in the whole DTensor at which this rank's part starts."""
    layout = pkgutil.resolve_name(_SHARD_LAYOUT)
    return layout(tensor.shape, tensor.device_mesh, tensor.placements)[1]
