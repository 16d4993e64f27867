"""Half precision halves the bytes. Loss scaling, autocast and master weights keep it training."""

import sys

import lab_setup

import torch
from claims import Report
from memory_parts import DEVICE, add_variant, fashion, gap, gradient, show_mistake, size
from mixed_precision_parts import classifier, draw, lost, operations
from tensor_memory import Meter, tensor_bytes
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import gradlab

args = add_variant(lab_setup.parser(__doc__)).parse_args()
report = Report()
images, labels = fashion(64)
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS, LR = 20, 1e-3


def one_pass(dtype: torch.dtype) -> tuple[int, int, Tensor]:
    """The bytes of the weights and of the activations, and the gradient, all in one dtype."""
    model, x = classifier().to(dtype), images.to(dtype)
    with Meter() as meter:
        loss = cross_entropy(model(x), labels)
    activations = meter.live
    loss.backward()
    return tensor_bytes(model.parameters()), activations, gradient(model.parameters())


def small_gradient(dtype: torch.dtype, scale: float) -> Tensor:
    """The gradient that these images get as 64 of a million samples in a mean."""
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=scale)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        loss = cross_entropy(model(images), labels, reduction="sum") / 1e6
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # first divides .grad by the scale, in float32
    return gradient(model.parameters())


def train(model: nn.Module, autocast: bool) -> list[float]:
    """How far LayerNorm's weights, which start at 1.0, have moved after each step."""
    optimizer = torch.optim.Adam(model.parameters(), lr=LR)
    moved = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = cross_entropy(model(images.to(model.norm.weight.dtype)), labels)
        loss.backward()
        optimizer.step()
        moved.append(float((model.norm.weight.detach().float() - 1).abs().mean()))
    return moved


passes = {name: one_pass(dtype) for name, dtype in ({"float32": torch.float32} | HALVES).items()}
errors = {name: gap(grad, passes["float32"][2]) for name, (*_, grad) in passes.items()}
report.section(
    "Bytes and error",
    "Both halves take two bytes. bf16 spends them on float32's range, and fp16 on three more bits"
    " of precision. The error is the distance from float32's gradient, as a share of its norm.",
    columns=["", "weights", "activations", "gradient error"],
    rows=[[name, size(w), size(a), f"{errors[name]:.1e}"] for name, (w, a, _) in passes.items()],
)
for name, dtype in HALVES.items():
    bytes_ratio = sum(passes[name][:2]) / sum(passes["float32"][:2])
    report.at_most(f"{name}: bytes, as a share of float32's", bytes_ratio, 0.51)
    report.at_most(f"{name}: gradient error", errors[name], 4 * torch.finfo(dtype).eps)

exact = small_gradient(torch.float32, 1)
small = {"bf16": small_gradient(torch.bfloat16, 1), "fp16": small_gradient(torch.float16, 1)}
small["fp16, scaled"] = small_gradient(torch.float16, 2**16)
report.section(
    "Underflow, and loss scaling",
    "In a mean over a million samples, each one's gradient is tiny, and fp16 has no number below"
    " 6e-8. A GradScaler multiplies the loss by 65,536 and divides .grad by it afterwards.",
    columns=["autocast to", "values lost to zero", "gradient error"],
    rows=[[name, f"{lost(g, exact):.2%}", f"{gap(g, exact):.1e}"] for name, g in small.items()],
)
report.above("fp16: share of small gradients lost", lost(small["fp16"], exact), 0.02)
report.at_most("fp16, scaled: share lost", lost(small["fp16, scaled"], exact), 1e-3)
report.at_most("fp16, scaled: gradient error", gap(small["fp16, scaled"], exact), 4e-3)

results = operations()
report.section(
    "Why autocast keeps some operations in float32",
    "Matrix products run in half precision. Squares, sums and products of many values leave fp16's"
    " range, which ends at 65,504, so autocast runs them in float32.",
    columns=["operation", "in fp16", "under autocast", "which chose"],
    rows=[[n, f"{h:.6g}", f"{a:.6g}", str(a.dtype)] for n, (h, a) in results.items()],
)
overflows = [auto for half, auto in results.values() if not half.isfinite()]
report.above("overflows of fp16 that autocast avoids", sum(map(torch.isfinite, overflows)), 0)

moves = {"float32": train(classifier(), autocast=False)}
moves["float32 masters, bf16 autocast"] = mixed = train(classifier(), autocast=True)
report.at_most(
    "masters move as float32 does (gap)", abs(mixed[-1] / moves["float32"][-1] - 1), 0.05
)
if args.variant == "all":
    with gradlab.watch() as trace:
        model = classifier().to(torch.bfloat16)
        moves["bf16 weights"] = train(model, autocast=False)
report.section(
    "Why master weights exist",
    f"Adam moves a weight by about {LR} a step. Below 1.0 the next bf16 number is 0.004 away, so"
    " the update rounds off. Autocast keeps the weights in float32, where updates add up.",
    columns=["", f"LayerNorm's mean move in {STEPS} steps"],
    rows=[[name, f"{moved[-1]:.4f}"] for name, moved in moves.items()],
)
if args.variant == "all":
    seen = "It is easy to miss: smaller weights lie on a finer grid, and go on learning."
    show_mistake(report, "training bf16 weights directly", seen, trace, "update-underflow")

report.figure(draw(exact, small, moves))
sys.exit(report.show())
