"""`assert_additive`. torch is imported on use, because the pytest plugin loads this file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gradlab.testing._arguments import check_tolerances
from gradlab.testing._failure import message

if TYPE_CHECKING:
    from torch import Tensor, nn


def assert_additive(
    losses: Mapping[str, "Tensor"],
    modules: "nn.Module | Mapping[str, nn.Module] | None" = None,
    *,
    total: "Tensor | None" = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Assert that the gradient of the total is the sum of the losses' gradients.

    `losses` holds the named scalar terms, each with its weight applied. `total` is the loss that
    your code built from them, and defaults to their sum. Every element of every parameter that
    any of them reaches is compared; `modules` supplies the parameters' names.

    An element passes if it is within `atol + rtol * scale`, where `scale` is the parameter's
    largest sum of the terms' gradient magnitudes. The default tolerances allow for rounding in
    the precision that ran, under autocast and TF32 too. None is not zero, and NaN or Inf never
    passes.

    Call it before `backward`. It runs one `autograd.grad` pass for each loss and one for the
    total, keeps the graph, and leaves `.grad` alone. Gradient hooks fire in those passes. A custom
    Function's backward runs on copies, and where it cannot, this raises RuntimeError.
    """
    __tracebackhide__ = True
    from gradlab._api.arguments import named_losses, named_modules, parameter_names
    from gradlab._experiments.attribution.hazards import Declined
    from gradlab.testing._additivity import compare

    check_tolerances(rtol=rtol, atol=atol)
    terms = named_losses(losses)
    names = parameter_names(named_modules(modules))
    try:
        mismatches, compared = compare(terms, total, names, rtol, atol)
    except Declined as reason:
        raise RuntimeError(f"gradlab declines to check the sum: {reason}") from reason.__cause__
    if mismatches:
        parts = " + ".join(f"grad({name})" for name in terms)
        headline = f"grad(total) is not {parts} for {len(mismatches)} of {compared} parameters"
        raise AssertionError(message(headline, mismatches))
