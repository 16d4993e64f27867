"""Holds what a custom Function's backward returned against the slope of its own forward."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.context import Context
from gradlab._capture.torch_internals import gradients_unseen
from gradlab._experiments.replay.bench import Bench, on_host
from gradlab._experiments.replay.player import Values
from gradlab._experiments.replay.tape import DETACHES, CannotReplay, FunctionCall, Op, Value
from gradlab._trace.replays import Slope

_MOST_FUNCTIONS = 4
_SAMPLED = 1 << 18
_BINS = 8
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "bernoulli", "fake_quantize")


@dataclass
class Witness:
    """What one Function's backward was given in the real pass, and what it gave back."""

    call: FunctionCall
    backward: Any
    given: list[Tensor | None] = field(default_factory=list)
    returned: list[Tensor | None] = field(default_factory=list)

    def note(self, returned: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        self.returned, self.given = (
            [None if grad is None else grad.detach().clone() for grad in grads]
            for grads in (returned, given)
        )


def witnesses(context: Context, ops: list[Op]) -> list[Witness]:
    """The last call of each of the user's Functions: the gradient reaches that one first."""
    found: dict[Any, Witness] = {}
    for call in dict.fromkeys(op.custom for op in ops if op.custom and op.custom.node):
        backward = inspect.unwrap(call.owner.backward)
        if inspect.isfunction(backward) and context.sites.is_users(backward.__code__):
            found[call.owner] = Witness(call, backward)
    return [*found.values()][:_MOST_FUNCTIONS]


def listen(context: Context, witness: Witness, stack: ExitStack) -> None:
    if node := witness.call.node and witness.call.node():
        stack.callback(node.register_hook(context.guard.hook(witness.note)).remove)


def operands(ops: list[Op], witness: Witness) -> list[Value]:
    """What the forward reads from outside itself, and what it gives."""
    own = _calls_of(ops, witness.call)
    inside = {value for op in own for value in op.outputs}
    return [*dict.fromkeys(value for op in own for value in op.needs if value not in inside)]


def _calls_of(ops: list[Op], call: FunctionCall) -> list[Op]:
    places = [index for index, op in enumerate(ops) if op.custom is call]
    return ops[places[0] : places[-1] + 1]


def measure(context: Context, bench: Bench, witness: Witness) -> Iterator[Slope]:
    call, ops = witness.call, _calls_of(bench.wiring.ops, witness.call)
    name, defined = call.owner.__name__, context.sites.add_definition(witness.backward)
    seeds = {
        value: grad
        for position, value in call.outputs.items()
        if position < len(witness.given) and (grad := witness.given[position]) is not None
    }
    if not any(seed.any() for seed in seeds.values()):
        yield Slope(name, defined, call.site, problem=Slope.NO_GRADIENT)
        return
    pairs = zip(call.inputs, witness.returned, strict=False)
    returned = {v: g for v, g in pairs if g is not None and call.inputs.count(v) == 1}
    try:
        values = _forward(bench, ops, operands(ops, witness), returned)
        true = _gradients(values, seeds, returned)
    except CannotReplay as error:
        yield Slope(name, defined, call.site, problem=str(error))
        return
    steps = any(op.name.startswith(_STEPS) for op in ops)
    for value, grad in returned.items():
        if value in values and grad.layout is torch.strided and not grad.is_complex():
            slope = Slope(name, defined, call.site, call.inputs.index(value), steps=steps)
            slope.steps |= any(_has_few_levels(values[out], values[value]) for out in seeds)
            slope.epsilon = max(torch.finfo(t.dtype).eps for t in (grad, *seeds.values()))
            slope.epsilon = max(slope.epsilon, bench.epsilon if ops[0].autocast else 0)
            slope.identity = any(_same(values[value], values[out]) for out in seeds)
            slope.passes_on = any(_same(grad, seed) for seed in seeds.values())
            _compare(slope, values[value].detach(), grad, true[value])
            yield slope


def _same(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(
        first.flatten(), second.flatten().to(first.dtype)
    )


def _has_few_levels(result: Tensor, argument: Tensor) -> bool:
    """As a quantizer's result has, however it was written. A ReLU's zeros do not count."""
    if result.shape != argument.shape:
        return False
    given, made = (on_host(t.flatten()[:_SAMPLED]) for t in (argument, result))
    return 8 * len(np.unique(made)) < len(np.unique(given[made != 0]))


def _forward(bench: Bench, ops: list[Op], outside: list[Value], varied: Values) -> Values:
    """The forward with a graph, and in float32 at least, so that its slope has little rounding."""
    values = {}
    # The hooks keep any of the user's own, which may be on around `backward()`, from running.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_as_it_is, _as_it_is):
        for value in outside:
            tensor = bench.exact[value]
            values[value] = _widened(tensor).detach().requires_grad_(value in varied)
        operands = {value: tensor.clone() for value, tensor in values.items()}
        for op in ops:
            if any(value.escaped for value in (*op.needs, *op.outputs) if value.size == 1):
                raise CannotReplay("its `forward` takes a number out of torch")
            if op.name in DETACHES:
                results = [operands[op.reads[0]]]
            else:
                results = bench.player.call(op, operands, precise=True)
            results = results if op.written else [*map(_widened, results)]
            operands.update(zip(op.outputs, results, strict=True))
    return operands | values


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _gradients(values: Values, seeds: Values, wanted: Values) -> Values:
    outputs = [value for value in seeds if values[value].requires_grad]
    inputs = [value for value in wanted if value in values]
    grads: Any = [None] * len(inputs)
    if outputs and inputs:
        try:
            grads = gradients_unseen(
                [values[value] for value in outputs],
                [seeds[value].to(values[value].dtype) for value in outputs],
                [values[value] for value in inputs],
            )
        except RuntimeError:
            raise CannotReplay("autograd cannot differentiate its `forward`") from None
    pairs = zip(inputs, grads, strict=True)
    return {v: torch.zeros_like(values[v]) if grad is None else grad for v, grad in pairs}


def _compare(slope: Slope, argument: Tensor, returned: Tensor, true: Tensor) -> None:
    """Rounding averages out among inputs of about one value, and a wrong formula does not."""
    stride = argument.numel() // _SAMPLED | 1
    x, given, exact = (
        on_host(t.sum_to_size(argument.shape).flatten()[::stride]).astype(float)
        for t in (argument, returned, true)
    )
    finite = np.isfinite(given) & np.isfinite(exact)
    sloped = finite & (exact != 0)
    if not sloped.any():
        slope.steps = True
        return
    order = np.argsort(x[sloped])
    x, given, exact = (values[sloped][order] for values in (x, given, exact))
    slope.count, power = len(exact), (exact**2).mean()
    slope.error = float(np.sqrt(((given - exact) ** 2).mean() / power))
    bins = np.array_split(np.arange(len(exact)), max(1, min(_BINS, len(exact) // 64)))
    for members in bins:
        products = (given[members] - exact[members]) * exact[members]
        scale = np.sqrt((exact[members] ** 2).sum() * len(members) * power)
        bias, scatter = products.sum() / scale, np.sqrt((products**2).sum()) / scale
        if abs(bias) > max(abs(slope.bias), 4 * scatter):
            slope.bias = float(bias)
