"""A gradient-flow debugger and teaching tool for PyTorch.

PYTEST_DONT_REWRITE: or pytest warns that this was imported first, as under `gradlab check`.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from gradlab._support.user_files import keep_loaded as _keep_loaded

if _TYPE_CHECKING:
    from gradlab._api.attribution import attribute
    from gradlab._api.graph import graph
    from gradlab._api.trace import Trace, load
    from gradlab._api.watch import watch
    from gradlab._api.why import why

__version__ = "0.2.0"
__all__ = ["Trace", "attribute", "graph", "load", "watch", "why"]

# Imported on first use: the command line and the pytest plugin must start without torch.
_HOMES = {
    "Trace": "trace",
    "attribute": "attribution",
    "graph": "graph",
    "load": "trace",
    "watch": "watch",
    "why": "why",
}

_keep_loaded()  # the script may be edited long before it reaches its watch


def load_ipython_extension(shell: object) -> None:
    """IPython calls this for `%load_ext gradlab`, which adds the `%%gradlab` cell magic."""
    _import_module("gradlab._check.notebook").register(shell)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gradlab' has no attribute {name!r}")
    return getattr(_import_module(f"gradlab._api.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
