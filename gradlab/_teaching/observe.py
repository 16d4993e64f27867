"""Watches a wiring case once for each backward option."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlab._api.graph import graph
from gradlab._api.trace import Trace
from gradlab._api.watching import watching
from gradlab._capture.context import Observer
from gradlab._comparison.tolerance import ROUNDING
from gradlab._teaching.experiment import Additivity, Experiment, OptionResult, Plan
from gradlab._teaching.script import run_script
from gradlab.testing._additive import GradientSum

_LOSSES = ["loss1", "loss2"]  # variables of every wiring case


def observe(plan: Plan) -> Experiment:
    experiment = Experiment()
    traces = {}
    for option in plan.options:
        traces[option] = _first_step(plan, option, experiment)
        if plan.steps > 1 and experiment.runs[option].error is None:
            experiment.runs[option].losses = _train(plan, option)
    if {"loss1", "loss2", "sum"} <= traces.keys():
        experiment.additivity = _additivity(traces["loss1"], traces["loss2"], traces["sum"])
    return experiment


def _first_step(plan: Plan, option: str, experiment: Experiment) -> Trace:
    variables: dict[str, Any] = {}

    class Drawing(Observer):
        """Draws before the first backward pass, which frees the tensors that torchviz reads."""

        def on_backward(self, backward: object) -> None:
            if experiment.torchviz is None and option == plan.torchviz:
                losses = {name: variables[name] for name in _LOSSES}
                modules = {n: v for n, v in variables.items() if isinstance(v, torch.nn.Module)}
                drawn = {option: losses[option]} if option in losses else losses
                experiment.torchviz = graph(drawn, modules=modules, style="torchviz").source

    error = None
    with watching(tensors=True, observers=[Drawing]) as trace:
        try:
            _run(plan, option, 1, variables)
        except Exception as raised:
            if "through the graph a second time" not in str(raised):  # the one that is the lesson
                raise
            error = f"{type(raised).__name__}: {raised}"

    experiment.runs[option] = OptionResult(trace._record, error)
    experiment.device = variables["run"].device.type
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        experiment.world_size = torch.distributed.get_world_size()
    experiment.wrappers = {
        name: type(value).__name__
        for name, value in variables.items()
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer)
    }
    return trace


def _train(plan: Plan, option: str) -> list[float]:
    """Each step's loss. Unwatched, since a watch drops the steps that show nothing new."""
    variables: dict[str, Any] = {}
    names = [option] if option in _LOSSES else _LOSSES
    curves: dict[int, list[float]] = defaultdict(list)  # by optimizer: a case may have two

    def note(optimizer: object, *_: object) -> None:
        curves[id(optimizer)].append(sum(variables[name].item() for name in names))

    with register_optimizer_step_pre_hook(note):
        _run(plan, option, plan.steps, variables)
    return next(iter(curves.values()))


def _run(plan: Plan, option: str, steps: int, variables: dict[str, Any]) -> None:
    arguments = [*plan.args, f"--backward={option}", f"--steps={steps}", "--quiet"]
    run_script(plan.script, arguments, variables)


def _additivity(loss1: Trace, loss2: Trace, total: Trace) -> Additivity:
    """Compare grad(sum) with grad(loss1) + grad(loss2), as `assert_additive` does in one run."""
    parts = GradientSum()
    parts.add("loss1", _tensors(loss1))
    parts.add("loss2", _tensors(loss2))
    whole = _tensors(total)
    precision: Any = str(next(iter(whole.values())).dtype).removeprefix("torch.")
    values = sum(grad.numel() for grad in whole.values())
    return Additivity(parts.worst_gap(whole), ROUNDING[precision].usual, values)


def _tensors(trace: Trace) -> dict[str, torch.Tensor]:
    return {name: grad.tensor for name, grad in trace.grads().items() if grad is not None}
