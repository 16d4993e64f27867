"""`assert_same_grads`: runs two steps from one state, and compares them as `gradlab diff` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import nn

from gradlab._api.watching import watching
from gradlab._capture.measure.tensors import is_in_memory
from gradlab._capture.torch_internals import buffers_of
from gradlab._comparison.investigate import investigate
from gradlab._comparison.result import Incomparable
from gradlab._comparison.runs import Run
from gradlab._experiments.sketching.observer import sketcher
from gradlab._experiments.state import all_generators_restored
from gradlab._trace.events import Backward
from gradlab._trace.record import UNREADABLE
from gradlab._trace.sketches import RerunFailed, Variant
from gradlab._views.diff import Diff, diff_text

Step = Callable[[], object]


def assert_same_grads(old_step: Step, new_step: Step, model: nn.Module) -> str:
    """Assert that two ways to write a step give the model the same gradients.

    Each step is called without arguments, and runs a forward and a backward pass. Both start from
    the same weights, buffers and random state, with no `.grad`, and the model is left as it was.

    It returns "identical" or "rounding". For "scaled" and "different" it fails with the
    explanation of `gradlab diff`, in which A is `old_step` and B is `new_step`. There is no
    tolerance to choose: in doubt, both run again, with dropout off or in a finer precision. Steps
    that cannot be compared, such as one that does not repeat itself, raise RuntimeError. So does
    the verdict "inconclusive".
    """
    __tracebackhide__ = True
    diff = compare_steps(old_step, new_step, model)
    if diff.result.parting is not None:
        error = RuntimeError if diff.result.verdict == "inconclusive" else AssertionError
        raise error(f"{diff_text(diff).plain}\nA is old_step, and B is new_step.")
    return diff.result.verdict


def compare_steps(old_step: Step, new_step: Step, model: nn.Module) -> Diff:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters: run one forward pass first")
    for name, step in (("old_step", old_step), ("new_step", new_step)):
        if not callable(step):
            raise TypeError(f"{name} must be a function, not a {type(step).__name__}")

    def run(name: str, step: Step, variant: Variant) -> Run:
        with (
            _restored(model),
            watching(names={"model": model}, observers=[sketcher(variant)]) as trace,
        ):
            step()
        record = trace._data
        reached = any(isinstance(event, Backward) and event.reached for event in record.events)
        if not reached and not record.stop_cause:
            raise RuntimeError(f"{name} gave no parameter a gradient: it must call `backward`")
        return Run([record])

    def rerun(name: str, step: Step, variant: Variant) -> Run:
        if (
            variant.precision
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        ):
            raise RerunFailed("a model that other ranks share is not cast")
        try:
            return run(name, step, variant)
        except Exception as error:
            raise RerunFailed(f"{name} failed when it ran again: {error}") from None

    a, b = run("old_step", old_step, Variant()), run("new_step", new_step, Variant())
    reruns = partial(rerun, "old_step", old_step), partial(rerun, "new_step", new_step)
    try:
        # Running a step again is cheap here, so it is always seen to repeat itself.
        result = investigate(a, b, *reruns, always_repeat=True)
    except Incomparable as reason:
        raise RuntimeError(f"cannot compare old_step (A) with new_step (B): {reason}") from None
    return Diff(result, Path.cwd())


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Put the model and the random state back after the block, from copies on the CPU."""
    params = [(param, param.grad, param.requires_grad) for param in model.parameters()]
    modules = [(module, dict(vars(module)), dict(buffers_of(module))) for module in model.modules()]
    tensors = [*model.parameters(), *model.buffers()]
    if not all(map(is_in_memory, tensors)):
        raise RuntimeError(f"cannot compare the steps: it would need {UNREADABLE}")
    values = [(t, t.data, t.detach().to("cpu", copy=True)) for t in tensors]
    for param, _, _ in params:
        param.grad = None
    try:
        with all_generators_restored({tensor.device for tensor in tensors}):
            yield
    finally:
        for module, attributes, buffers in modules:
            for name in vars(module).keys() - attributes.keys():  # a cache may be of another dtype
                del vars(module)[name]
            vars(module).update(attributes)
            buffers_of(module).update(buffers)
        for tensor, data, value in values:  # through `.data`, which spoils no graph that is alive
            tensor.grad = None
            if not torch.equal(data.cpu(), value):
                data.copy_(value)
            tensor.data = data
        for param, grad, requires_grad in params:
            param.requires_grad_(requires_grad).grad = grad
