"""The finetune lab's text, its models and its figure."""

from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from memory_parts import panels, size
from options import refuse
from torch import Tensor, nn
from workloads import Workload, first_line


@dataclass
class Run:
    peak: int
    host: int
    gradient: Tensor | None  # of the first step
    losses: list[float]
    after: float  # the first batch's loss once training is over


def fresh(workload: Workload) -> nn.Module:
    """The same weights each time, and no dropout: its masks would differ between the runs."""
    torch.manual_seed(0)
    model = workload.build()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def read_batches(workload: Workload, steps: int, batch_size: int) -> Tensor:
    """Random passages of Python's language reference, which comes with Python."""
    text = " ".join(" ".join(topics.values()).split())
    if workload.name == "tiny-gpt2":
        tokens = [*text.encode("ascii", "ignore")]
    else:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(workload.name, trust_remote_code=False)
        except Exception as error:
            refuse(f"cannot load the tokenizer of --model {workload.name}: {first_line(error)}")
        tokens = tokenizer(text).input_ids
        if len(tokens) < workload.shape[0]:
            refuse(f"--model {workload.name} has no tokenizer that can read the text")
    passages = torch.tensor(tokens).unfold(0, workload.shape[0], 1)
    generator = torch.Generator().manual_seed(0)
    return passages[torch.randint(len(passages), (steps, batch_size), generator=generator)]


def draw(runs: dict[str, Run]) -> Figure:
    figure, (memory, curves) = panels(2)
    device, host = ([getattr(run, at) / 1e6 for run in runs.values()] for at in ("peak", "host"))
    bars = memory.barh([*runs], device, label="device")
    memory.barh([*runs], host, left=device, color="lightgray", label="host")
    memory.bar_label(bars, [size(run.peak) for run in runs.values()], padding=3)
    memory.set(title="Peak live tensors", xlabel="MB", xmargin=0.2)
    memory.invert_yaxis()
    memory.legend()
    plain, *_, full = runs.values()
    curves.plot(plain.losses, "o-", label="plain float32 Adam")
    curves.plot(full.losses, "x--", label="all four techniques")
    curves.set(title="Training loss", xlabel="step", ylabel="cross-entropy")
    curves.locator_params(axis="x", integer=True)
    curves.legend()
    return figure
