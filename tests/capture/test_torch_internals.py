"""torch's private names are in one module, and one that goes missing is said to be missing."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab
from gradlab._capture import torch_internals
from gradlab._capture.torch_internals import FEATURES
from gradlab._diagnosis.diagnose import diagnose
from gradlab._rules.catalogue import RULES

PACKAGE = Path(gradlab.__file__).parent
# Every other name is in each version from 2.7 on.
ADDED_IN = {
    "torch._C._autograd.SavedTensor.unpack_hook": (2, 10),
    "torch._C._autograd.SavedTensor.data": (2, 10),
}
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
ABSENT = [name for name, first in ADDED_IN.items() if first > VERSION]


@pytest.mark.parametrize("name", FEATURES)
def test_torch_has(name):
    assert torch_internals.exists(name) == (name not in ABSENT), f"{FEATURES[name]} needs {name}"


def test_the_step_wrapper_is_what_runs_around_every_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert type(optimizer).step.__code__ is torch_internals.STEP_WRAPPER


@pytest.mark.parametrize("start", torch_internals.HOUSEKEEPING_FILES, ids=lambda p: Path(p).name)
def test_torch_has_the_file(start):
    assert list(Path(start).parent.glob(f"{Path(start).name}*"))


def test_no_other_module_spells_a_private_name_of_torch():
    private = {name.rpartition(".")[2] for name in FEATURES if re.search(r"\._\w+$", name)}
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if file.name == "torch_internals.py":
                break
            if isinstance(node, ast.Attribute):
                own = isinstance(node.value, ast.Name) and node.value.id == "self"
                assert own or node.attr not in private, f"{file}:{node.lineno}"
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                assert not re.search(r"\btorch(\.\w+)*( import |\.)_[^_]", ast.unparse(node)), file


@pytest.fixture
def without(monkeypatch):
    def hide(name):
        exists = torch_internals.exists
        # Of a feature's missing names only the first is told, so this one must be the only one.
        others = [path for path in ABSENT if FEATURES[path] == FEATURES[name]]
        monkeypatch.setattr(
            torch_internals, "exists", lambda p: p != name and (p in others or exists(p))
        )
        torch_internals.lacking.cache_clear()

    yield hide
    torch_internals.lacking.cache_clear()


def train_until_an_overwrite():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        output = model(torch.ones(3, 2))
        (output.square().mean() + output.abs().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        model(torch.ones(2)).exp().add_(1).backward()


UNCHECKED = {
    torch_internals.WATCHING: set(RULES),
    torch_internals.CLIPPING: {"not-learning", "clip-ineffective", "scaler-misuse"},
    torch_internals.COMPILED_REGIONS: {
        n for n, rule in RULES.items() if "calls" in (*rule.needs, *rule.partly_needs)
    },
    torch_internals.DATA_PARALLEL: {
        n for n, rule in RULES.items() if "calls" in (*rule.needs, *rule.partly_needs)
    },
    torch_internals.SYNC_BATCH_NORM: {
        n for n, rule in RULES.items() if "modes" in (*rule.needs, *rule.partly_needs)
    },
    torch_internals.DDP: {"duplicate-data", "rank-desync", "ddp-unused-parameter", "gather-scale"},
    torch_internals.RANKS: {
        "duplicate-data",
        "rank-desync",
        "ddp-unused-parameter",
        "gather-scale",
    },
    torch_internals.FSDP1: {name for name, rule in RULES.items() if "gradients" in rule.needs},
    torch_internals.FSDP2: {name for name, rule in RULES.items() if "gradients" in rule.needs},
    torch_internals.PIPELINES: {
        n for n, rule in RULES.items() if "ranks" in (*rule.needs, *rule.partly_needs)
    },
    torch_internals.CHECKPOINTS: {
        n for n, rule in RULES.items() if "order" in (*rule.needs, *rule.partly_needs)
    },
    torch_internals.SAVED_TENSORS: {"inplace-modified", "loss-conflict", "loss-dominated"},
    torch_internals.ATTRIBUTION: {"loss-conflict", "loss-dominated"},
    torch_internals.REPLAY: {
        "batch-mixing",
        "label-leak",
        "padding-leak",
        "input-ignored",
        "wrong-backward",
        "wrong-target",
        "eval-mismatch",
        "not-learning",
    },
    torch_internals.LOADERS: {"duplicate-data", "loss-spike", "lr-schedule"},
}


@pytest.mark.parametrize("name", FEATURES)
def test_a_missing_name_leaves_its_rules_not_checked_and_is_named(name, without):
    import torch.distributed.checkpoint.state_dict  # an adapter waits for its library
    import torch.distributed.fsdp
    import torch.distributed.pipelining  # noqa: F401

    without(name)
    with gradlab.watch(attribute=True) as trace:
        train_until_an_overwrite()
    not_checked = diagnose(trace._record).not_checked
    assert {item.rule for item in not_checked if name in item.reason} == UNCHECKED[FEATURES[name]]


def test_this_torch_leaves_only_the_rules_of_its_absent_names_not_checked():
    """Nothing here is compiled, though every optimizer imports Dynamo and calls its wrappers."""
    with gradlab.watch(attribute=True) as trace:
        train_until_an_overwrite()
    expected = {rule for name in ABSENT for rule in UNCHECKED[FEATURES[name]]}
    assert {item.rule for item in diagnose(trace._record).not_checked} == expected


def test_an_overwrite_that_no_rerun_would_locate_draws_no_advice_to_rerun(without):
    without("torch._C._autograd.SavedTensor.unpack_hook")
    with gradlab.watch(deep=True) as trace:
        train_until_an_overwrite()
    (finding,) = trace.findings(select="inplace-modified")
    assert finding.help.endswith("or an optimizer step")
