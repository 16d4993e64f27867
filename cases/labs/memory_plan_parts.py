"""The memory-plan lab's rule of thumb, its table and its figure."""

import dataclasses

import torch
from claims import Report
from matplotlib.figure import Figure
from memory_parts import size
from planner import Plan, state_bytes
from recipe import Recipe
from tensor_memory import tensor_bytes
from workloads import Workload

PARTS = ("weights", "gradients", "optimizer", "activations")


def billion() -> dict[str, int]:
    weights = torch.empty(10**9, device="meta")
    return {
        "weights": tensor_bytes(weights),
        "gradients": tensor_bytes(torch.empty_like(weights)),
        "moments": state_bytes(weights.numel(), eight_bit=False),
    }


def letters(recipe: Recipe) -> str:
    return " ".join(c if used else "." for c, used in zip("MC8H", recipe.uses, strict=True))


def show_plans(
    report: Report,
    workload: Workload,
    batch_size: int,
    budget: int,
    plans: dict[Recipe, Plan],
    choice: Recipe | None,
) -> None:
    unit, scale = _unit(plans)
    last = [*plans][-1]
    sample = "x".join(map(str, workload.shape)) + (" tokens" if workload.vocabulary else " values")
    key = f"M  micro-batches of {last.micro_batch}\n" if last.micro_batch else ""
    report.section(
        f"{workload.name}: {plans[last].parameters:,} parameters, batch {batch_size} of {sample}",
        f"{key}C  activation checkpointing\n8  8-bit Adam\n"
        "H  bf16 working copy, with float32 masters and the optimizer on the host\n\n"
        f"In {unit}, least intrusive first. The parts peak at different times, so the device's"
        " peak can be less than their sum.",
        columns=["", *PARTS, "peak", "host", "fits"],
        rows=[
            [
                letters(recipe),
                *(f"{getattr(plan, part) / scale:,.2f}" for part in (*PARTS, "peak", "host")),
                "yes" if plan.peak <= budget else "no",
            ]
            for recipe, plan in plans.items()
        ],
    )
    if choice:
        plan = plans[choice]
        host = f", and {size(plan.host)} on the host" if plan.host else ""
        answer = (
            f"Yes. The least intrusive fit is {choice}: {size(plan.peak)} on the device{host}."
            " Leave room for the CUDA context and the allocator's slack, which are not counted."
        )
    else:
        least = min(plans, key=lambda recipe: plans[recipe].peak)
        answer = (
            f"No. The least that it takes is {size(plans[least].peak)}, with {least}."
            " Use smaller samples, freeze layers, or shard the model over several devices."
        )
    report.section(f"Will it fit in {size(budget)}?", answer)
    report.facts["budget"] = budget
    report.facts["choice"] = choice and dataclasses.asdict(choice)
    report.facts["plans"] = [
        dataclasses.asdict(r) | dataclasses.asdict(p) for r, p in plans.items()
    ]


def draw(name: str, plans: dict[Recipe, Plan], budget: int, choice: Recipe | None) -> Figure:
    unit, scale = _unit(plans)
    figure = Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplots()
    peaks = [plan.peak / scale for plan in plans.values()]
    colors = ["C2" if plan.peak <= budget else "lightgray" for plan in plans.values()]
    bars = axes.barh([str(recipe) for recipe in plans], peaks, color=colors)
    notes = [
        size(p.peak) + ("  (least intrusive fit)" if r == choice else "") for r, p in plans.items()
    ]
    axes.bar_label(bars, notes, padding=4, bbox={"color": "white", "pad": 1})
    axes.axvline(budget / scale, color="C3", linestyle="--", label=f"budget, {size(budget)}")
    axes.set(title=f"Planned peak on the device: {name}", xlabel=f"{unit}, log scale", xscale="log")
    axes.set_xlim(min(*peaks, budget / scale) / 2, max(*peaks, budget / scale) * 4)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    return figure


def _unit(plans: dict[Recipe, Plan]) -> tuple[str, float]:
    least = min(plan.peak for plan in plans.values())
    return ("GB", 1e9) if least >= 1e9 else ("MB", 1e6) if least >= 1e5 else ("kB", 1e3)
