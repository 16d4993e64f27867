"""Two models under DeepSpeed ZeRO-3: a set-up where the second never updates, and two that work."""

import sys

import options
import torch
import torch.distributed as dist
import zero_engine
from accelerate import Accelerator
from claims import Report
from fixture import Fixture
from networks import Head, Net
from torch import Tensor, nn
from torch.nn.functional import mse_loss

run = Fixture(
    __doc__,
    [*options.ZERO, "--steps", "--batch-size", "--data"],
    steps=4,
    batch_size=8,
    init="xavier",
)
if run.ranks < 2:
    options.refuse(f"ZeRO shards over ranks. Run: torchrun --nproc-per-node 2 {sys.argv[0]}")
batches = list(run.batches(progress=False))
zero_engine.start(run.device, images_a_rank=len(batches[0][0]))


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=1e-3)  # Adam would hide a wrongly scaled gradient


def two_prepares(model: nn.Module, model2: nn.Module) -> list[nn.Module]:
    """The mistake. `accelerator.backward` steps only the engine that was prepared first."""
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(model, sgd(model))
    model2, optimizer2 = accelerator.prepare(model2, sgd(model2))
    for images, target in batches:
        output = model(images)
        loss1, loss2 = mse_loss(output, target), mse_loss(model2(output.detach()), target)
        accelerator.backward(loss1 + loss2)
        for each in (optimizer, optimizer2):
            each.step()  # under DeepSpeed, these two do nothing
            each.zero_grad()
    return [model, model2]


class Both(nn.Module):
    def __init__(self, model: nn.Module, model2: nn.Module) -> None:
        super().__init__()
        self.model, self.model2 = model, model2

    def forward(self, images: Tensor, target: Tensor) -> Tensor:
        output = self.model(images)
        return mse_loss(output, target) + mse_loss(self.model2(output.detach()), target)


def wrapper(model: nn.Module, model2: nn.Module) -> list[nn.Module]:
    """One module holds both models, so one engine steps both."""
    accelerator, both = Accelerator(), Both(model, model2)
    both, optimizer = accelerator.prepare(both, sgd(both))
    for images, target in batches:
        accelerator.backward(both(images, target))
        optimizer.step()
        optimizer.zero_grad()
    return [both]


def two_accelerators(model: nn.Module, model2: nn.Module) -> list[nn.Module]:
    """Each model has its own accelerator, and each accelerator its own loss."""
    accelerator, accelerator2 = Accelerator(), Accelerator()
    model, optimizer = accelerator.prepare(model, sgd(model))
    model2, optimizer2 = accelerator2.prepare(model2, sgd(model2))
    for images, target in batches:
        output = model(images)
        accelerator.backward(mse_loss(output, target))
        accelerator2.backward(mse_loss(model2(output.detach()), target))
        for each in (optimizer, optimizer2):
            each.step()
            each.zero_grad()
    return [model, model2]


def plain_torch(model: nn.Module, model2: nn.Module) -> list[nn.Module]:
    """The reference: no engine, and every rank's images in one batch."""
    both = Both(model, model2)
    optimizer = sgd(both)
    for batch in batches:
        optimizer.zero_grad()
        both(*map(gathered, batch)).backward()
        optimizer.step()
    return []


def gathered(share: Tensor) -> Tensor:
    shares = [torch.empty_like(share) for _ in range(run.ranks)]
    dist.all_gather(shares, share.contiguous())
    return torch.cat(shares)


setups = dict(zip(options.SETUPS, (two_prepares, wrapper, two_accelerators), strict=True))
chosen = [run.args.setup] if run.args.setup else [*setups, "plain torch"]
updates, engines, shares = {}, {}, []
for name in chosen:
    torch.manual_seed(0)
    model, model2 = run.initialize(Net()), run.initialize(Head())
    before = zero_engine.weights(model), zero_engine.weights(model2)
    prepared = setups.get(name, plain_torch)(model, model2)
    updates[name] = zero_engine.weights(model) - before[0], zero_engine.weights(model2) - before[1]
    if prepared:
        engines[name] = prepared
        shares += [zero_engine.share(model), zero_engine.share(model2)]

report = Report()
report.section(
    "Three set-ups",
    "model2 reads model's detached output, and each has a loss of its own (case-c).\n"
    "two-prepares:      accelerator.prepare(model); accelerator.prepare(model2)\n"
    "wrapper:           accelerator.prepare(Both(model, model2))\n"
    "two-accelerators:  accelerator.prepare(model); accelerator2.prepare(model2)",
)
report.section(
    "What was trained",
    f"The distance that the weights moved in {run.args.steps} SGD steps, on {run.ranks} ranks.",
    columns=["set-up", "model", "model2", "engine steps"],
    rows=[
        [
            name,
            *(float(update.norm()) for update in updates[name]),
            " and ".join(str(engine.global_steps) for engine in engines.get(name, ())) or "-",
        ]
        for name in chosen
    ],
)
report.section(
    "Why",
    "Under DeepSpeed, optimizer.step() does nothing: accelerator.backward steps the engine. Each"
    " prepare makes an engine, but an accelerator keeps only its first. So in two-prepares"
    " model2's engine is never stepped. Nothing raises: the only sign is one logged warning.",
)
report.section(
    "Which to choose",
    "Use a wrapper when the losses share a graph, or one optimizer will do. Use an accelerator for"
    " each model when each has its own loss and its own backward pass.",
)
every_engine = [engine for prepared in engines.values() for engine in prepared]
report.facts["wrappers"] = {name: [type(e).__name__ for e in engines[name]] for name in engines}
report.equal("ZeRO stage of every engine", min(map(zero_engine.stage, every_engine)), 3)
report.equal("ranks that share each engine", min(e.world_size for e in every_engine), run.ranks)
report.at_most("share of the weights that one rank holds", max(shares), 1.2 / run.ranks)
for name in engines:
    moved, moved2 = (float(update.norm()) for update in updates[name])
    report.above(f"{name}: model moves", moved, 0)
    if name == "two-prepares":
        report.equal(f"{name}: model2 never moves", moved2, 0)
        continue
    report.above(f"{name}: model2 moves", moved2, 0)
    if reference := updates.get("plain torch"):
        pairs = zip(updates[name], reference, strict=True)
        gap = max(float((actual - expected).norm() / expected.norm()) for actual, expected in pairs)
        report.at_most(f"{name}: updates match plain torch (gap)", gap, 1e-3)
sys.exit(report.show() if run.rank == 0 else 0)
