import sys
from pathlib import Path

import pytest
import torch

# These tests repeat some of those folders' on another device.
sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("capture", "cases", "rules")]


@pytest.fixture
def device():
    """The accelerator: a real one, or the stand-in if that is loaded."""
    if not torch.accelerator.is_available():
        pytest.skip("needs an accelerator; test_stand_in.py runs this on the stand-in")
    return torch.device(torch.accelerator.current_accelerator().type, 0)


@pytest.fixture
def on_device(device):
    """Tensors and modules are made on the accelerator."""
    with device:
        yield
