"""How the cost of a whole `gradlab check --html` grows with the graph and with the optimizers.

Exits 1 if a target is missed. With arguments, it is the workload that they name.
"""

import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


def sequence(length: int) -> None:
    """A recurrent model whose loss has a term for each time step."""
    import torch
    from torch import nn

    model = nn.ModuleDict({"cell": nn.GRUCell(8, 32), "readout": nn.Linear(32, 8)})
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        frames, state, total = torch.randn(length + 1, 8, 8), torch.zeros(8, 32), 0
        for frame, following in itertools.pairwise(frames):
            state = model.cell(frame, state)
            total = total + nn.functional.mse_loss(model.readout(state), following)
        optimizer.zero_grad()
        (total / length).backward()
        optimizer.step()


def clients(count: int) -> None:
    """Federated averaging: each client trains a copy of the model, with an optimizer of its own."""
    import torch
    from torch import nn

    shared = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    shared.append(nn.Linear(32, 1))
    for _ in range(count // 10):
        mean = {name: torch.zeros_like(value) for name, value in shared.state_dict().items()}
        for _ in range(10):
            model = copy.deepcopy(shared)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for batch in torch.randn(2, 16, 16):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            for name, value in model.state_dict().items():
                mean[name] += value / 10
        shared.load_state_dict(mean)


class Cost(NamedTuple):
    """Of one process."""

    seconds: float  # of CPU, without importing torch, whose noise would hide a short run
    memory: float  # resident, at the peak


def run_workload(name: str, size: int) -> None:
    import torch

    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much more of torch
    print(time.process_time())
    {"sequence": sequence, "clients": clients}[name](size)


def cost(name: str, size: int, checked: bool) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        check = ["-m", "gradlab", "check", "--html", str(Path(folder, "report.html"))] * checked
        command = [sys.executable, *check, __file__, name, str(size)]
        out, errors = Path(folder, "out"), Path(folder, "errors")
        with out.open("w") as stdout, errors.open("w") as stderr:
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            child = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"{name} {size} failed or drew a warning:\n{errors.read_text()}")
        return Cost(usage.ru_utime + usage.ru_stime - float(out.read_text()), usage.ru_maxrss)


def over_unwatched(name: str, size: int, rounds: int = 1) -> Cost:
    """The seconds that checking adds, and the ratio of the memory: medians over the rounds."""
    pairs = [(cost(name, size, False), cost(name, size, True)) for _ in range(rounds)]
    added = Cost(
        statistics.median(checked.seconds - plain.seconds for plain, checked in pairs),
        statistics.median(checked.memory / plain.memory for plain, checked in pairs),
    )
    print(f"{name} {size}: {added.seconds:.2f} s added to {pairs[0][0].seconds:.2f} s", flush=True)
    return added


def main() -> int:
    short, long = over_unwatched("sequence", 125, rounds=3), over_unwatched("sequence", 1250)
    few, many = (over_unwatched("clients", count) for count in (200, 2000))
    rows = [
        ("added time, 1,250 time steps over 125", long.seconds / short.seconds, 12),
        ("added time, 2,000 optimizers over 200", many.seconds / few.seconds, 12),
        ("peak memory, 2,000 optimizers over unwatched", many.memory, 1.3),
    ]
    for label, ratio, target in rows:
        verdict = "met" if ratio <= target else "MISSED"
        print(f"{label:45} {ratio:6.3f}x  target {target}: {verdict}")
    return int(any(ratio > target for _, ratio, target in rows))


if __name__ == "__main__":
    sys.exit(run_workload(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main())
