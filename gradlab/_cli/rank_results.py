"""Runs a module of gradlab's as several ranks, and brings back what each one measured."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

from gradlab._cli.errors import ScriptError
from gradlab._cli.launch import launch

Result = TypeVar("Result")


def gather(module: str, args: Sequence[str], processes: int, kind: type[Result]) -> list[Result]:
    """Each rank's result, in order. Run as `__main__`, the module must call `be_a_rank`."""
    with tempfile.TemporaryDirectory(prefix="gradlab-") as folder:
        # -P: a file in the user's folder must not shadow a library.
        launch([sys.executable, "-P", "-m", module, folder, *args], processes)
        files = [Path(folder, str(rank)) for rank in range(processes)]
        return [msgspec.msgpack.decode(file.read_bytes(), type=kind) for file in files]


def be_a_rank(measure: Callable[..., object]) -> NoReturn:
    """Call `measure` with the `args` of `gather`, hand in its result, and exit."""
    import torch.distributed as dist

    folder, *args = sys.argv[1:]
    try:
        result = measure(*args)
    except ScriptError as error:
        sys.exit(str(error))
    Path(folder, os.environ["RANK"]).write_bytes(msgspec.msgpack.encode(result))
    if dist.is_initialized():
        dist.barrier()  # no rank leaves while another still needs it
    # A gloo thread that drops its last tensor while Python shuts down aborts the process.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
