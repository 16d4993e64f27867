"""Will this model fit? Plans the memory of training it, without allocating the model."""

import sys

import lab_setup

import workloads
from claims import Report
from memory_parts import DEVICE, add_variant, show_mistake, size
from memory_plan_parts import billion, draw, letters, show_plans
from options import positive, refuse
from planner import Planner, budget, measured_peak, recipes
from recipe import Recipe, Trainer, adam
from requirements import missing

import gradlab

parser = add_variant(lab_setup.parser(__doc__))
add = parser.add_argument
add("--model", default="gpt2-xl", help="a transformers name or config, or module:factory")
add("--batch-size", type=positive, default=64, metavar="B", help="samples a step (default 64)")
add("--budget", type=budget, default="12GB", help="the device's memory (default 12GB)")
add("--micro-batch", type=positive, default=4, metavar="M", help="the largest to try (default 4)")
add("--seq-len", type=positive, metavar="T", help="tokens (default: the model's, up to 1024)")
add("--input-shape", type=workloads.shape, metavar="C,H,W", help="of one sample, for a factory")
add("--measure", action="store_true", help="also train --model for real, to check the plan")
args = parser.parse_args()
if problem := missing("transformers", "bitsandbytes"):
    refuse(problem)
report = Report()

workload = workloads.find(args.model, args.seq_len, args.input_shape)
micro = min(args.micro_batch, args.batch_size // 2) or None
try:
    planner = Planner(workload, args.batch_size)
    # Smaller micro-batches are slower, so shrink them only while nothing fits.
    while micro and micro > 1 and planner.plan(recipes(micro)[-1]).peak > args.budget:
        micro //= 2
    plans = {recipe: planner.plan(recipe) for recipe in recipes(micro)}
except Exception as error:  # the model is the user's code
    refuse(f"cannot run --model {args.model} on fake tensors: {workloads.first_line(error)}")
choice = next((recipe for recipe, plan in plans.items() if plan.peak <= args.budget), None)

parts = billion()
report.section(
    "The rule of thumb",
    "Float32 with Adam holds 16 bytes a parameter before any activation. For 1e9 parameters: "
    + ", ".join(f"{size(count)} of {name}" for name, count in parts.items())
    + f", so {size(sum(parts.values()))}.",
)
show_plans(report, workload, args.batch_size, args.budget, plans, choice)

if (args.model, args.batch_size, workload.shape) == ("gpt2-xl", 64, (1024,)):
    published = planner.plan(Recipe(4, checkpointing=True, adam_8bit=True, half=True))
    saved = planner.plan(Recipe()).optimizer - planner.plan(Recipe(adam_8bit=True)).optimizer
    report.section(
        "The published GPT-2 XL recipe",
        "All four techniques, with micro-batches of 4, take"
        f" {size(published.peak)} on the device and {size(published.host)} on the host. 8-bit Adam"
        f" saves {size(saved)} ({saved / 2**30:.1f} GiB), on the host once the masters are there.",
    )
    report.at_most("the published recipe's peak, in GB", published.peak / 1e9, 12)

# Check the method on a model that can be trained here.
tiny = workloads.find("tiny-gpt2", None)
real, batch_size, micro = (workload, args.batch_size, micro) if args.measure else (tiny, 4, 2)
checker = planner if args.measure else Planner(tiny, batch_size)
checked = [Recipe(), Recipe(micro, checkpointing=True), recipes(micro)[-1]]
peaks = {r: (checker.plan(r).peak, measured_peak(real, r, batch_size)) for r in checked}
errors = {recipe: predicted / measured - 1 for recipe, (predicted, measured) in peaks.items()}
report.section(
    "Plan against measurement",
    f"Two real training steps of {real.name} at batch size {batch_size}, counting live tensors."
    " The plan uses the same meter, so this tests the planning and not the counting.",
    columns=["", "predicted", "measured", "error"],
    rows=[[letters(r), *map(size, peaks[r]), f"{errors[r]:z.2%}"] for r in peaks],
)
report.facts["peaks"] = {str(recipe): pair for recipe, pair in peaks.items()}
report.at_most("worst error of a predicted peak", max(map(abs, errors.values())), 0.1)

if args.variant == "all":
    trainer = Trainer(tiny.build(), Recipe(), DEVICE)
    model, optimizer = trainer.model, adam(trainer.masters, eight_bit=False)
    train, valid = tiny.random_batch(8).to(DEVICE).split(4)
    history = []
    with gradlab.watch(model=model) as trace, trainer.meter:
        for _ in range(12):
            trainer.backward(train)
            trainer.update(optimizer)
            history.append(workloads.loss_of(model, valid))
    excess = trainer.meter.peak / Planner(tiny, len(train)).plan(Recipe()).peak
    seen = f"No plan allows for that: in 12 steps the peak reached {excess:.1f} times the planned."
    show_mistake(report, "keeping losses with their graphs", seen, trace, "graph-retained")

report.figure(draw(workload.name, plans, args.budget, choice))
sys.exit(report.show())
