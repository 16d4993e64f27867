"""Watches a wiring case once for each backward option."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlab._api.graph import graph
from gradlab._api.trace import Trace
from gradlab._api.watching import watching
from gradlab._capture.context import Observer
from gradlab._teaching.experiment import Additivity, Experiment, OptionResult, Plan
from gradlab._teaching.script import run_script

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
    """Compare grad(sum) with grad(loss1) + grad(loss2), element by element."""
    # The fixture's 1,000-term float32 sums may each round by up to 6e-5.
    gaps, values, tolerance = [], 0, 1e-4
    parts = [loss1.grads(), loss2.grads()]
    for name, snapshot in total.grads().items():
        terms = [grad.tensor.double() for part in parts if (grad := part[name]) is not None]
        scale = sum(float(term.norm()) for term in terms)
        if snapshot is not None:
            whole = snapshot.tensor
            terms.append(-whole.double())
            values += whole.numel()
            tolerance = max(tolerance, 4 * torch.finfo(whole.dtype).eps)
        if terms:
            gap = float(sum(terms[1:], terms[0]).norm())
            gaps.append(gap / scale if scale else gap)
    return Additivity(float(torch.tensor(gaps).max()), tolerance, values)  # this max keeps a NaN
