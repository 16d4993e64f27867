"""What a replay has to know about torch's functions, by their names."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradlab._capture.state.calls import Call, tensors_in
from gradlab._experiments.replay.tape import Op, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BOOKKEEPING = _names(
    "backward requires_grad requires_grad_ retain_grad detach_ share_memory_ register_hook"
    " register_post_accumulate_grad_hook record_stream numel nelement __len__ stride data_ptr"
    " is_floating_point is_complex is_contiguous element_size untyped_storage __hash__"
    " __format__ __repr__ ndimension storage_offset get_device"
)
VIEW_ATTRIBUTES = _names("data T mT H mH real imag")
RESHAPES = _names("view reshape view_as reshape_as flatten unflatten ravel")
_MOVES_AXES = _names("transpose permute t T mT movedim swapaxes")
CASTS = _names("to cpu cuda float double half bfloat16 long int bool type type_as pin_memory")
_COPIES = _names("contiguous clone detach data squeeze unsqueeze")
# The result has the numbers of the first operand, each once.
KEEP_NUMBERS = RESHAPES | _MOVES_AXES | CASTS | _COPIES
# It has some of them.
PICKS = _names("__getitem__ split chunk tensor_split unbind narrow select index_select")
# An axis becomes longer or shorter, and its positions stay in their order.
RESIZES = _names("__getitem__ narrow cat concat concatenate pad")
# An index or a fixed order says which rows go where.
MOVES_ROWS = PICKS | _names(
    "gather take_along_dim roll flip __setitem__ index_put index_add index_copy index_reduce"
    " scatter scatter_add scatter_reduce segment_reduce embedding embedding_bag sort topk"
)
LOOKUPS = _names("embedding embedding_bag one_hot __getitem__ index_select")
STATISTICS = _names(
    "mean sum std var var_mean std_mean norm linalg_norm linalg_vector_norm max min amax amin"
    " aminmax median quantile nanmean"
)
_DRAWS = (
    "dropout bernoulli normal uniform random multinomial poisson exponential geometric cauchy"
    " gamma dirichlet binomial gumbel rrelu fractional attention lstm gru rnn_"
)


def computes(call: Call) -> bool:
    """Whether its result has to be computed again. Fresh noise can stay as it was drawn."""
    if call.access:
        return call.name in VIEW_ATTRIBUTES
    return not call.name.startswith("rand") or call.name == "random_"


@functools.cache
def may_draw(name: str) -> bool:
    return any(part in name for part in _DRAWS.split())


@functools.cache
def writes_unseen(name: str) -> bool:
    """It updates running statistics, with no sign of that in its name or its arguments."""
    return any(part in name for part in ("batch_norm", "instance_norm", "moving_avg"))


def written_by(function: Any, call: Call) -> list[Tensor]:
    """The tensors that the call changes. A foreign function may change its first argument."""
    if call.access == "__set__":
        return tensors_in(call.args[:1]) if call.name == "data" else []
    if call.name in ("squeeze_", "unsqueeze_") or _home(function).startswith("torch.distributed"):
        return tensors_in((*call.args, *call.kwargs.values())[:1])
    return call.written()


def moves_rows(op: Op) -> bool:
    return op.name in MOVES_ROWS or op.name.rstrip("_") in MOVES_ROWS


def indexes(op: Op) -> list[Value]:
    """The operands that may say where the call reads or writes."""
    if not (op.is_loss or op.name in ("one_hot", "take", "bincount") or moves_rows(op)):
        return []
    others = op.needs[op.name not in ("embedding", "embedding_bag", "one_hot", "bincount") :]
    whole = (torch.int32, torch.int64)
    return [v for v in others if v.dtype in whole and v.size and v not in op.written]


def _home(function: Any) -> str:
    """The module that defines it. A method of a tensor has none."""
    return getattr(function, "__module__", None) or "torch"


def why_not_again(op: Op) -> str:
    """Empty for one of torch's own functions, which runs no code of the user's."""
    home = _home(op.function)
    if home.startswith("torch.distributed") or "c10d" in home:
        return f"it talks to other ranks, in `{op.name}`"
    if home.startswith("torch.autograd"):
        return "it takes a gradient of its own"
    is_foreign = home.partition(".")[0] != "torch" or (
        home.startswith("torch._ops") and not home.endswith(".aten")
    )
    if is_foreign or any(map(callable, (*op.args, *op.kwargs.values()))):
        return f"`{op.name}` is not one of torch's own functions"
    return ""


_has_autocast = functools.cache(torch.amp.is_autocast_available)


def autocast_on(device_type: str) -> torch.dtype | None:
    if _has_autocast(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def may_deal_out(call: Call) -> bool:
    """Whether it is a reshape of data that gives the size of the first axis to a later one."""
    if call.name not in ("view", "reshape") or len(call.args) < 2 or call.args[0].dim() < 2:
        return False
    new = call.args[1] if isinstance(call.args[1], Sequence) else call.args[1:]
    rows = call.args[0].shape[0]
    return all(type(size) is int for size in new) and rows not in new[:1] and rows in new[1:]


def regroups(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether a reshape does more than split axes, or more than merge them."""
    before, after = ({*itertools.accumulate(shape, operator.mul)} - {1} for shape in (old, new))
    return not (before <= after or after <= before)
