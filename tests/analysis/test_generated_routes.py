"""Every cell of the routes of generated loops, against autograd and against perturbed weights."""

import random
import re
import runpy
import textwrap
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import gradlab
from gradlab.testing import assert_isolated, assert_reaches

MODULES = ["m0", "m1", "m2", "m3", "m4"]
HEADER = """
import numpy as np
import torch
import torch.nn.functional as F

class Data(torch.utils.data.Dataset):
    rows = np.linspace(-1, 2, 36).reshape(12, 3)
    def __len__(self):
        return 12
    def __getitem__(self, i):
        return {item}

history, running, log = [], 0.0, {{}}
"""
ITEMS = [
    "torch.tensor(self.rows[i])",
    "torch.from_numpy(self.rows[i])",
    "torch.as_tensor(self.rows[i].tolist(), dtype=torch.float64)",
    "self.rows[i]",
]
LOADERS = [
    "for x in torch.utils.data.DataLoader(Data(), 4):",
    "for step, x in enumerate(torch.utils.data.DataLoader(Data(), 4, shuffle=True)):",
    "for x in (torch.tensor(rows) for rows in np.split(Data.rows, 3)):",
]
LAYERS = [
    "{v} = {m}({a}).tanh()",
    "{v} = {m}({a}).tanh()",
    "{v} = {m}({a} + {b}).sin()",
    "{v} = F.linear({a}, {m}.weight, {m}.bias).tanh()",
    "{v} = {m}({a}).tanh()\n{v} = {v}.clone()\n{v}[0] += {b}[1]",
    "{v} = {m}({a}.detach()).tanh()",
    "{v} = {m}({a}).data + {b}",
    "with torch.no_grad():\n    {v} = {m}({a}).tanh()",
    "{v} = {m}({a}) * {b}.mean().item()",
    "scale_{v} = float({b}.detach().sum())\n{v} = {m}({a} + scale_{v}).sin()",
    "{v} = {m}(torch.from_numpy({a}.detach().numpy() * 2)).sin()",
]
CUTS = r"detach|\.data|no_grad|item"
MEASURES = ["{a}.square().mean()", "({a} - 2).abs().sum()", "F.mse_loss({a}, 3 * {b} + 1)"]
LOGGING = [
    "print({t}.item())",
    "print(f'{{{t}.item():.3f}}', running)",
    "running += {t}.item()",
    "running = 0.9 * running + 0.1 * float({t}.detach())",
    "history.append({t}.item())",
    "history.append({t}.detach().numpy())",
    "log['{t}'] = {t}.detach()",
]


@dataclass
class Phase:
    """One forward and backward pass of the loop."""

    frozen: set[str]
    forward: list[str]
    terms: list[str]


def random_phase(rng, letter, always_frozen):
    frozen = always_frozen | {name for name in MODULES[1:] if rng.random() < 0.2}
    values, forward = ["x"], []
    for index in range(rng.randint(2, 5)):
        a, b = rng.choice(values), rng.choice(values)
        values.append(f"{letter}{index}")
        forward.append(rng.choice(LAYERS).format(v=values[-1], m=rng.choice(MODULES), a=a, b=b))
    terms = [f"{letter}_loss{index}" for index in range(rng.randint(2, 4))]
    forward.append(f"{terms[0]} = m0({rng.choice(values)}).square().mean()")  # so it has a graph
    for term in terms[1:]:
        measure = rng.choice(MEASURES).format(a=rng.choice(values[1:]), b=rng.choice(values))
        forward.append(f"{term} = {measure}")
    return Phase(frozen, forward, terms)


def true_cells(phase, models):
    """From plain torch. A term that no module shapes is a constant, and has none."""
    for name, model in models.items():
        model.requires_grad_(name not in phase.frozen)

    def forward():
        x = torch.linspace(-1, 2, 12, dtype=torch.float64).reshape(4, 3)
        scope = {"torch": torch, "F": nn.functional, "x": x, **models}
        exec("\n".join(phase.forward), scope)
        return {term: scope[term] for term in phase.terms}

    cells = {}
    for name, model in models.items():
        kept = model.weight.detach().clone()
        with torch.no_grad():
            model.weight += 0.1 * torch.rand_like(kept)
            perturbed = forward()
            model.weight.copy_(kept)
        for term, value in forward().items():
            grad = None
            if value.requires_grad and name not in phase.frozen:
                (grad,) = torch.autograd.grad(
                    value, model.weight, retain_graph=True, allow_unused=True
                )
            stopped = "frozen" if name in phase.frozen else "cut"
            shapes = not torch.equal(value, perturbed[term])
            cells[term, name] = "reached" if grad is not None else stopped if shapes else "unused"
    live = {term for (term, _), status in cells.items() if status != "unused"}
    return {cell: status for cell, status in cells.items() if cell[0] in live}


def random_loop(rng, models):
    """The script, its true cells and its terms' weights."""
    always_frozen = {name for name in MODULES[1:] if rng.random() < 0.2}
    body, cells, weights = [], {}, {}
    for letter in "ab"[: rng.randint(1, 2)]:
        phase = random_phase(rng, letter, always_frozen)
        cells |= true_cells(phase, models)
        for term in phase.terms:
            has_graph = any(cells.get((term, name)) == "reached" for name in MODULES)
            weights[term] = rng.choice([1, 0.5, -2]) if has_graph else 1
        total = " + ".join(t if weights[t] == 1 else f"{weights[t]} * {t}" for t in phase.terms)
        summed = f"{letter}_total = {total}"
        steps = [summed, "optimizer.zero_grad()", f"{letter}_total.backward()", "optimizer.step()"]
        for _ in range(rng.randint(0, 3)):
            logged = rng.choice([*phase.terms, f"{letter}_total"])
            earliest = 0 if logged in phase.terms else steps.index(summed) + 1
            steps.insert(rng.randint(earliest, len(steps)), rng.choice(LOGGING).format(t=logged))
        body += [f"{name}.requires_grad_({name not in phase.frozen})" for name in MODULES]
        body += phase.forward + steps
    trained = ", ".join(f"*{name}.parameters()" for name in MODULES if name not in always_frozen)
    script = [
        HEADER.format(item=rng.choice(ITEMS)),
        f"optimizer = torch.optim.SGD([{trained}], lr=0.01)",
        rng.choice(LOADERS),
        textwrap.indent("\n".join(body), "    "),
    ]
    return "\n".join(script) + "\n", cells, weights


def assert_all_views_agree(trace, cell):
    loss, module, status = cell["loss"], cell["module"], cell["status"]
    story = trace.why(module)
    said = next(line for line in story.splitlines() if f"`{loss}`" in line)
    words = {"reached": "reaches it", "cut": "is cut off", "unused": "does not depend"}
    assert words.get(status, status) in said
    if "`requires_grad` is False" in story:
        return  # the assertions refuse a target that is never trainable
    if status == "reached":
        assert_reaches(loss, module, trace=trace)
        with pytest.raises(AssertionError, match="reaches 2 of 2"):
            assert_isolated(loss, module, trace=trace)
    else:
        cause = {"cut": "cut off by", "frozen": "frozen: ", "unused": "no path leads"}[status]
        with pytest.raises(AssertionError, match=cause):
            assert_reaches(loss, module, trace=trace)


@pytest.mark.parametrize("seed", range(60))
def test_every_cell_is_true(seed, tmp_path):
    torch.manual_seed(seed)
    models = {name: nn.Linear(3, 3, dtype=torch.float64) for name in MODULES}
    script, expected, weights = random_loop(random.Random(seed), models)
    (tmp_path / "train.py").write_text(script)
    with gradlab.watch() as trace:
        runpy.run_path(str(tmp_path / "train.py"), models)
    assert (trace._record.failure, trace._record.unseen) == (None, {})

    routes = trace.routes()
    found = {(cell["loss"], cell["module"]): cell["status"] for cell in routes}
    rows = {module for _, module in found}
    # A module that no optimizer holds and no loss uses has no row.
    shown = {cell: s for cell, s in expected.items() if cell[1] in rows or s != "unused"}
    assert found == shown, script
    for cell in routes:
        assert cell["weight"] == weights[cell["loss"]], script
        if cell["status"] == "cut":
            assert re.search(CUTS, script.splitlines()[cell["line"] - 1]), script
            assert not re.search("print|running|history|log", script.splitlines()[cell["line"] - 1])
        assert_all_views_agree(trace, cell)
