"""Per-sample gradients, batched Jacobians and Hessians, and MAML, each checked against a loop."""

import math
import sys
from collections.abc import Iterable

import lab_setup

import fashion_tensors
import hardware
import options
import torch
from claims import Report
from fashion_mnist import CLASSES
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.autograd import functional
from torch.func import functional_call, grad, hessian, jacrev, jvp, vmap
from torch.nn.functional import cross_entropy

import gradlab

parser = lab_setup.parser(__doc__)
add = parser.add_argument
add("--batch-size", type=options.positive, default=64, metavar="B", help="images (default 64)")
add("--tasks", type=options.positive, default=8, metavar="N", help="MAML tasks (default 8)")
add("--variant", choices=("all", "correct"), default="all", help="correct: no first-order shortcut")
args = parser.parse_args()
report = Report()
device = hardware.choose()
EXACT = 1e-10  # everything is in float64, where equal on paper is equal to ten digits
Weights = dict[str, Tensor]


def flat(tensors: Iterable[Tensor], keep: int = 0) -> Tensor:
    """Join tensors into one vector, or with keep=1 into one row for each sample."""
    return torch.cat([tensor.detach().flatten(keep) for tensor in tensors], keep)


def gap(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm() / expected.norm()).detach())


# 1. Per-sample gradients, of a classifier that has trained a little.
torch.manual_seed(0)
images, labels = fashion_tensors.training_set()
if problem := options.batch_problem(args.batch_size, 1, len(labels)):
    options.refuse(problem)
images, labels = images.to(device, torch.float64), labels.to(device)
model = nn.Sequential(nn.Conv2d(1, 8, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)).to(images)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
for x, y in 3 * [*zip(images.split(64), labels.split(64), strict=True)]:
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    optimizer.step()
images, labels = images[: args.batch_size], labels[: args.batch_size]


def sample_loss(weights: Weights, image: Tensor, label: Tensor) -> Tensor:
    return cross_entropy(functional_call(model, weights, (image[None],)), label[None])


def plain_gradient(x: Tensor, y: Tensor) -> Tensor:
    return flat(torch.autograd.grad(cross_entropy(model(x), y), [*model.parameters()]))


weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
each = flat(vmap(grad(sample_loss), in_dims=(None, 0, 0))(weights, images, labels).values(), 1)
looped = torch.stack([*map(plain_gradient, images.split(1), labels.split(1))])
whole = plain_gradient(images, labels)
# Each image's projection on the batch gradient. The shares add up to 1.
share = each @ whole / (len(each) * whole.square().sum())
ranked = share.argsort(descending=True).tolist()
with torch.no_grad():
    guesses = model(images).argmax(1)
report.section(
    "Per-sample gradients",
    f"backward gives only the mean of a batch's gradients. vmap(grad(loss)) keeps all {len(each)},"
    f" each of {len(whole):,} numbers. An image's share is its projection on the batch gradient;"
    " the shares add up to 100%. These images steer the next step most:",
    columns=["image", "label", "taken for", "gradient norm", "share"],
    rows=[
        [i, CLASSES[labels[i]], CLASSES[guesses[i]], f"{each[i].norm():.2f}", f"{share[i]:.1%}"]
        for i in ranked[:5]
    ],
)
report.at_most("per-sample gradients equal the loop's", gap(each, looped), EXACT)
report.at_most("their mean is the batch gradient", gap(each.mean(0), whole), EXACT)

# 2. Jacobians and Hessians, one for each input.
field = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 4)).to(images)
inputs = torch.randn(16, 3).to(images)


def energy(x: Tensor) -> Tensor:
    return field(x).square().sum()


jacobians, hessians = vmap(jacrev(field))(inputs), vmap(hessian(energy))(inputs)
looped_jacobians = torch.stack([functional.jacobian(field, x) for x in inputs])
looped_hessians = torch.stack([functional.hessian(energy, x) for x in inputs])
mixed = jacrev(field)(inputs)
report.section(
    "Jacobians and Hessians",
    "For 16 inputs of 3 numbers and outputs of 4. Without vmap, jacrev also differentiates each"
    " output by every other sample's input, and nearly all that it computes is zero.",
    columns=["transform", "shape", "zeros"],
    rows=[
        [name, " x ".join(map(str, result.shape)), f"{(result == 0).double().mean():.0%}"]
        for name, result in [
            ("vmap(jacrev(f))", jacobians),
            ("vmap(hessian(|f|^2))", hessians),
            ("jacrev(f) on the batch", mixed),
        ]
    ],
)
report.at_most("batched Jacobians equal the loop's", gap(jacobians, looped_jacobians), EXACT)
report.at_most("batched Hessians equal the loop's", gap(hessians, looped_hessians), EXACT)

# 3. MAML: every task is a sine wave, with ten points to adapt on and ten to be judged on.
INNER_RATE = 0.02
learner = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).to(images)
start = dict(learner.named_parameters())
amplitude, phase = 1 + 2 * torch.rand(args.tasks, 1, 1), math.pi * torch.rand(args.tasks, 1, 1)
xs = 6 * torch.rand(args.tasks, 20, 1) - 3
tasks = torch.cat([xs, amplitude * torch.sin(xs + phase)], -1).to(images)
support, query = tasks.chunk(2, dim=1)


def task_loss(weights: Weights, points: Tensor) -> Tensor:
    return (functional_call(learner, weights, (points[:, :1],)) - points[:, 1:]).square().mean()


def adapt(weights: Weights, points: Tensor, first_order: bool = False) -> Weights:
    inner = grad(task_loss)(weights, points)
    if first_order:
        inner = {name: gradient.detach() for name, gradient in inner.items()}
    return {name: weights[name] - INNER_RATE * inner[name] for name in weights}


def meta_loss(support: Tensor, first_order: bool = False) -> Tensor:
    adapted = vmap(adapt, in_dims=(None, 0))(start, support, first_order=first_order)
    return vmap(task_loss)(adapted, query).mean()


def looped_meta_loss() -> Tensor:
    losses = []
    for seen, unseen in zip(support, query, strict=True):
        inner = torch.autograd.grad(task_loss(start, seen), [*start.values()], create_graph=True)
        adapted = {n: w - INNER_RATE * g for (n, w), g in zip(start.items(), inner, strict=True)}
        losses.append(task_loss(adapted, unseen))
    return torch.stack(losses).mean()


def curvature_term(weights: Weights, seen: Tensor, unseen: Tensor) -> Weights:
    """The support loss's Hessian times the query gradient, without forming the Hessian."""
    outer = grad(task_loss)(adapt(weights, seen), unseen)
    return jvp(lambda w: grad(task_loss)(w, seen), (weights,), (outer,))[1]


full = flat(torch.autograd.grad(meta_loss(support), [*start.values()]))
by_loop = flat(torch.autograd.grad(looped_meta_loss(), [*start.values()]))
report.section(
    "MAML",
    f"One vmap adapts the learner to {args.tasks} sine waves at once. The meta-gradient flows back"
    " through that inner step: it is (I - rate * H) g, where g is the adapted weights' gradient"
    " and H is the Hessian of the inner loss.",
)
report.at_most("batched MAML's gradient equals the loop's", gap(full, by_loop), EXACT)

figure = Figure(figsize=(11, 4), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[3, 2])
left.suptitle("Share of the batch gradient: largest (top) and smallest (bottom)")
pictures = left.subplots(2, 5)
for row, chosen in zip(pictures, (ranked[:5], ranked[::-1][:5]), strict=True):
    for axis in row:
        axis.set_axis_off()
    for axis, index in zip(row, chosen, strict=False):
        axis.imshow(images[index, 0].cpu().numpy(), cmap="gray_r")
        axis.set_title(f"{CLASSES[labels[index]]}\n{share[index]:.1%}", fontsize=10)
axis = right.subplots()
axis.scatter(by_loop.cpu(), full.cpu(), s=10, label="vmap, second order", zorder=2)
axis.set(title="MAML's gradient, a dot for each weight", xlabel="by loop", ylabel="batched")

if args.variant == "all":
    shortcut = flat(torch.autograd.grad(meta_loss(support, first_order=True), [*start.values()]))
    frozen = {name: weight.detach() for name, weight in start.items()}
    terms = vmap(curvature_term, in_dims=(None, 0, 0))(frozen, support, query)
    dropped = -INNER_RATE * flat(terms.values(), 1).mean(0)
    axis.scatter(by_loop.cpu(), shortcut.cpu(), s=14, marker="x", label="vmap, first order")

    # A learned correction to the support points acts on the loss only through the inner gradient.
    snapshots = {}
    for first_order in (False, True):
        torch.manual_seed(0)
        relabel = nn.Linear(2, 2).to(images)
        meta = torch.optim.SGD([*learner.parameters(), *relabel.parameters()], lr=1e-3)
        with gradlab.watch(learner=learner, relabel=relabel) as trace:
            meta.zero_grad()
            meta_loss(support + 0.1 * relabel(support), first_order).backward()
            meta.step()
        snapshots[first_order] = trace.grads(check=3, step=0)
    found = [finding for finding in trace.findings() if finding.severity != "note"]
    report.section(
        "What the first-order shortcut cuts",
        "Detaching the inner gradient drops the Hessian term. Here that changes the meta-gradient"
        f" by {gap(shortcut, full):.0%}, which is often accepted. The mistake is to learn"
        " something else that acts only through the inner gradient, such as `relabel`, a"
        " correction to the support points. It never trains, and gradlab reports:",
        quote="\n".join(f"{f.severity}[{f.rule}]: {f.message}" for f in found),
        columns=["gradient norm", "second order", "first order"],
        rows=[
            [name, *(grads[name] and grads[name].norm for grads in snapshots.values())]
            for name in ("learner.0.weight", "relabel.weight")
        ],
    )
    report.above("first order differs from MAML", gap(shortcut, full), EXACT)
    report.at_most("the difference is the Hessian term", gap(shortcut + dropped, full), EXACT)
    for order, grads, expected in (("second", snapshots[False], 0), ("first", snapshots[True], 2)):
        starved = sum(snapshot is None for snapshot in grads.values())
        report.equal(f"{order} order: parameters with no gradient", starved, expected)
    named = {name for finding in found for name in finding.parameters if "relabel" in name}
    report.equal("relabel's parameters that gradlab reports", len(named), 2)

axis.legend()
report.figure(figure)
sys.exit(report.show())
