"""Kill a training run, resume it bit for bit, then see the drift from each piece left out."""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import lab_setup

import fashion_tensors
import hardware
import options
import torch
from accelerate import Accelerator
from claims import Report
from matplotlib.figure import Figure
from resume_store import Store
from torch import Tensor, nn

import gradlab

BACKENDS, BATCH, KILLED = ("torch", "accelerate"), 32, 137
PIECES = ("optimizer", "scheduler", "RNG", "data position")

parser = lab_setup.parser(__doc__)
add, count = parser.add_argument, {"type": options.positive, "metavar": "N"}
add("--backend", choices=BACKENDS, help="only torch.save, or only save_state (default: both)")
add("--steps", **count, default=55, help="length of the run (default 55)")
add("--save-every", **count, default=10, help="steps between checkpoints (default 10)")
add("--keep", type=options.positive, default=2, metavar="K", help="checkpoints to keep (default 2)")
add("--kill-at", **count, default=40, help="die after step N, or during its save (default 40)")
add("--resume-from", metavar="PATH|latest", help="kill nothing: resume an earlier run's checkpoint")
add("--variant", choices=("all", "correct"), default="all", help="correct: leave nothing out")
add("--victim", action="store_true", help=argparse.SUPPRESS)  # this is the process that dies
args = parser.parse_args()
report = Report()
device = hardware.choose(dtype=torch.float32)
generator = torch if device.type == "cpu" else torch.get_device_module(device)  # dropout's
images, labels = (tensor.to(device) for tensor in fashion_tensors.training_set())
stores = {backend: Store(args.out / "resume" / backend, args.keep) for backend in BACKENDS}


class Run:
    """Everything that a fresh process builds before it trains or resumes."""

    def __init__(self, backend: str) -> None:
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10)
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: (1 + math.cos(math.pi * step / args.steps)) / 2
        )
        self.backend, self.step, self.position = backend, 0, 0
        self.accelerator = (
            Accelerator(cpu=device.type == "cpu") if backend == "accelerate" else None
        )
        if self.accelerator:
            model, optimizer, scheduler = self.accelerator.prepare(model, optimizer, scheduler)
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler

    def save(self, folder: Path) -> None:
        if self.accelerator:
            self.accelerator.save_state(str(folder))  # the same four things
        else:
            state = {
                "model": self.model.state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "scheduler": self.scheduler.state_dict(),
                "RNG": generator.get_rng_state(),
            }
            torch.save(state, folder / "state.pt")
        # Neither saves these. JSON, because register_for_checkpointing would load a pickle.
        progress = {"backend": self.backend, "steps": args.steps, "step": self.step}
        (folder / "progress.json").write_text(json.dumps(progress | {"position": self.position}))

    def load(self, folder: Path, without: str = "") -> "Run":
        progress = json.loads((folder / "progress.json").read_text())
        self.step = progress["step"]
        if without != "data position":
            self.position = progress["position"]
        if self.accelerator:
            self.accelerator.load_state(str(folder), load_kwargs={"weights_only": True})
            return self
        state = torch.load(folder / "state.pt", map_location="cpu", weights_only=True)
        self.model.load_state_dict(state["model"])
        if without != "optimizer":
            self.optimizer.load_state_dict(state["optimizer"])
        if without != "scheduler":
            self.scheduler.load_state_dict(state["scheduler"])
        if without != "RNG":
            generator.set_rng_state(state["RNG"])
        return self

    def next_batch(self) -> Tensor:
        """An epoch's order depends on its number alone, so one integer says where the data is."""
        epoch, index = divmod(self.position, len(labels) // BATCH)
        self.position += 1
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        return order.split(BATCH)[index]

    def train(self, store: Store | None = None) -> dict[int, tuple[Tensor, Tensor]]:
        """Train to the end. Returns each step's gradient and new weights."""
        history, parameters = {}, [*self.model.parameters()]
        backward = self.accelerator.backward if self.accelerator else Tensor.backward
        while self.step < args.steps:
            rows = self.next_batch()
            self.optimizer.zero_grad()
            backward(nn.functional.cross_entropy(self.model(images[rows]), labels[rows]))
            self.optimizer.step()
            self.scheduler.step()
            self.step += 1
            history[self.step] = flat([p.grad for p in parameters]), flat(parameters)
            if store and self.step % args.save_every == 0 and self.step < args.steps:
                with store.writing(self.step) as draft:
                    self.save(draft)
                    self.die_if_due()  # the worst moment: written, and not yet published
            self.die_if_due()
        return history

    def die_if_due(self) -> None:
        if args.victim and self.step == args.kill_at:
            os._exit(KILLED)  # as under kill -9, no handler runs and nothing is flushed


def flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gap(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def train_and_die(backends: list[str]) -> dict[str, Path]:
    """Run this script in new processes, and return the latest checkpoint that each left."""
    if not args.save_every < args.kill_at <= args.steps:
        options.refuse("--kill-at must be above --save-every, and at most --steps")
    names = ("out", "steps", "save_every", "keep", "kill_at")
    shared = [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in names]
    # The number of threads decides the order of a sum, and so its last bits.
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, __file__, "--victim", *shared, "--backend"]
    victims = [subprocess.Popen([*command, backend], env=environment) for backend in backends]
    if (statuses := [victim.wait() for victim in victims]) != [KILLED] * len(victims):
        raise RuntimeError(f"a run ended before it could be killed: exit statuses {statuses}")
    return {backend: stores[backend].checkpoints()[-1] for backend in backends}


def find_checkpoints(backends: list[str]) -> dict[str, Path]:
    """The checkpoints that --resume-from names, once each is known to load."""
    paths = [Path(args.resume_from)]
    if args.resume_from == "latest":
        paths = [path for backend in backends for path in stores[backend].checkpoints()[-1:]]
    if not paths:
        options.refuse(f"there is no checkpoint in {args.out / 'resume'} to resume from")
    found = {}
    for path in paths:
        try:
            progress = json.loads((path / "progress.json").read_text())
            for name, allowed in (("steps", [args.steps]), ("backend", backends)):
                if progress[name] not in allowed:
                    options.refuse(f"{path} was saved with --{name} {progress[name]}")
            Run(progress["backend"]).load(path)
        except Exception as error:  # every library has its own for a damaged file
            options.refuse(f"{path} is not a whole checkpoint folder ({type(error).__name__})")
        found[progress["backend"]] = path
    return found


backends = [args.backend] if args.backend else [*BACKENDS]
if args.victim:
    stores[args.backend].clear()
    Run(args.backend).train(stores[args.backend])
checkpoints = find_checkpoints(backends) if args.resume_from else train_and_die(backends)
unbroken = {backend: Run(backend).train() for backend in checkpoints}

# The mistakes run first, because the real resume goes on to delete the checkpoint.
mistakes = {}
for piece in PIECES if args.variant == "all" and "torch" in checkpoints else ():
    with gradlab.watch() as trace:
        history = Run("torch").load(checkpoints["torch"], without=piece).train()
    mistakes[piece] = history, trace.findings(select=["resume-state-lost"])

figure = Figure(figsize=(8, 4.5), layout="constrained")
axis = figure.subplots()
results = []
for backend, checkpoint in checkpoints.items():
    run, store = Run(backend).load(checkpoint), stores[backend]
    history = run.train(store)
    pairs = [(history[step], unbroken[backend][step]) for step in history]
    gradients, weights = (sum(int((a[i] != b[i]).sum()) for a, b in pairs) for i in (0, 1))
    report.equal(f"{backend}: gradient values that differ", gradients, 0)
    report.equal(f"{backend}: weight values that differ", weights, 0)
    drift = [gap(a[1], b[1]) for a, b in pairs]
    style = "k-" if backend == "torch" else "kx"
    axis.plot([*history], drift, style, label=f"everything restored, {backend}")

    final, draft = store.folder / "final.pt", store.folder / "final.part"
    store.folder.mkdir(parents=True, exist_ok=True)
    torch.save(run.model.state_dict(), draft)  # to use the model, the weights are enough
    draft.replace(final)
    kept = store.checkpoints()
    sizes = [sum(file.stat().st_size for file in path.iterdir()) for path in kept]
    names = ", ".join(path.name.removeprefix("step-") for path in kept)
    results.append([backend, min(history) - 1, names, max(sizes, default=0), final.stat().st_size])
    report.files[f"{backend} checkpoints"] = str(store.folder)

killed = f"A separate process died at step {args.kill_at} of {args.steps}, with no chance to tidy. "
report.section(
    "Resumed" if args.resume_from else "Killed and resumed",
    ("" if args.resume_from else killed)
    + "A checkpoint gets its name only once it is complete, so a death during a save costs that"
    " save alone. Every gradient and weight after the resume is compared with an unbroken run's.",
    columns=["backend", "resumed at", "steps kept", "checkpoint bytes", "final.pt bytes"],
    rows=results,
)

results, warnings = [], []
for piece, (history, findings) in mistakes.items():
    expected, first = unbroken["torch"], min(history)
    drift = [gap(history[step][1], expected[step][1]) for step in history]
    axis.plot([*history], drift, label=f"without {piece}")
    first_gap = gap(history[first][0], expected[first][0])
    results.append(
        [piece, f"{first_gap:.1%}", f"{drift[-1]:.1%}", "warns" if findings else "silent"]
    )
    warnings += [f"{f.severity}[{f.rule}]: {f.message}" for f in findings]
    if piece in ("optimizer", "scheduler"):
        report.equal(f"no {piece}: gradlab's warnings", len(findings), 1)
    # A restored optimizer brings the first step's rate with it; the schedule shows from the second.
    if piece != "scheduler" or len(history) > 1:
        report.above(f"no {piece}: the weights drift", drift[-1], 0)
if mistakes:
    report.section(
        "One piece left out",
        "Without the optimizer or the scheduler, the first gradient is right and the updates are"
        " wrong, and gradlab warns. Without the RNG or the data position, dropout or the batch"
        " differs. That is still valid training, so only a comparison like this one shows it.",
        quote="\n".join(warnings),
        columns=["left out", "first gradient is off by", "final weights are off by", "gradlab"],
        rows=results,
    )

axis.set(title="Drift after resuming", xlabel="step")
axis.set_ylabel("relative distance from the unbroken run's weights")
axis.legend()
report.figure(figure)
sys.exit(report.show())
