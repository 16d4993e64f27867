"""Reads from the environment which rank of a job this process is, and where rank 0 can be met."""

import os
import re
import zlib
from contextlib import suppress

import psutil

from gradlab._support.commands import UsageError

# The innermost launcher's come first: torchrun may run under mpirun, and both under SLURM.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_NODE_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
_PORTS = range(20000, 29000)  # below torch's default, and below those that the system hands out


def rank_and_size() -> tuple[int, int]:
    """This process's rank and the number of ranks, or 0 and 1 if no launcher started it."""
    return _place()[1:]


def outlives_failures() -> bool:
    """Whether the launcher lets this rank go on when another fails, as `srun` does."""
    return _place()[0] == "SLURM_PROCID"


def _place() -> tuple[str | None, int, int]:
    """The variable that gives the rank, the rank, and the number of ranks."""
    for rank_name, size_name in _RANK_AND_SIZE:
        rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
        if not (rank.isdecimal() and size.isdecimal()):
            continue
        if rank_name == "SLURM_PROCID" and _is_slurms_shell():
            break
        if int(rank) >= int(size):
            raise UsageError(f"{rank_name} is {rank}, but {size_name} is only {size}")
        return rank_name, int(rank), int(size)
    return None, 0, 1


def meeting_address() -> tuple[str, int]:
    """Rank 0's host and a port. SLURM names neither, so they follow from its nodes and its job."""
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if "SLURM_PROCID" in os.environ:
        host = host or _first_node()
        port = port or str(_PORTS[zlib.crc32(job_name().encode()) % len(_PORTS)])
    if not host or not port.isdecimal() or int(port) >= 2**16:
        raise OSError("MASTER_ADDR and MASTER_PORT do not name an address")
    return host, int(port)


def job_name() -> str:
    """The same on all ranks. It keeps apart two of SLURM's jobs that come to one port."""
    if "MASTER_PORT" in os.environ:  # then the user keeps them apart, and ranks may span steps
        return "gradlab"
    return f"gradlab {os.environ.get('SLURM_JOB_ID')} {os.environ.get('SLURM_STEP_ID')}"


def will_restart() -> bool:
    """Whether torchrun would start the ranks again after a failure."""
    done, allowed = (
        os.environ.get(f"TORCHELASTIC_{name}", "") for name in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return done.isdecimal() and allowed.isdecimal() and int(done) < int(allowed)


def _is_slurms_shell() -> bool:
    """A batch script and an interactive shell have the variables of task 0, but run only once."""
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return is_batch or ("SLURM_PTY_PORT" in os.environ and _task_has_terminal())


def _task_has_terminal() -> bool:
    """The shell's has, however this command is redirected. A task that it starts has none."""
    with suppress(psutil.Error, ValueError):
        pid = int(os.environ.get("SLURM_TASK_PID", os.getpid()))
        return psutil.Process(pid).terminal() is not None
    return False


def _first_node() -> str:
    """`gpu03` for `gpu[03-05],big1`, and loopback if there is only one node."""
    nodes = next(filter(None, map(os.environ.get, _NODE_LISTS)), "")
    if not re.search(r"[\[,]", nodes):
        return "127.0.0.1"
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
