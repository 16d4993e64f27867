"""Tells a notebook's own code and variables from IPython's. It never imports IPython."""

import linecache
import sys
from typing import Any


def cell_name(file: str) -> str | None:
    """`In[3]`, for the temporary name that a cell was compiled under."""
    shell = _shell()
    named = shell.compile.format_code_name(file) if shell is not None else None
    return str(named[1]) if named else None


def only_calls_a_magic(file: str) -> bool:
    """IPython runs a `%%` cell as one call, whose argument is the cell's real code."""
    return cell_name(file) is not None and linecache.getline(file, 1).startswith(
        "get_ipython().run_cell_magic("
    )


def shell_variables() -> dict[str, object]:
    """`Out`, `exit` and the like, through which every other variable can be reached again."""
    return getattr(_shell(), "user_ns_hidden", {})


def _shell() -> Any:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(getattr(shell, "compile", None), "format_code_name") else None
