"""`assert_reaches` and `assert_isolated`. The pytest plugin loads this file: no torch on import."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor, nn

    from gradlab._api.trace import Trace

Target: TypeAlias = "nn.Module | Tensor | str | Iterable[nn.Module | Tensor | str]"


def assert_reaches(loss: "Tensor | str", target: Target, *, trace: "Trace | None" = None) -> None:
    """Assert that the loss sends gradient to every trainable parameter of the target.

    Pass a tensor and a module, a parameter or several; or pass their names, and a `trace`.
    In a trace, a parameter counts as reached if any recorded backward pass reached it.

    It reads the graph and runs no backward pass, so a path that carries zeros still counts. It
    fails, and says so, where a compiled region or a reentrant checkpoint hides the answer.
    """
    __tracebackhide__ = True
    from gradlab.testing._route_failures import unreached
    from gradlab.testing._route_question import question

    if failure := unreached(question(loss, target, trace)):
        raise AssertionError(failure)


def assert_isolated(loss: "Tensor | str", target: Target, *, trace: "Trace | None" = None) -> None:
    """Assert that the loss sends gradient to no parameter of the target.

    The arguments and limits are those of `assert_reaches`. A failure shows the path.
    A frozen target, or a loss with no graph, would pass whatever the code did: ValueError.
    """
    __tracebackhide__ = True
    from gradlab.testing._route_failures import leak
    from gradlab.testing._route_question import question

    if failure := leak(question(loss, target, trace)):
        raise AssertionError(failure)
