import pytest

from gradlab._capture.torch_internals import SAVED_TENSORS, lacking


@pytest.fixture(scope="module", autouse=True)
def torch_shows_saved_tensors():
    """Attribution declines without them, as tests/capture/test_torch_internals.py shows."""
    if problem := lacking(SAVED_TENSORS):
        pytest.skip(problem)
