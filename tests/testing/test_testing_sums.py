import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import gradlab
from gradlab.testing import assert_grad_sums


def run(factor=1.0):
    """The gradient of fc.weight is factor * (1, 2), and that of fc.bias is factor."""
    model = nn.ModuleDict({"fc": nn.Linear(2, 1), "fc2": nn.Linear(2, 1)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradlab.watch(model=model) as trace:
        optimizer.zero_grad()
        (factor * model.fc(torch.tensor([1.0, 2.0]))).backward()
        optimizer.step()
    return trace


def test_parameters_modules_and_checks():
    trace = run()
    expected = {"model.fc.weight": torch.tensor(3.0), "model.fc": 4, "model": 4, "model.fc2": None}
    assert_grad_sums(trace, expected)
    assert_grad_sums(trace, {"model": None}, check=2, step=-1)
    with pytest.raises(AssertionError, match="3 of 4 gradient sums differ at Check1 of step 0"):
        assert_grad_sums(trace, expected, check=1)


def test_a_failure_gives_parameter_expected_observed_and_tolerance():
    trace = run()
    assert_grad_sums(trace, {"model.fc.weight": 3.5}, rtol=0.1, atol=0.2)
    with pytest.raises(AssertionError) as failure:
        assert_grad_sums(trace, {"model.fc.weight": 3.5, "model.fc.bias": 1}, rtol=0.1)
    assert str(failure.value).splitlines() == [
        "1 of 2 gradient sums differ at Check3 of step 0",
        "",
        "  parameter: model.fc.weight",
        "  expected:  3.5",
        "  observed:  3",
        "  tolerance: 0.35 (rtol=0.1, atol=0)",
        "  note:      off by 0.5",
    ]


@pytest.mark.parametrize(
    ("factor", "expected", "words"),
    [
        (0.0, {"model.fc": None}, "all zero, not None"),
        (1.0, {"model.fc2": 0}, "not the same as zero"),
        (1.0, {"model": None}, "model.fc.weight and model.fc.bias"),
        (math.nan, {"model.fc": 4}, "never passes"),
        (math.nan, {"model.fc": math.nan}, "never passes"),
        (math.inf, {"model.fc": math.inf}, "never passes"),
        (1.0, {"model.fc": math.inf}, "never passes"),
    ],
)
def test_none_zero_and_nan_are_kept_apart(factor, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_grad_sums(run(factor), expected, atol=1e9)


@pytest.mark.parametrize(
    ("expected", "options", "error", "words"),
    [
        ({"model.fc.wieght": 3}, {}, LookupError, "did you mean 'model.fc.weight'"),
        ({"fc": None}, {}, LookupError, "did you mean 'model.fc'"),
        ({"zzz": None}, {}, LookupError, "the trace has model"),
        ({"model": 4}, {"step": 3}, LookupError, "step 3"),
        ({}, {}, ValueError, "nothing would be checked"),
        ({"model": "4"}, {}, TypeError, "one number or None"),
        ({"model": 4}, {"rtol": math.nan}, ValueError, "rtol must be"),
    ],
)
def test_bad_input(expected, options, error, words):
    with pytest.raises(error, match=words):
        assert_grad_sums(run(), expected, **options)


def test_the_fixture_watches_the_test(gradlab_trace):
    layer = nn.Linear(2, 1)
    layer(torch.tensor([1.0, 2.0])).backward()
    assert_grad_sums(gradlab_trace, {"layer.weight": 3, "layer.bias": 1})


def test_loading_the_plugin_is_light():
    code = (
        "import sys, gradlab.testing._plugin\n"
        "assert not {'torch', 'numpy', 'msgspec', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("asked", [False, True])
def test_the_plugin_loads_with_only_the_names_of_pytest_6(asked):
    code = f"""
import sys, unittest.mock
sys.modules["pytest"] = pytest = type(sys)("pytest")
vars(pytest).update(__version__="6.2.5", fixture=lambda function: function, UsageError=SystemExit)
from gradlab.testing import _plugin
config = unittest.mock.MagicMock()
config.getoption.return_value = {asked}
_plugin.pytest_configure(config)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr == ("--gradlab needs pytest 8 or newer, not 6.2.5\n" if asked else "")
