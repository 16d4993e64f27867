"""Filters what native code writes to stderr, which Python's own redirection does not reach."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def filtered_stderr(keep: Callable[[bytes], bool]) -> Iterator[None]:
    """Hold back all that the block writes, then pass on the lines to keep."""
    try:
        stderr = os.dup(2)
    except OSError:  # closed, as under pythonw
        yield
        return
    with open(stderr, "wb") as original, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            held.seek(0)
            original.writelines(line for line in held if keep(line))
