"""8 micro-batches of 8 give the gradient of one batch of 64, with an eighth of the activations."""

import sys

import lab_setup

import torch
from accelerate import Accelerator
from accumulation_parts import Trial, draw, normalized, sentences
from claims import Report
from memory_parts import DEVICE, add_variant, fashion, gap, show_mistake, size
from networks import Net
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import gradlab

args = add_variant(lab_setup.parser(__doc__)).parse_args()
report = Report()
torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False  # on a GPU, its rounding would drown the comparison
images, labels = fashion(64)
net = Net().to(DEVICE)
EVEN, UNEVEN, ROUNDING = [8] * 8, [30, 30, 4], 1e-5


def by_hand(model: nn.Module, x: Tensor, y: Tensor, sizes: list[int], weigh: bool = False) -> Trial:
    """`.grad` adds up the micro-batches, so each mean loss needs its share of the batch."""
    with Trial(model) as trial:
        for inputs, targets in zip(x.split(sizes), y.split(sizes), strict=True):
            share = 1 / len(sizes)
            if weigh:
                share = int((targets >= 0).sum()) / int((y >= 0).sum())  # padding is -100
            loss = cross_entropy(trial.model(inputs).flatten(0, -2), targets.flatten())
            (loss * share).backward()
        trial.optimizer.step()
    return trial


def with_accelerate(model: nn.Module) -> Trial:
    accelerator = Accelerator(cpu=DEVICE.type == "cpu", gradient_accumulation_steps=8)
    with Trial(model) as trial:
        model, optimizer = accelerator.prepare(trial.model, trial.optimizer)
        for inputs, targets in zip(images.split(8), labels.split(8), strict=True):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(inputs), targets))  # divides by 8
                optimizer.step()  # these two do nothing until the eighth micro-batch
                optimizer.zero_grad()
    return trial


def error(model: nn.Module, x: Tensor, y: Tensor, sizes: list[int], weigh: bool = False) -> float:
    return gap(by_hand(model, x, y, sizes, weigh).gradient, by_hand(model, x, y, [64]).gradient)


whole = by_hand(net, images, labels, [64])
micro = {"by hand": by_hand(net, images, labels, EVEN), "Accelerate": with_accelerate(net)}
trials = {"one batch of 64": whole} | {f"8 x 8, {name}": trial for name, trial in micro.items()}
gaps = {name: gap(trial.gradient, whole.gradient) for name, trial in trials.items()}
report.section(
    "One step, three ways",
    "Backward frees a micro-batch's activations before the next one runs, and adds its gradient to"
    " .grad. The gap is the distance from the whole batch's gradient, as a share of its norm.",
    columns=["", "activations after forward", "gradient gap"],
    rows=[[name, size(t.activations), f"{gaps[name]:.1e}"] for name, t in trials.items()],
)
for name, trial in micro.items():
    report.at_most(f"{name}: gap to the whole batch", gaps[f"8 x 8, {name}"], ROUNDING)
    report.above(f"{name}: times fewer activations", whole.activations / trial.activations, 7)

# For each pitfall: the arguments that break the equality, and those that restore it.
text = sentences(64)
pitfalls = {
    "BatchNorm": ("GroupNorm", (normalized("batch"), images, labels, EVEN)),
    "sizes 30, 30, 4": ("weigh by samples", (net, images, labels, UNEVEN)),
    "uneven token counts": ("weigh by tokens", (*text, EVEN)),
}
cured = {
    "BatchNorm": error(normalized("group"), images, labels, EVEN),
    "sizes 30, 30, 4": error(net, images, labels, UNEVEN, weigh=True),
    "uneven token counts": error(*text, EVEN, weigh=True),
}
for name, (cure, _) in pitfalls.items():
    report.at_most(f"{cure}: gap", cured[name], ROUNDING)

broken = {}
if args.variant == "all":
    broken = {name: error(*setup) for name, (_, setup) in pitfalls.items()}
    report.section(
        "What breaks the equality",
        "BatchNorm takes its statistics from the micro-batch. And a mean of means is the mean only"
        " if each has as many samples, or as many tokens that are not padding.",
        columns=["", "gap", "cure", "gap, cured"],
        rows=[[n, f"{broken[n]:.1e}", pitfalls[n][0], f"{cured[n]:.1e}"] for n in pitfalls],
    )
    for name, value in broken.items():
        report.above(f"{name}: gap", value, 1000 * ROUNDING)

    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with gradlab.watch(model=net) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            for inputs, targets in zip(images.split(8), labels.split(8), strict=True):
                loss = cross_entropy(net(inputs), targets)
                loss.backward()
            optimizer.step()
    norm = sum(grad.norm**2 for grad in trace.grads(check=3, step=0).values()) ** 0.5
    factor = norm / float(whole.gradient.norm())
    seen = f"Without the division, the gradient is {factor:.2f} times the whole batch's."
    show_mistake(report, "no scaling", seen, trace, "accumulation-scale")
    report.at_most("no scaling: distance of that factor from 8", abs(factor - 8), 1e-3)

report.figure(draw(trials, broken, cured, ROUNDING))
sys.exit(report.show())
