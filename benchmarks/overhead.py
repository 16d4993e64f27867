"""Step time over an unwatched step, for gradlab and the peers that are installed.

Exits 1 if gradlab misses a target.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import partial

import torch
import workloads
from workloads import Step, Workload, compare

import gradlab

STEADY, TRACED = "gradlab, steady", "gradlab, traced"
# Steps in a round, rounds, and the targets for steady and traced steps.
PLANS = {
    "cnn": (8, 41, 1.03, 1.2),
    "transformer": (1, 31, 1.03, 1.2),
    "distilgpt2": (1, 15, 1.03, 1.2),
    "mlp": (200, 31, 1.3, None),
}
PAST_THE_FIRST_STEPS = 24


def unwatched(work: Workload, stack: ExitStack) -> None:
    pass


def foreach_norm(work: Workload, stack: ExitStack) -> None:
    params = list(work.model.parameters())
    work.optimizer.register_step_pre_hook(
        lambda *_: torch.stack(torch._foreach_norm([p.grad for p in params])).tolist() and None
    )


def steady(work: Workload, stack: ExitStack) -> None:
    stack.enter_context(gradlab.watch())


def traced(work: Workload, stack: ExitStack) -> None:
    stack.enter_context(gradlab.watch(deep=True))


def anomaly_mode(work: Workload, stack: ExitStack) -> None:
    stack.enter_context(torch.autograd.set_detect_anomaly(True))


def torchlens_checks(work: Workload, stack: ExitStack) -> None:
    from torchlens.checks import ChecksSession

    session = ChecksSession(work.model, work.optimizer)
    session.register_change_check()
    session.register_nonfinite_gradient_check()
    session.register_magnitude_check()
    stack.enter_context(session)


def torch_audit(work: Workload, stack: ExitStack) -> None:
    from torch_audit import autopatch

    autopatch(work.model, optimizer=work.optimizer, every_n_steps=1)


def wandb_watch(work: Workload, stack: ExitStack) -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    run = stack.enter_context(wandb.init(dir=stack.enter_context(tempfile.TemporaryDirectory())))
    run.watch(work.model, log_freq=1)


TOOLS = {
    "unwatched": (unwatched, "torch"),
    "unwatched control": (unwatched, "torch"),
    "bare foreach norm": (foreach_norm, "torch"),
    STEADY: (steady, "torch"),
    TRACED: (traced, "torch"),
    "anomaly mode": (anomaly_mode, "torch"),
    "torchlens checks": (torchlens_checks, "torchlens"),
    "torch-audit": (torch_audit, "torch_audit"),
    "wandb.watch, offline": (wandb_watch, "wandb"),
}


def setup(workload: str, tool: Callable[[Workload, ExitStack], None], stack: ExitStack) -> Step:
    warnings.simplefilter("ignore")
    quiet = stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
    stack.enter_context(redirect_stdout(quiet))
    stack.enter_context(redirect_stderr(quiet))
    work = getattr(workloads, workload)()
    tool(work, stack)
    return work.step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=PLANS, help="default: all")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    names = list(TOOLS)[:5] if args.no_peers else TOOLS
    tools = {name: TOOLS[name][0] for name in names if importlib.util.find_spec(TOOLS[name][1])}
    missed = False
    for workload in args.workload or PLANS:
        steps, rounds, *targets = PLANS[workload]
        variants = {
            name: (partial(setup, workload, tool), PAST_THE_FIRST_STEPS if name == STEADY else 3)
            for name, tool in tools.items()
        }
        results = compare(variants, rounds, steps)
        plain = results.pop("unwatched")
        print(f"{workload}: {plain.seconds * 1000:.4g} ms a step unwatched")
        goals = dict(zip((STEADY, TRACED), targets, strict=True))
        for name, result in results.items():
            goal = goals.get(name)
            verdict = (
                f"  target {goal}: {'met' if result.ratio <= goal else 'MISSED'}" if goal else ""
            )
            print(f"  {name:22} {result.ratio:5.2f}x{verdict}", flush=True)
            missed |= bool(goal and result.ratio > goal)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
