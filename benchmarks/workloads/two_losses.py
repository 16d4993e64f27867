"""A step with two losses, and the ways to find each loss's gradient before it."""

import torch
from torch import nn

import gradlab
from workloads.base import Workload, workload
from workloads.standard import cnn_problem, transformer_problem

PROBLEMS = {"cnn": cnn_problem, "transformer": transformer_problem}


@workload
def two_losses(problem: str = "cnn", shared: bool = True, method: str = "") -> Workload:
    """Both losses read one model if `shared`, and otherwise each has a model of its own."""
    problems = [PROBLEMS[problem]() for _ in range(1 if shared else 2)]
    models = nn.ModuleList(each.model for each in problems)
    params = list(models.parameters())
    optimizer = torch.optim.Adam(params, lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        outputs = [each.model(each.batch) for each in problems]
        task, size = problems[0].loss(outputs[0]), 0.1 * outputs[-1].abs().mean()
        if method == "gradlab.attribute":
            gradlab.attribute({"task": task, "size": size}, models)
        elif method == "autograd.grad loop":
            for loss in (task, size):
                grads = torch.autograd.grad(loss, params, retain_graph=True, allow_unused=True)
                torch._foreach_norm([grad for grad in grads if grad is not None])
        elif method == "torchjd":
            from torchjd.autojac import jac

            jac([task, size], params, retain_graph=True, parallel_chunk_size=1)
        (task + size).backward()
        optimizer.step()

    return Workload(step, [(models, optimizer)])
