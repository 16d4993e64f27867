"""The pytest plugin. Every pytest run in the environment loads it, so it must stay light."""

from __future__ import annotations  # pytest 6 lacks the types that they name

from collections.abc import Iterator

import pytest

import gradlab
from gradlab._support.secrets import note_arguments


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradlab").addoption(
        "--gradlab",
        action="store_true",
        help="watch each test, and fail one that has a gradient error or warning",
    )


def pytest_configure(config: pytest.Config) -> None:
    note_arguments(config.invocation_params.args)  # which xdist's workers have nowhere else
    config.addinivalue_line(
        "markers",
        "gradlab(ignore=(), watch=True): under --gradlab, leave these rules out, or do not watch",
    )
    if config.getoption("gradlab"):
        if getattr(pytest, "version_tuple", (6,)) < (8,):
            raise pytest.UsageError(f"--gradlab needs pytest 8 or newer, not {pytest.__version__}")
        config.pluginmanager.import_plugin("gradlab._check.every_test")


@pytest.fixture
def gradlab_trace() -> Iterator[gradlab.Trace]:
    """Watch the test, as `with gradlab.watch(deep=True) as trace` would, and give the trace."""
    with gradlab.watch(deep=True) as trace:
        yield trace
