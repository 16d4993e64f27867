"""Fine-tunes GPT-2 with all four memory techniques, adding them one at a time."""

import sys
from dataclasses import replace

import lab_setup

import torch
import workloads
from claims import Report
from finetune_parts import Run, draw, fresh, read_batches
from memory_parts import DEVICE, add_variant, gap, gradient, show_mistake, size
from options import above_zero, positive, refuse
from recipe import Recipe, Trainer, adam
from requirements import missing

import gradlab

parser = add_variant(lab_setup.parser(__doc__))
add = parser.add_argument
add("--model", default="tiny-gpt2", help="or a pretrained one, such as distilbert/distilgpt2")
add("--steps", type=positive, default=8, metavar="N", help="of the whole recipe (default 8)")
add("--batch-size", type=positive, default=8, metavar="B", help="sequences a step (default 8)")
add("--micro-batch", type=positive, default=4, metavar="M", help="sequences a pass (default 4)")
add("--seq-len", type=positive, default=32, metavar="T", help="tokens a sequence (default 32)")
add("--lr", type=above_zero, help="default 3e-3 from scratch, and 5e-5 for a pretrained model")
args = parser.parse_args()
if problem := missing("transformers", "bitsandbytes"):
    refuse(problem)
if args.steps < 2:
    refuse("--steps must be 2 or more: the optimizer's state exists only after the first")
if args.micro_batch >= args.batch_size:
    refuse(f"--micro-batch {args.micro_batch} must be less than --batch-size {args.batch_size}")
report = Report()
workload = workloads.language_model(args.model, args.seq_len, pretrained=True)
batches = read_batches(workload, args.steps, args.batch_size)
lr = args.lr or (3e-3 if args.model == "tiny-gpt2" else 5e-5)


def train(recipe: Recipe, steps: int) -> Run:
    trainer = Trainer(fresh(workload), recipe, DEVICE)
    optimizer = adam(trainer.masters, recipe.adam_8bit, lr)
    losses = []
    for step, batch in enumerate(batches[:steps]):
        with trainer.meter:
            losses.append(trainer.backward(batch).item())
        if step == 0:
            first = gradient(trainer.masters)
        with trainer.meter:
            trainer.update(optimizer)
            trainer.refresh()
    with torch.no_grad():
        after = workloads.loss_of(trainer.model, batches[0].to(DEVICE)).item()
    return Run(trainer.meter.peak, trainer.meter.host_peak, first, losses, after)


plain = train(recipe := Recipe(), args.steps)
runs, gaps = {"plain float32 Adam": plain}, {}
stages = {
    f"+ micro-batches of {args.micro_batch}": {"micro_batch": args.micro_batch},
    "+ checkpointing": {"checkpointing": True},
    "+ 8-bit Adam": {"adam_8bit": True},
    "+ bf16 copy, host masters": {"half": True},
}
for name, technique in stages.items():
    recipe = replace(recipe, **technique)
    runs[name] = full = train(recipe, args.steps if recipe.half else 2)
    gaps[name], full.gradient = gap(full.gradient, plain.gradient), None

report.section(
    f"Memory as each technique is added: {args.model}",
    f"Peak live tensor bytes, for {args.batch_size} sequences of {args.seq_len} tokens. The gap is"
    " the first gradient's distance from the plain run's, as a share of its norm."
    + (" Here the device is the CPU, so host tensors are counted apart." * (DEVICE.type == "cpu")),
    columns=["", "device", "host", "gradient gap"],
    rows=[[n, size(r.peak), size(r.host), f"{gaps.get(n, 0):.1e}"] for n, r in runs.items()],
)
report.section(
    "It still learns",
    "The working copy computes each micro-batch's gradient in bf16. The host adds those up in"
    " float32, steps the masters with 8-bit Adam, and copies them back.",
    columns=["loss on the first batch", "before", f"after {args.steps} steps"],
    rows=[
        [n, f"{r.losses[0]:.3f}", f"{r.after:.3f}"] for n, r in [("plain", plain), ("recipe", full)]
    ],
)
*exact, rounded = gaps.values()
report.at_most("float32 stages: worst gradient gap", max(exact), 1e-4)
report.at_most("whole recipe: gradient gap", rounded, 8 * torch.finfo(torch.bfloat16).eps)
report.above("whole recipe: fall of the loss", full.losses[0] - full.after, 0)
report.above(
    "as a share of the plain run's fall",
    (full.losses[0] - full.after) / (plain.losses[0] - plain.after),
    0.8,
)
report.at_most("whole recipe: share of the plain peak", full.peak / plain.peak, 0.5)
if args.model == "tiny-gpt2":  # where weights dwarf activations, the first two need not help
    for before, (name, run) in zip(runs.values(), [*runs.items()][1:], strict=False):
        report.above(f"{name}: bytes saved", before.peak - run.peak, 0)

if args.variant == "all":
    tiny = workloads.language_model("tiny-gpt2", 8)
    with gradlab.watch() as trace:
        model = fresh(tiny).to(DEVICE, torch.bfloat16)
        optimizer = adam(model.parameters(), eight_bit=True, lr=5e-5)
        for batch in read_batches(tiny, 5, 1):
            optimizer.zero_grad()
            workloads.loss_of(model, batch.to(DEVICE)).backward()
            optimizer.step()
    seen = "Stepping the bf16 copy itself saves the host's memory, and freezes LayerNorm's weights."
    show_mistake(report, "no master weights", seen, trace, "update-underflow")

report.facts["memory"] = {n: {"device": r.peak, "host": r.host} for n, r in runs.items()}
report.figure(draw(runs))
sys.exit(report.show())
