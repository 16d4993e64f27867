"""Train many spiral classifiers at once under torch.func.vmap, and compare with a loop."""

import math
import sys
import time
from collections.abc import Callable

import lab_setup

import hardware
import options
import torch
from claims import Report
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn.functional import nll_loss

import gradlab

parser = lab_setup.parser(__doc__)
add = parser.add_argument
add("--members", type=options.positive, default=3, metavar="N", help="ensemble size (default 3)")
add("--steps", type=options.positive, default=2000, metavar="N", help="SGD steps (default 2000)")
add("--variant", choices=("all", "correct"), default="all", help="correct: no mistakes, no race")
args = parser.parse_args()
report = Report()
device = hardware.choose()
RATE = 0.2
Weights = dict[str, Tensor]

# Two spirals. In float64, rounding cannot tip a ReLU one way in a member and another in its twin.
torch.manual_seed(0)
radius, labels = torch.linspace(0, 1, 100).sqrt(), torch.randint(2, (100,))
angle = 2 * math.pi * radius + math.pi * labels
points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(100, 2)
points, labels = points.to(device, torch.float64), labels.to(device)


def classifiers(count: int) -> list[nn.Module]:
    layers = ((nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)) for _ in range(count))
    return [nn.Sequential(*each, nn.LogSoftmax(-1)).to(points) for each in layers]


skeleton = classifiers(1)[0].to("meta")  # the code of a classifier, with no weights of its own


def predict(weights: Weights, x: Tensor) -> Tensor:
    return functional_call(skeleton, weights, (x,))


def member_loss(weights: Weights) -> Tensor:
    return nll_loss(predict(weights, points), labels)


def train_together(models: list[nn.Module], steps: int) -> Weights:
    """The technique: one tensor for each parameter, with the members along its first axis."""
    stacked, _ = stack_module_state(models)
    optimizer = torch.optim.SGD(stacked.values(), lr=RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        vmap(member_loss)(stacked).sum().backward()  # a sum leaves each member its own gradient
        optimizer.step()
    return stacked


def train_in_turn(models: list[nn.Module], steps: int) -> None:
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
        for _ in range(steps):
            optimizer.zero_grad()
            nll_loss(model(points), labels).backward()
            optimizer.step()


def flat(weights: Weights, member: int) -> tuple[Tensor, Tensor]:
    """One member's weights and last gradient, each as a vector."""
    values = torch.cat([tensor.detach()[member].flatten() for tensor in weights.values()])
    return values, torch.cat([tensor.grad[member].flatten() for tensor in weights.values()])


def gap(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def step_seconds(train: Callable[[list[nn.Module], int], object], size: int) -> float:
    """The best of three tries: noise only ever adds time."""
    models, tries = classifiers(size), []
    for _ in range(3):
        start = time.perf_counter()
        train(models, 8)
        if device.type != "cpu":
            torch.accelerator.synchronize()
        tries.append((time.perf_counter() - start) / 8)
    return min(tries)


twins = classifiers(args.members)
ensemble = train_together(twins, args.steps)  # stacking copies, so the twins are still untrained
train_in_turn(twins, args.steps)

rows = []
with torch.no_grad():
    guesses = vmap(predict, in_dims=(0, None))(ensemble, points).argmax(-1)
for member, twin in enumerate(twins):
    values, gradient = flat(ensemble, member)
    twin_values = torch.cat([p.detach().flatten() for p in twin.parameters()])
    twin_gradient = torch.cat([p.grad.flatten() for p in twin.parameters()])
    right = int((guesses[member] == labels).sum())
    rows.append([member + 1, right, gap(values, twin_values), gap(gradient, twin_gradient)])
report.section(
    "Each member against its twin",
    "stack_module_state stacks the members' weights, and vmap turns the loss of one member into"
    " the loss of all. A twin starts from the same weights and trains in an ordinary loop. The"
    f" gaps are relative, after {args.steps:,} steps.",
    columns=["member", "right of 100", "weight gap", "gradient gap"],
    rows=rows,
)
report.at_most("weights equal the twin's (worst gap)", max(row[2] for row in rows), 1e-9)
report.at_most("gradients equal the twin's (worst gap)", max(row[3] for row in rows), 1e-9)
if args.steps >= 2000:  # fewer are not expected to untangle the spirals
    report.above("points that the worst member gets right", min(row[1] for row in rows), 80)

figure = Figure(figsize=(13, 3.6), layout="constrained")
shown = min(args.members, 3)
axes = figure.subplots(1, shown + (args.variant == "all"), squeeze=False)[0]
side = torch.linspace(-1.2, 1.2, 120)
with torch.no_grad():
    grid = torch.cartesian_prod(side, side).to(points)
    chances = vmap(predict, in_dims=(0, None))(ensemble, grid)[..., 1].exp().cpu().numpy()
for member, axis in enumerate(axes[:shown]):
    chance = chances[member].reshape(120, 120).T
    axis.contourf(side, side, chance, levels=10, cmap="coolwarm", vmin=0, vmax=1, alpha=0.4)
    axis.contour(side, side, chance, levels=[0.5], colors="black", linewidths=1)
    axis.scatter(*points.T.tolist(), c=labels.tolist(), cmap="coolwarm", s=14)
    axis.set(title=f"Member {member + 1}: decision boundary", aspect="equal")

if args.variant == "all":
    sizes = [1, 4, 16, 64]
    loop = [1000 * step_seconds(train_in_turn, size) for size in sizes]
    batched = [1000 * step_seconds(train_together, size) for size in sizes]
    report.section(
        "The speed-up",
        "vmap pays Python's overhead once for the whole ensemble, and adds some of its own. These"
        f" times are from this run, on {device.type}; nothing is claimed about them.",
        columns=["members", "loop, ms a step", "vmap, ms a step", "speed-up"],
        rows=[
            [size, f"{a:.2f}", f"{b:.2f}", f"{a / b:.1f}x"]
            for size, a, b in zip(sizes, loop, batched, strict=True)
        ],
    )
    axes[-1].loglog(sizes, loop, "o-", label="loop")
    axes[-1].loglog(sizes, batched, "s-", label="vmap")
    axes[-1].set(title="Time for one step", xlabel="members", ylabel="ms")
    axes[-1].set_xticks(sizes, map(str, sizes))
    axes[-1].legend()

    # Mistake 1: the optimizer holds the models, while the gradients go to their stacked copies.
    models = nn.ModuleList(classifiers(4))

    with gradlab.watch(models=models) as trace:
        copies, _ = stack_module_state([*models])
        misplaced = torch.optim.SGD(models.parameters(), lr=RATE)
        for _ in range(5):
            misplaced.zero_grad()
            vmap(member_loss)(copies).sum().backward()
            misplaced.step()
    found = [finding for finding in trace.findings() if finding.severity != "note"]
    report.section(
        "Mistake: optimizing the originals",
        "stack_module_state copies. An optimizer over the original models steps without error and"
        " trains nothing. gradlab reports:",
        quote="\n".join(f"{f.severity}[{f.rule}]: {f.message}" for f in found),
    )
    left_out = [finding for finding in found if finding.rule == "not-optimized"]
    report.above("originals optimized: not-optimized findings", len(left_out), 0)

    # Mistake 2: the mean of the members' losses.
    norms = {}
    for combine in (torch.sum, torch.mean):
        copies, _ = stack_module_state([*models])
        optimizer = torch.optim.SGD(copies.values(), lr=RATE)
        with gradlab.watch() as trace:
            combine(vmap(member_loss)(copies)).backward()
            optimizer.step()
        norms[combine.__name__] = trace.scalars()["grad/norm"]
    report.section(
        "Mistake: averaging the members' losses",
        "The mean divides every member's gradient by the size of the ensemble, so under SGD a"
        " larger ensemble learns more slowly. It is valid code and draws no warning, but gradlab's"
        " snapshots of four members show it:",
        columns=["losses combined by", "gradient norm"],
        rows=norms.items(),
    )
    report.equal("mean of 4: gradient is smaller by", round(norms["sum"] / norms["mean"], 6), 4)

report.figure(figure)
sys.exit(report.show())
