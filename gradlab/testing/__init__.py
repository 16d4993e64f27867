"""Assertions about gradients, for any test runner. pytest also gets a `gradlab_trace` fixture."""

from gradlab.testing._additive import assert_additive
from gradlab.testing._findings import assert_no_findings
from gradlab.testing._routes import assert_isolated, assert_reaches
from gradlab.testing._same_grads import assert_same_grads
from gradlab.testing._sums import assert_grad_sums
from gradlab.testing._trains_only import assert_trains_only

__all__ = [
    "assert_additive",
    "assert_grad_sums",
    "assert_isolated",
    "assert_no_findings",
    "assert_reaches",
    "assert_same_grads",
    "assert_trains_only",
]
