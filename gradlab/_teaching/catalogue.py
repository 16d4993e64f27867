"""The cases and labs, and the files that a copy of one needs. A new case is one entry here."""

import difflib
from dataclasses import dataclass
from modulefinder import ModuleFinder
from pathlib import Path
from typing import ClassVar

import gradlab._cases.options as options
import gradlab._notebooks as notebooks
from gradlab._support.commands import UsageError


@dataclass(frozen=True)
class Case:
    """A script that leaves its measured claims in a variable `report` (see cases/claims.py)."""

    name: str  # its script has the same one, with underscores
    summary: str
    flags: tuple[str, ...] = ()  # the options of `gradlab run` that apply, besides --json
    needs: tuple[str, ...] = ()  # optional packages, named in cases/requirements.py
    ranks: int = 1  # unless --processes says otherwise
    subfolder: ClassVar[str] = ""

    @property
    def script(self) -> Path:
        return FOLDER / self.subfolder / f"{self.name.replace('-', '_')}.py"


@dataclass(frozen=True)
class WiringCase(Case):
    """A two-loss training loop, watched once for each backward option."""

    flags: tuple[str, ...] = (*options.OPTIONS, "--processes", "--graph")
    wiring: str = ""
    lesson: str = ""


@dataclass(frozen=True)
class Lab(Case):
    """A script that declares its own options, which `gradlab run` passes on to it."""

    subfolder = "labs"


FOLDER = Path(options.__file__).parent
_NOT_COPIED = ("__pycache__", "gradlab-out", "bugs")

_DETACHED = """\
images --> model --+--> loss1
                   |
                   +--/ detach /--> model2 --> loss2
"""

CASES = (
    WiringCase(
        "case-a",
        "single model: two losses on one output",
        wiring="""\
images --> model --+--> loss1
                   |
                   +--> loss2

optimizer updates model""",
        lesson="The two losses are the same function of the same output, so each gives the same"
        " gradient and `sum` gives double. backward adds to .grad, which is why `retain` matches"
        " `sum`. `twice` fails: the first backward freed the graph that both losses share.",
    ),
    WiringCase(
        "case-b",
        "duplicated: a second model reads the first one's output",
        wiring="""\
images --> model --+--> loss1
                   |
                   +--> model2 --> loss2

optimizer updates model and model2""",
        lesson="loss2 flows through model2 and on into model, so both losses train model. loss1"
        " never reaches model2, so alone it leaves that .grad None. `twice` fails on entering"
        " model's freed graph, and by then model2 already has its gradient. case-c cuts the link.",
    ),
    WiringCase(
        "case-c",
        "detached: the second model reads a detached output",
        wiring=_DETACHED + "\noptimizer updates model and model2",
        lesson="detach passes the value forward and lets no gradient back. So loss1 trains only"
        " model and loss2 only model2: where a loss does not reach, .grad is None, not zero, and"
        " the optimizer skips it. The losses share no graph, so `twice` works without"
        " retain_graph. Compare case-b, which differs only by the detach.",
    ),
    WiringCase(
        "case-d",
        "multi-optimizer: detached, with an optimizer for each model",
        wiring=_DETACHED + "\noptimizer updates model; optimizer2 updates model2",
        lesson="The gradients are those of case-c. The graph decides what reaches .grad; an"
        " optimizer only decides which parameters are cleared and updated. It is the detach, not"
        " the second optimizer, that keeps loss2 out of model.",
    ),
    Case(
        "retain-graph",
        "why a second backward fails, and three cures",
        flags=("--backend", "--batch-size", "--init", "--dtype", "--data"),
    ),
    Case(
        "latent-diffusion",
        "a VAE and a UNet: which loss trains the encoder",
        flags=(*options.DIFFUSION, "--steps", "--batch-size", "--data", "--processes", "--out"),
        needs=("diffusers", "transformers", "tensorboard"),
    ),
    Case(
        "zero-multi-model",
        "two models under DeepSpeed ZeRO-3: one never updates",
        flags=(*options.ZERO, "--steps", "--batch-size", "--data"),
        needs=("deepspeed",),
        ranks=2,
    ),
    Lab("accumulation", "micro-batches equal one batch, and what breaks that"),
    Lab("checkpointing", "recompute activations: equal gradients, less memory"),
    Lab("mixed-precision", "bf16 and fp16: underflow, loss scaling, master weights"),
    Lab(
        "adam-8bit",
        "8-bit Adam beside Adam: state bytes and loss",
        needs=("bitsandbytes",),
    ),
    Lab(
        "memory-plan",
        "will this model fit, and with which techniques?",
        needs=("transformers",),
    ),
    Lab(
        "finetune",
        "GPT-2 with all four memory techniques together",
        needs=("transformers", "bitsandbytes"),
    ),
    Lab("ensemble", "many classifiers trained at once under vmap"),
    Lab("per-sample", "per-sample gradients, Jacobians, Hessians and MAML"),
    Lab("resume", "a killed run resumes bit for bit, if it saved everything"),
    Lab(
        "fit",
        "a Keras-style fit loop on Accelerate, to copy",
        flags=("--processes",),
        needs=("torchmetrics",),
    ),
)


def find(name: str) -> Case:
    by_name = {case.name: case for case in CASES}
    if name in by_name:
        return by_name[name]
    wanted = name.lower().removesuffix(".py").replace("_", "-")
    nearest = [known for known in by_name if wanted in known.split("-")]
    nearest = nearest or difflib.get_close_matches(wanted, by_name, n=1, cutoff=0)
    raise UsageError(
        f"there is no case {name!r}. Did you mean {nearest[0]}? `gradlab list` shows them all."
    )


def case_files(script: Path, target: Path) -> dict[Path, bytes]:
    """The script, every module of cases/ that it imports at any remove, and their data."""
    finder = ModuleFinder([str(script.parent), str(FOLDER)])
    finder.run_script(str(script))  # which only reads it
    paths = [Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])]
    files = {target / path.name: path.read_bytes() for path in paths}
    if "fashion_mnist" in finder.modules:
        files |= _tree(FOLDER / "data", target / "data")
    return files


def course_files(target: Path) -> dict[Path, bytes]:
    """The lessons, their helpers, and the cases that they run."""
    return _tree(Path(notebooks.__file__).parent, target) | _tree(FOLDER, target / "cases")


def _tree(source: Path, target: Path) -> dict[Path, bytes]:
    names = (path.relative_to(source) for path in sorted(source.rglob("*")) if path.is_file())
    return {
        target / name: (source / name).read_bytes()
        for name in names
        if name != Path("__init__.py")
        and not any(part in _NOT_COPIED or part.startswith(".") for part in name.parts)
    }
