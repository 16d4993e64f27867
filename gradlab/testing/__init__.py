"""Assertions about gradients, for any test runner. pytest also gets a `gradlab_trace` fixture."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from gradlab.testing._additive import assert_additive
    from gradlab.testing._findings import assert_no_findings
    from gradlab.testing._routes import assert_isolated, assert_reaches
    from gradlab.testing._same_steps import assert_same_grads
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

# Imported on first use: every pytest run loads this package, for its plugin.
_HOMES = {
    "assert_additive": "_additive",
    "assert_grad_sums": "_sums",
    "assert_isolated": "_routes",
    "assert_no_findings": "_findings",
    "assert_reaches": "_routes",
    "assert_same_grads": "_same_steps",
    "assert_trains_only": "_trains_only",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradlab.testing' has no attribute {name!r}")
    return getattr(_import_module(f"gradlab.testing.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
