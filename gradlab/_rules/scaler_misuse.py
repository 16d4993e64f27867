import math
from collections.abc import Iterator

from gradlab._analysis.facts import grouped
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.events import Backward, Clip, Step


def check(run: DescribedRun) -> Iterator[Finding]:
    scaled = next((backward for backward in run.backwards if backward.scale), None)
    factor = f"{scaled.scale:g}" if scaled is not None else "the scale"
    steps = [step for step in run.updates if step.scaled]
    stepped = {param for step in steps for param in step.params}
    # Where the step itself goes around the scaler, that is the fault, and not the clipping.
    clips = [
        clip
        for clip in run.events(Clip)
        if clip.scaled and math.isfinite(clip.limit) and not stepped.issuperset(clip.params)
    ]
    faults: list[Clip | Step | Backward] = [*clips, *steps, *run.ledger.unscaled_in_error]
    for group in grouped(faults, lambda event: run.line(event.site)).values():
        event = group[0]
        params = event.reached if isinstance(event, Backward) else event.params
        match event:
            case Step():
                message = (
                    f"{run.updater(event)} steps on gradients that are {factor} times too large"
                )
                label = "goes around the scaler"
                advice = "divide the gradients by `scaler.get_scale()` first"
                if event.optimizer is not None:
                    advice = f"call `scaler.step({run.record.optimizers[event.optimizer].name})`"
            case Backward():
                message = f"{run.loss(event)} is not scaled, yet its gradient is unscaled"
                label = f"its gradient is later divided by {factor}"
                advice = (
                    "call backward on `scaler.scale(loss)`, or use `accelerator.backward(loss)`"
                )
            case _:
                message = f"gradients are clipped while they are still {factor} times too large"
                label = "after unscaling, almost nothing is left"
                advice = (
                    "call `scaler.unscale_(optimizer)` first, or use `accelerator.clip_grad_norm_`"
                )
        yield Finding(
            message=message,
            help=advice,
            site=event.site,
            label=label,
            related=related((scaled.site if scaled else None, "backpropagates a scaled loss")),
            params=params,
            evidence=(f"for {run.counted(params)}, {run.steps_phrase(e.step for e in group)}",),
            step=event.step,
        )


RULE = Rule(
    name="scaler-misuse",
    summary="clipping or stepping on scaled gradients, or a loss that was not scaled",
    severity="warning",
    cause="""\
A GradScaler multiplies the loss by a large factor so that float16 gradients do not underflow, and \
divides `.grad` by it before the step. In between, `.grad` is not the gradient. Clipping it then \
leaves almost nothing after the division; stepping on it takes a step thousands of times too \
long, with no check for overflow. A loss that skips `scale` is divided all the same.""",
    wrong_fixes=(
        "Multiplying the clipping limit by the initial scale. The scale changes as it goes.",
    ),
    quiet_on="Overflows that the scaler skips, and a scaler that is disabled.",
    check=check,
    needs=("order", "clipping", "gradients"),
)
