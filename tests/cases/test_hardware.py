"""Cases and labs pass over an accelerator that they cannot use. The accelerators are imitated."""

import pytest
import torch
from gradlab._cases import hardware
from labs import run_lab

NO_FLOAT64 = TypeError("Cannot convert a MPS Tensor to float64 dtype")
NO_KERNELS = RuntimeError("no kernel image is available for execution on the device")


@pytest.fixture
def accelerator(monkeypatch):
    """torch counts one MPS device, where `torch.ones` raises `error` for the `refused` dtype."""
    ones = torch.ones

    def imitate(error=None, refused=None):
        def imitation(*size, device=None, **options):
            if device is not None and torch.device(device).type == "mps":
                if options["dtype"] == refused:
                    raise error
                device = "cpu"
            return ones(*size, device=device, **options)

        mps = torch.device("mps")
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: mps)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch, "ones", imitation)

    return imitate


@pytest.mark.parametrize(
    ("fault", "arguments", "expected"),
    [
        ((), {}, "mps:0"),
        ((), {"ranks": 2}, "cpu"),
        ((NO_FLOAT64, torch.float64), {}, "cpu"),
        ((NO_FLOAT64, torch.float64), {"dtype": torch.float32}, "mps:0"),
        ((NO_KERNELS, torch.float32), {"dtype": torch.float32}, "cpu"),
    ],
    ids=["usable", "too few", "no float64", "float64 not needed", "no kernels"],
)
def test_the_choice(accelerator, fault, arguments, expected):
    accelerator(*fault)
    assert hardware.choose(**arguments) == torch.device(expected)


@pytest.mark.slow
@pytest.mark.parametrize("args", ["ensemble --steps 25", "per-sample --batch-size 3"])
def test_a_float64_lab_holds_where_the_accelerator_has_none(accelerator, args):
    accelerator(NO_FLOAT64, torch.float64)
    run = run_lab(*args.split(), "--variant", "correct")
    assert run.status == 0, run
    assert run.claims
    assert run.variables["device"] == torch.device("cpu")
