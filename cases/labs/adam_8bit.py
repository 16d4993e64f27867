"""8-bit Adam keeps its two moments in a byte each, with one scale for every block of 256."""

import sys

import lab_setup

import torch
from adam_8bit_parts import classifier, draw, quantizers, typical_error
from claims import Report
from memory_parts import add_variant, fashion, size
from options import refuse
from requirements import missing
from tensor_memory import tensor_bytes
from torch import nn
from torch.nn.functional import cross_entropy

import gradlab

args = add_variant(lab_setup.parser(__doc__)).parse_args()
if problem := missing("bitsandbytes"):
    refuse(problem)
from bitsandbytes.optim import Adam8bit  # noqa: E402

report = Report()
images, labels = fashion(512)
STEPS, LR = 60, 1e-3


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int = STEPS) -> list[float]:
    losses = []
    for step in range(steps):
        batch = slice(step % 8, None, 8)
        optimizer.zero_grad()
        loss = cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


model, model8 = classifier(), classifier()
adam = torch.optim.Adam(model.parameters(), lr=LR)
adam8 = Adam8bit(model8.parameters(), lr=LR)
losses = {"Adam": train(model, adam), "8-bit Adam": train(model8, adam8)}
state = {"Adam": tensor_bytes(adam.state), "8-bit Adam": tensor_bytes(adam8.state)}
final = {name: sum(curve[-8:]) / 8 for name, curve in losses.items()}
count = sum(p.numel() for p in model.parameters())
report.section(
    "The same training, with a quarter of the state",
    "Gradients and weights stay in float32: only the moments are rounded, between steps. Tensors"
    f" of under 4,096 values keep 32-bit moments. The model has {count:,} parameters.",
    columns=["", "state", "bytes a parameter", "first loss", "last epoch's loss"],
    rows=[
        [name, size(held), f"{held / count:.2f}", f"{losses[name][0]:.3f}", f"{final[name]:.3f}"]
        for name, held in state.items()
    ],
)
report.at_most("8-bit state, as a share of Adam's", state["8-bit Adam"] / state["Adam"], 0.28)
report.at_most("last loss, as a share of the first", final["8-bit Adam"] / losses["Adam"][0], 0.5)
report.at_most("gap to Adam's last loss", abs(final["8-bit Adam"] / final["Adam"] - 1), 0.05)

# Adam divides by the root of this moment, so its small values matter as much as its large ones.
moment = adam.state[model[1].weight]["exp_avg_sq"]
rounded = {name: quantize(moment) for name, quantize in quantizers().items()}
errors = {name: typical_error(values, moment) for name, values in rounded.items()}
spiked = moment.clone()
spiked[0, 0] = 1e4 * moment.max()  # one gradient that is 100 times the largest
outlier = {name: typical_error(quantize(spiked), spiked) for name, quantize in quantizers().items()}
report.section(
    "Why blocks",
    "A byte holds 256 levels, up to the largest value that shares the scale. bitsandbytes spaces"
    " them dynamically, closer near zero, which does most of the work until an outlier comes. In"
    " blocks, that coarsens only its 255 neighbours. These are mean relative errors of the first"
    " layer's second moment, as Adam left it and with one value 10,000 times the largest.",
    columns=["one scale for", "as trained", "with one outlier"],
    rows=[[name, f"{errors[name]:.2%}", f"{outlier[name]:.2%}"] for name in rounded],
)
for label, levels, error in (("even levels", "even", errors), ("outlier", "dynamic", outlier)):
    ratio = error[f"each block, {levels} levels"] / error[f"the tensor, {levels} levels"]
    report.at_most(f"{label}: block error over whole-tensor", ratio, 0.5)

if args.variant == "all":
    naive = classifier()
    optimizer = torch.optim.Adam(naive.parameters(), lr=LR)

    def round_the_moment(*_: object) -> None:
        for moments in optimizer.state.values():
            moments["exp_avg_sq"] = quantizers()["the tensor, even levels"](moments["exp_avg_sq"])

    optimizer.register_step_post_hook(round_the_moment)
    reference = classifier()
    with gradlab.watch(model=naive) as trace:
        losses["one scale, even levels"] = train(naive, optimizer, 20)
    with gradlab.watch(model=reference) as healthy:
        train(reference, Adam8bit(reference.parameters(), lr=LR), 20)
    largest = [
        max(row["update_ratio"] or 0 for row in watched.history() if row["step"] > 0)
        for watched in (trace, healthy)
    ]
    report.section(
        "The classic mistake: one scale for the whole tensor",
        "Where the second moment rounds to zero, Adam divides by almost nothing. gradlab's"
        " trace.history() gives each update's size as a share of its weights.",
        columns=["", "largest update ratio in 20 steps"],
        rows=zip(
            ("one scale, even levels", "8-bit Adam"), map("{:.3g}".format, largest), strict=True
        ),
    )
    report.above("the mistake: times larger updates", largest[0] / largest[1], 10)

report.figure(draw(losses, moment, rounded))
sys.exit(report.show())
