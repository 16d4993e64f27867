"""Why a second backward through the same graph fails, and what each of three cures costs."""

import sys

import torch
from claims import Report
from fixture import Fixture
from networks import Head, Net
from tensor_memory import label, saved_bytes
from torch import Tensor
from torch.nn.functional import mse_loss

run = Fixture(__doc__, ["--backend", "--batch-size", "--init", "--dtype", "--data"])
report = Report()
model, model2 = run.prepare(run.initialize(Net()), run.initialize(Head()))
parameters = [*model.parameters(), *model2.parameters()]
images, target = next(run.batches())


def forward(detach: bool = False) -> tuple[Tensor, Tensor]:
    model.zero_grad()
    model2.zero_grad()
    output = model(images)
    output2 = model2(output.detach() if detach else output)
    return mse_loss(output, target), mse_loss(output2, target)


def gradient(module: torch.nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None]).double()


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


# The mistake: two backward passes through `model`.
loss1, loss2 = forward()
before = saved_bytes([loss1, loss2], parameters)
run.backward(loss1)
after = saved_bytes([loss1, loss2], parameters)
labels = {n: label(n, model=model, model2=model2, loss1=loss1, loss2=loss2) for n in before}
loss1_alone = gradient(model)
try:
    run.backward(loss2)
    error = ""
except RuntimeError as raised:
    error = f"RuntimeError: {raised}"

# The cures.
grads, grads2, held = {}, {}, {}
for cure in ("retain", "detach", "sum"):
    loss1, loss2 = forward(detach=cure == "detach")
    passes = [loss1 + loss2] if cure == "sum" else [loss1, loss2]
    held[cure] = [sum(saved_bytes([loss1, loss2], parameters).values())]
    for loss in passes:
        run.backward(loss, retain_graph=cure == "retain" and loss is loss1)
        held[cure].append(sum(saved_bytes([loss1, loss2], parameters).values()))
    grads[cure], grads2[cure] = gradient(model), gradient(model2)

tolerance = max(1e-4, 4 * torch.finfo(run.dtype).eps)  # fc1's 1,000-term sums round differently
change = {cure: distance(grads[cure], grads["sum"]) for cure in grads}
change2 = max(distance(grad, grads2["sum"]) for grad in grads2.values())
lost = distance(grads["detach"], loss1_alone)
freed = sum(before.values()) - sum(after.values())

report.section(
    "The error",
    "loss1 is on model's output and loss2 on model2(output), so both lead back through model."
    " After loss1.backward(), loss2.backward() raises:",
    quote=error,
)
report.section(
    "What the first backward freed",
    "An operation saves tensors for its derivative, and backward frees them as it passes."
    f" loss1.backward() freed {freed:,} of {sum(before.values()):,} bytes, not counting weights."
    " A tensor that two nodes share is listed under the first, and lives until both let go.",
    columns=["graph node", "saved bytes", "after loss1.backward()"],
    rows=[[labels[n], before[n], "kept" if n in after else "freed"] for n in before],
)
report.section(
    "Three cures",
    "retain:  loss1.backward(retain_graph=True); loss2.backward()\n"
    "detach:  model2(output.detach()), then one backward for each loss\n"
    "sum:     (loss1 + loss2).backward()",
    columns=["", *grads],
    rows=[
        ["model.conv1.weight.grad, first value", *(float(g[0]) for g in grads.values())],
        ["model2.fc.weight.grad, first value", *(float(g[0]) for g in grads2.values())],
        ["changes what is learned", *("yes" if c > tolerance else "no" for c in change.values())],
        ["saved bytes after forward", *(sizes[0] for sizes in held.values())],
        ["saved bytes after the first backward", *(sizes[1] for sizes in held.values())],
        ["saved bytes after the last backward", *(sizes[-1] for sizes in held.values())],
    ],
)
report.section(
    "Which to choose",
    "Sum the losses: one pass gives the whole gradient and frees the graph. Retain the graph when"
    " you need each loss's gradient in turn; it stays in memory and is walked twice. Detach only"
    " if loss2 should not train model: it silences the error by dropping that gradient.",
)
report.equal("the second backward raises (1 = yes)", "second time" in error, 1)
report.above("the first backward frees saved bytes", freed, 0)
report.equal("retain: the first backward frees no bytes", held["retain"][0] - held["retain"][1], 0)
report.equal("sum: no saved bytes are left", held["sum"][-1], 0)
report.at_most("model's grad: retain equals sum (relative gap)", change["retain"], tolerance)
report.above("model's grad: detach differs from sum", change["detach"], tolerance)
report.at_most("model's grad: detach equals loss1 alone", lost, tolerance)
report.at_most("model2's grad: all three are equal", change2, tolerance)
sys.exit(report.show())
