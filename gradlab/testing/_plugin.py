"""The pytest plugin. Every pytest run in the environment loads it, so it must stay light."""

from collections.abc import Iterator

import pytest

import gradlab


@pytest.fixture
def gradlab_trace() -> Iterator["gradlab.Trace"]:
    """Watch the test, as `with gradlab.watch(deep=True) as trace` would, and give the trace."""
    with gradlab.watch(deep=True) as trace:
        yield trace
