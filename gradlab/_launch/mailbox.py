"""The folder through which a rank or a followed child gets its task, and sends its messages."""

import time
from pathlib import Path

import msgspec

from gradlab._launch.messages import Message
from gradlab._support.files import write_atomically

TASK, STOP = "task.json", "stop"
_SUFFIX = ".message"


def post(folder: Path, message: Message) -> None:
    file = folder / f"{time.perf_counter_ns():020}{_SUFFIX}"  # they sort by age
    write_atomically(file, msgspec.json.encode(message))


def take(folder: Path) -> Message | None:
    """The oldest message, which is removed."""
    oldest = min(folder.glob(f"*{_SUFFIX}"), default=None)
    if oldest is None:
        return None
    message = msgspec.json.decode(oldest.read_bytes(), type=Message)
    oldest.unlink()
    return message


def no_room(folder: str | Path, error: OSError) -> str:
    return (
        f"cannot write to the temporary folder {folder}: {error.strerror}."
        " Free some room, or set TMPDIR to another folder"
    )
