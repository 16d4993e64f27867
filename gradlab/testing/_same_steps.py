"""`assert_same_grads`: runs two steps from one state, and compares them as `gradlab diff` does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from gradlab._api.watching import watching
from gradlab._capture.measure.tensors import is_in_memory
from gradlab._capture.torch_internals import buffers_of
from gradlab._comparison.compare import investigate
from gradlab._comparison.result import Incomparable
from gradlab._comparison.runs import Run
from gradlab._experiments.sketching.observer import sketcher
from gradlab._experiments.state import all_generators_restored
from gradlab._trace.events import Backward
from gradlab._trace.record import UNREADABLE
from gradlab._views.diff import Diff, diff_text

Step = Callable[[], object]


def assert_same_grads(old_step: Step, new_step: Step, model: nn.Module) -> str:
    """Assert that two ways to write a step give the model the same gradients.

    Each step is called without arguments, and runs a forward and a backward pass. Both start from
    the same weights, buffers and random state, with no `.grad`, and the model is left as it was.

    It returns "identical" or "rounding". For "scaled" and "different" it fails with the
    explanation of `gradlab diff`, in which A is `old_step` and B is `new_step`. There is no
    tolerance to choose: in doubt, `old_step` runs again with its weights slightly perturbed. Steps
    that cannot be compared, such as one that does not repeat itself, raise RuntimeError.
    """
    __tracebackhide__ = True
    diff = compare_steps(old_step, new_step, model)
    if diff.result.parting is not None:
        raise AssertionError(f"{diff_text(diff).plain}\nA is old_step, and B is new_step.")
    return diff.result.verdict


def compare_steps(old_step: Step, new_step: Step, model: nn.Module) -> Diff:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy parameters: run one forward pass first")
    for name, step in (("old_step", old_step), ("new_step", new_step)):
        if not callable(step):
            raise TypeError(f"{name} must be a function, not a {type(step).__name__}")

    def run(name: str, step: Step, probe: tuple[int, float] | None = None) -> Run:
        observers = [sketcher(probe)]
        with _restored(model), watching(names={"model": model}, observers=observers) as trace:
            step()
        record = trace._data
        reached = any(isinstance(event, Backward) and event.reached for event in record.events)
        if not reached and not record.stop_cause:
            raise RuntimeError(f"{name} gave no parameter a gradient: it must call `backward`")
        return Run([record])

    def rerun(step: int, perturbation: float) -> Run:
        return run("old_step", old_step, (step, perturbation) if perturbation else None)

    a, b = run("old_step", old_step), run("new_step", new_step)
    try:
        # Running a step again is cheap here, so it is always seen to repeat itself.
        result = investigate(a, b, rerun, always_repeat=True)
    except Incomparable as reason:
        raise RuntimeError(f"cannot compare old_step (A) with new_step (B): {reason}") from None
    return Diff(result, a.record, b.record, Path.cwd())


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Put the model and the random state back after the block, from copies on the CPU."""
    params = [(param, param.grad, param.requires_grad) for param in model.parameters()]
    modules = [(module, module.training, dict(buffers_of(module))) for module in model.modules()]
    tensors = [*model.parameters(), *model.buffers()]
    if not all(map(is_in_memory, tensors)):
        raise RuntimeError(f"cannot compare the steps: it would need {UNREADABLE}")
    values = [(t, t.detach().to("cpu", copy=True)) for t in tensors]
    for param, _, _ in params:
        param.grad = None
    try:
        with all_generators_restored({tensor.device for tensor in tensors}):
            yield
    finally:
        for module, training, buffers in modules:
            module.training = training
            buffers_of(module).update(buffers)
        for tensor, value in values:
            tensor.data.copy_(value)  # through `.data`, which spoils no graph that is alive
        for param, grad, requires_grad in params:
            param.requires_grad_(requires_grad).grad = grad
