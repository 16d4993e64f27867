"""Tells a notebook's own code and variables from IPython's. It never imports IPython."""

import linecache
import sys
from typing import Any

_numbers: dict[str, int] = {}  # by file, of the cells that gradlab itself has compiled


def cell_name(file: str) -> str | None:
    """`In[3]`, for the temporary name that a cell was compiled under."""
    if (shell := _shell()) is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        named = shell.compile.format_code_name(file)
        return str(named[1]) if named else None
    number = _numbers.get(file) or _number_in_history(shell, file)
    return None if number is None else f"In[{number}]"


def cache_cell(shell: Any, source: str, number: int) -> str:
    """Have IPython keep this source as the cell of this number. Returns its temporary name."""
    file: str = shell.compile.cache(source, number)
    _numbers[file] = number
    return file


def only_calls_a_magic(file: str) -> bool:
    """IPython runs a `%%` cell as one call, whose argument is the cell's real code."""
    return cell_name(file) is not None and linecache.getline(file, 1).startswith(
        "get_ipython().run_cell_magic("
    )


def shell_variables() -> dict[str, object]:
    """`Out`, `exit` and the like, through which every other variable can be reached again."""
    return getattr(_shell(), "user_ns_hidden", {})


def _number_in_history(shell: Any, file: str) -> int | None:
    """IPython 7, which Colab has, keeps a file's text but not its number. The latest run counts."""
    if (entry := getattr(linecache, "_ipython_cache", {}).get(file)) is None:
        return None
    text, cells = "".join(entry[2]).strip(), shell.history_manager.input_hist_parsed
    return next((n for n in reversed(range(len(cells))) if cells[n].strip() == text), None)


def _shell() -> Any:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "compile") else None
