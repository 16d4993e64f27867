"""Writes to a stderr that may be closed or full, and filters what native code writes to it."""

import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO


def write(stream: TextIO | None, text: str) -> OSError | None:
    """Write the text now. A failure is returned, and leaves nothing in the stream's buffer.

    Left there, it would fail the user's next flush, and turn their exit code into 120.
    """
    try:
        if stream is None:
            raise ValueError
        stream.flush()
        if any(stream is standard for standard in (sys.__stderr__, sys.__stdout__)):
            descriptor, encoding = stream.fileno(), stream.encoding
            with open(descriptor, "w", -1, encoding, "backslashreplace", closefd=False) as own:
                own.write(text)
        else:
            stream.write(text)
            stream.flush()
    except OSError as error:
        return error
    except Exception:  # closed, or replaced by something that is no stream
        return OSError(errno.EBADF, "it is closed")
    return None


def say(line: str) -> None:
    """Tell the user while their code runs. It never raises, and never touches their stdout."""
    write(sys.stderr, f"{line}\n")


def conclude(text: str, gist: str) -> None:
    """Print a command's final text. If stderr cannot take it, a line on stdout gives its gist."""
    error = write(sys.stderr, text)
    if error is not None and not isinstance(error, BrokenPipeError):  # its reader chose to leave
        write(sys.stdout, f"gradlab: cannot write to stderr ({error.strerror or error}): {gist}\n")


def drop_unwritable() -> None:
    """Forget a stderr that cannot be flushed, for which Python would exit with 120."""
    if write(sys.stderr, "") is not None:
        sys.stderr = None


@contextmanager
def filtered_stderr(keep: Callable[[bytes], bool]) -> Iterator[None]:
    """Hold back all that the block writes, then pass on the lines to keep."""
    with ExitStack() as stack:
        # With no stderr, descriptor 2 may be any file's. With no room, nothing is held back.
        with suppress(OSError):
            if sys.__stderr__ is not None:
                stack.enter_context(_held_back(keep))
        yield


@contextmanager
def _held_back(keep: Callable[[bytes], bool]) -> Iterator[None]:
    with open(os.dup(2), "wb", buffering=0) as original, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            held.seek(0)
            with suppress(OSError):
                original.writelines(line for line in held if keep(line))
