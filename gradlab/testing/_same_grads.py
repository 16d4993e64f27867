"""`assert_same_grads`. torch is imported on use, because the pytest plugin loads this file."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def assert_same_grads(
    old_step: Callable[[], object], new_step: Callable[[], object], model: "nn.Module"
) -> str:
    """Assert that two ways to write a step give the model the same gradients.

    Each step is called without arguments, and runs a forward and a backward pass. Both start from
    the same weights, buffers and random state, with no `.grad`, and the model is left as it was.

    It returns "identical" or "rounding". For "scaled" and "different" it fails with the
    explanation of `gradlab diff`, in which A is `old_step` and B is `new_step`. There is no
    tolerance to choose: in doubt, `old_step` runs again with its weights slightly perturbed. Steps
    that cannot be compared, such as one that does not repeat itself, raise RuntimeError.
    """
    __tracebackhide__ = True
    from gradlab._views.diff import diff_text
    from gradlab.testing._same_steps import compare_steps

    diff = compare_steps(old_step, new_step, model)
    if diff.result.parting is not None:
        raise AssertionError(f"{diff_text(diff).plain}\nA is old_step, and B is new_step.")
    return diff.result.verdict
