"""What can watch a workload from inside its process: gradlab, and the tools that it is compared to.

Each function starts to watch, and leaves it to the stack to stop.
"""

import os
import tempfile
from contextlib import ExitStack

import torch
from workloads import Workload

import gradlab


def watch(work: Workload, stack: ExitStack) -> None:
    stack.callback(lambda: print(trace.findings()))  # runs once the watch has ended
    trace = stack.enter_context(gradlab.watch())


def traced(work: Workload, stack: ExitStack) -> None:
    stack.enter_context(gradlab.watch(deep=True))


def attributed(work: Workload, stack: ExitStack) -> None:
    stack.enter_context(gradlab.watch(deep=True, attribute=True))


def foreach_norm(work: Workload, stack: ExitStack) -> None:
    """The least that a watcher can do: fetch each gradient's norm before each update."""

    def fetch_norms(optimizer: torch.optim.Optimizer, *_: object) -> None:
        params = (param for group in optimizer.param_groups for param in group["params"])
        grads = [param.grad for param in params if param.grad is not None]
        torch.stack(torch._foreach_norm(grads)).tolist()

    for _, optimizer in work.trained:
        optimizer.register_step_pre_hook(fetch_norms)


def anomaly_mode(work: Workload, stack: ExitStack) -> None:
    stack.enter_context(torch.autograd.set_detect_anomaly(True))


def torchlens_checks(work: Workload, stack: ExitStack) -> None:
    from torchlens.checks import ChecksSession

    for model, optimizer in work.trained:
        session = ChecksSession(model, optimizer)
        session.register_change_check()
        session.register_nonfinite_gradient_check()
        session.register_magnitude_check()
        stack.enter_context(session)


def torch_audit(work: Workload, stack: ExitStack) -> None:
    from torch_audit import autopatch

    for model, optimizer in work.trained:
        autopatch(model, optimizer=optimizer, every_n_steps=1)


def wandb_watch(work: Workload, stack: ExitStack) -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    run = stack.enter_context(wandb.init(dir=stack.enter_context(tempfile.TemporaryDirectory())))
    run.watch([model for model, _ in work.trained], log_freq=1)
