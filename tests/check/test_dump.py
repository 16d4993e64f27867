"""`--dump`: one bad step can be run again from its folder."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradlab._api.watching import watching
from gradlab._cli.main import main
from gradlab._views.vitals import loading_code


def build():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    return model


def train(folder, bad):
    """Returns the trace, each step's loss, and a random number drawn afterwards."""
    torch.manual_seed(0)
    inputs, targets, model, losses = torch.randn(640, 4), torch.randn(640, 4), build(), []
    for sample, value in bad.items():
        targets[sample] = value
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with watching(dump=folder) as trace:
        for x, y in DataLoader(TensorDataset(inputs, targets), 8):
            loss = (model(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert trace._record.failure is None
    return trace, losses, torch.rand(1).item()


def test_the_printed_lines_reproduce_the_loss_bit_for_bit(tmp_path):
    trace, losses, drawn = train(tmp_path, {597: 1e3})
    assert (losses, drawn) == train(None, {597: 1e3})[1:]
    [dump] = trace._record.dumps
    scope = {"model": build(), "torch": torch}
    exec("\n".join(loading_code(dump, Path.cwd())), scope)
    x, y = scope["batch"]["batch[0]"], scope["batch"]["batch[1]"]
    assert (scope["model"](x) - y).square().mean().item() == losses[74]
    facts = json.loads((tmp_path / "step-74" / "step.json").read_text())
    assert (facts["loss"], facts["samples"]) == (losses[74], [*range(592, 600)])


def test_dumps_are_few_come_before_the_step_and_replace_nothing(tmp_path):
    (tmp_path / "step-25").mkdir()
    train(tmp_path, {200: 1e2, 240: 1e4, 280: 1e6, 320: 1e8, 400: math.nan})
    assert {path.name for path in tmp_path.iterdir()} == {
        "step-25",
        "step-25.2",
        "step-30",
        "step-50",
    }
    [weights] = (tmp_path / "step-50").glob("weights-*")
    assert all(tensor.isfinite().all() for tensor in load_file(weights).values())


def test_a_failed_write_leaves_nothing_and_stops_nothing(tmp_path, monkeypatch, capfd):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("safetensors.torch.save_file", full)
    trace, *_ = train(tmp_path, {597: 1e3})
    assert trace.steps == 80 and not [*tmp_path.iterdir()]
    assert "could not be saved: No space left" in capfd.readouterr().err


def test_a_folder_that_is_a_file_is_refused_before_the_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (script := tmp_path / "train.py").write_text("raise SystemExit(9)")
    assert main(["check", "--dump", str(script), str(script)]) == 2
    assert "is not a folder" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_dumps_a_nan_in_the_first_step(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model, x = torch.nn.Linear(2, 1), torch.tensor([[1.0, torch.nan]])\n"
        "model(x).sum().backward()\n"
    )
    command = [
        sys.executable,
        "-m",
        "gradlab",
        "check",
        "--dump",
        "out",
        "--json",
        "r.json",
        "train.py",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "model.load_state_dict(load_file(" in done.stderr
    [dump] = json.loads((tmp_path / "r.json").read_text())["dumps"]
    assert (dump["step"], dump["cause"]) == (0, "non-finite gradient")
    assert load_file(Path(dump["folder"], "batch.safetensors"))["x"][0, 1].isnan()


@pytest.mark.filterwarnings("ignore:.*(experimental|deprecated)")
def test_unusual_tensors_are_saved_with_their_values_or_listed(tmp_path):
    wave = torch.randn(3, dtype=torch.complex128)
    narrow = wave.to(torch.complex64)
    with watching(dump=tmp_path) as trace:
        model = nn.Linear(2, 1)
        model.register_buffer("wide", wave.conj())
        model.register_buffer("conjugate", narrow.conj())
        model.register_buffer("negated", narrow[:1].conj().imag)
        model.register_buffer("bits", torch.empty(2, dtype=torch.bits8))
        model(torch.full((2,), math.nan)).backward()
    [dump] = trace._record.dumps
    assert not dump.error
    saved = load_file(Path(dump.folder, file := dump.models["model"]))
    for name in ("wide", "conjugate"):
        if name not in saved:  # this safetensors lacks its dtype
            saved[name] = torch.complex(saved[f"{name}.real"], saved[f"{name}.imag"])
    for name in ("wide", "conjugate", "negated", "weight"):
        assert saved[name].tolist() == getattr(model, name).tolist()
    assert json.loads(Path(dump.folder, "step.json").read_text())["left_out"] == {file: ["bits"]}
