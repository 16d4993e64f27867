"""latent-diffusion and zero-multi-model: the cases on the real training stack."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradlab._cli.main import main
from gradlab._teaching import catalogue

pytestmark = pytest.mark.slow

SMALL = "--steps 5 --batch-size 2"


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def run(out, flags="", case="latent-diffusion", status=0):
    """`gradlab run` in this process, which spares each test the import of diffusers."""
    threads = torch.get_num_threads()
    forget_accelerate()
    try:
        command = ["run", case, *flags.split(), "--out", str(out), "--json", str(out / "r.json")]
        assert main(command) == status
    finally:
        forget_accelerate()
        torch.set_num_threads(threads)
    return json.loads((out / "r.json").read_text()) if status < 2 else None


def measured(result):
    return {claim["claim"]: claim["measured"] for claim in result["claims"]}


def column(result, key):
    return [row[key] for row in result["facts"]["history"]]


def saved(out, step):
    files = sorted(out.glob(f"latent-diffusion/checkpoints/step-{step}/model*.safetensors"))
    assert len(files) == 2
    return {(file.name, name): t for file in files for name, t in load_file(file).items()}


def logged(result, tag):
    events = EventAccumulator(result["files"]["TensorBoard"]).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    return out, run(out, SMALL)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Make latent-diffusion run an edited copy of its script."""

    def edit(old, new):
        script = shutil.copytree(catalogue.FOLDER, tmp_path / "cases") / "latent_diffusion.py"
        assert old in script.read_text()
        script.write_text(script.read_text().replace(old, new))
        monkeypatch.setattr(catalogue, "FOLDER", script.parent)

    return edit


def test_only_attached_latents_let_the_diffusion_loss_train_the_encoder(whole):
    _, result = whole
    assert [claim["holds"] for claim in result["claims"]] == [True] * 10
    assert measured(result)["attached: noise MSE's gradient on the encoder"] > 1e-3
    assert measured(result)["detached: that gradient is None (1 = yes)"] == 1


def test_the_rate_warms_up_and_then_follows_a_cosine(whole):
    cosine = 1e-3 * (1 + torch.cos(torch.pi * torch.arange(4) / 4))
    assert column(whole[1], "lr") == pytest.approx([0, *cosine.tolist()])


def test_resume_continues_as_if_never_stopped(whole, tmp_path, capsys):
    out, expected = whole
    run(tmp_path, f"{SMALL} --stop-after 1")
    run(tmp_path, f"{SMALL} --resume latest --stop-after 3")
    (tmp_path / "latent-diffusion/checkpoints/step-4").mkdir()  # a save that was cut short
    run(tmp_path, f"{SMALL} --resume latest --optimizers 2", status=2)
    assert "was saved with --optimizers 1, not 2" in capsys.readouterr().err

    resumed = run(tmp_path, f"{SMALL} --resume latest")
    assert resumed["facts"]["history"] == expected["facts"]["history"][3:]
    torch.testing.assert_close(saved(tmp_path, 5), saved(out, 5), rtol=0, atol=0)
    assert logged(resumed, "loss") == pytest.approx(dict(enumerate(column(expected, "loss"), 1)))


def test_resume_needs_a_checkpoint(tmp_path, capsys):
    run(tmp_path, f"{SMALL} --resume latest", status=2)
    assert "there is no checkpoint" in capsys.readouterr().err


def test_detaching_changes_the_gradient_but_not_the_loss(whole, tmp_path):
    result = run(tmp_path, f"{SMALL} --latents detached --optimizers 2 --stop-after 1")
    assert column(result, "loss")[0] == column(whole[1], "loss")[0]
    assert column(result, "norm")[0] != column(whole[1], "norm")[0]
    assert len([*tmp_path.glob("latent-diffusion/checkpoints/step-1/optimizer*")]) == 2


def test_min_snr_lowers_only_the_diffusion_loss(whole, tmp_path):
    result = run(tmp_path, f"{SMALL} --snr-gamma 0.001 --stop-after 1")
    assert 0 < column(result, "loss/diffusion")[0] < 0.9 * column(whole[1], "loss/diffusion")[0]
    assert column(result, "loss/vae")[0] == column(whole[1], "loss/vae")[0]


def test_bf16_really_computes_in_bf16(tmp_path):
    dtypes = set()

    def note(module, args, output):
        if isinstance(module, torch.nn.Conv2d):
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        run(tmp_path, "--steps 1 --batch-size 2 --mixed-precision bf16")
    assert torch.bfloat16 in dtypes
    assert {tensor.dtype for tensor in saved(tmp_path, 1).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("old", "new", "claim"),
    [
        ("latents = latents.detach()", "latents = latents.clone()", "detached: that gradient"),
        ("latents.detach()", "latents.detach() + 0 * latents", "detached: that gradient"),
        (".requires_grad_(False)", "", "frozen text encoder"),
        ("clip_grad_norm_(parameters,", "clip_grad_norm_(unet.parameters(),", "largest gradient"),
    ],
)
def test_a_broken_technique_fails_its_claim(old, new, claim, edit, tmp_path):
    edit(old, new)
    result = run(tmp_path, f"{SMALL} --stop-after 1", status=1)
    assert next(c["claim"] for c in result["claims"] if not c["holds"]).startswith(claim)


@pytest.mark.ranks
def test_two_ranks_train_one_model_and_log_the_gathered_loss(whole, tmp_path):
    result = run(tmp_path, f"{SMALL} --processes 2 --optimizers 2 --stop-after 3")
    assert result["world_size"] == 2
    assert result["facts"]["wrappers"] == dict.fromkeys(("vae", "unet"), "DistributedDataParallel")
    assert measured(result)["largest weight gap between ranks"] == 0
    assert column(result, "lr") == column(whole[1], "lr")[:3]
    assert logged(result, "loss") == pytest.approx(dict(enumerate(column(result, "loss"), 1)))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("setup", "named"),
    [("two-prepares", {"model2.fc.weight", "model2.fc.bias"}), ("two-accelerators", set())],
)
def test_check_reports_only_the_silent_setup(setup, named, deepspeed, tmp_path):
    script, report = catalogue.find("zero-multi-model").script, tmp_path / "r.json"
    check = [sys.executable, "-m", "gradlab", "check", "--processes=2", f"--json={report}"]
    done = subprocess.run(
        [*check, script, f"--setup={setup}"], capture_output=True, text=True, timeout=180
    )
    assert done.returncode == bool(named), done.stderr
    assert "holds ZeRO stage of every engine" in done.stdout
    result = json.loads(report.read_text())
    assert result["world_size"] == 2
    assert {name for finding in result["findings"] for name in finding["parameters"]} == named


@pytest.mark.ranks
def test_zero_3_never_updates_a_second_prepared_model(deepspeed, tmp_path):
    result = run(tmp_path, "--steps 2", case="zero-multi-model")
    assert result["facts"]["wrappers"] == {
        "two-prepares": ["DeepSpeedEngine"] * 2,
        "wrapper": ["DeepSpeedEngine"],
        "two-accelerators": ["DeepSpeedEngine"] * 2,
    }
    claims = measured(result)
    assert result["world_size"] == claims["ranks that share each engine"] == 2
    assert claims["ZeRO stage of every engine"] == 3
    assert claims["two-prepares: model2 never moves"] == 0
    for setup in ("wrapper", "two-accelerators"):
        assert claims[f"{setup}: model2 moves"] > 1e-3
        assert claims[f"{setup}: updates match plain torch (gap)"] < 1e-4


@pytest.mark.parametrize(
    ("case", "package", "command"),
    [
        ("latent-diffusion", "diffusers", "pip install diffusers"),
        ("zero-multi-model", "deepspeed", "pip install --no-build-isolation deepspeed"),
    ],
)
def test_a_missing_package_gives_its_install_command(
    case, package, command, monkeypatch, tmp_path, capsys
):
    monkeypatch.setitem(sys.modules, package, None)
    run(tmp_path, case=case, status=2)
    assert command in capsys.readouterr().err
