"""Runs a script of the bug hunt in this process, and notes what its optimizers did last."""

import io
import runpy
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from IPython.display import Image
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from course.output import Output
from course.plots import bars


@dataclass
class Update:
    """A parameter just before its latest step, and the rate of each step that it has had."""

    weight: Tensor
    grad: Tensor
    rates: list[float]


def run_script(file: str) -> tuple[dict[str, Any], dict[Tensor, Update]]:
    """The script's variables, and the last update of each parameter that had one."""
    updates: dict[Tensor, Update] = {}

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    rates = updates[p].rates if p in updates else []
                    rates.append(float(group.get("lr", 0)))
                    updates[p] = Update(p.detach().clone(), p.grad.clone(), rates)

    with (
        register_optimizer_step_pre_hook(note),
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),  # on leaving, undoes a script's `set_grad_enabled(False)`
        redirect_stdout(io.StringIO()),
    ):
        try:
            return runpy.run_path(file, run_name="__main__"), updates
        except SystemExit:
            raise RuntimeError("the script exits, which loses its variables") from None


def layers(model: Any) -> dict[str, nn.Module]:
    """Those of the first script's network, however it holds its blocks."""
    held = model.blocks.values() if hasattr(model.blocks, "values") else model.blocks
    blocks = {f"model.blocks[{index}]": block for index, block in enumerate(held)}
    return {"model.stem": model.stem, **blocks, "model.head": model.head}


def last_update(file: str) -> Image | Output:
    """How far the first script's last step moved each layer."""
    try:
        variables, updates = run_script(file)
        modules = layers(variables["model"])
    except Exception as error:  # which must not keep the cell from reaching `check`
        return Output(f"No plot, since trying the script raised {type(error).__name__}.")
    moved = {}
    for name, layer in modules.items():
        changes = [p.detach() - updates[p].weight for p in layer.parameters() if p in updates]
        moved[name] = float(nn.utils.get_total_norm(changes))
    return bars(moved, "How far the last step moved each layer", "norm of the change")
