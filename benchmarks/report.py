"""The report of a two-loss, 12-layer GPT-2: its nodes, its size, and the time to write it.

The time is that of `gradlab report --html` as a process, over that of `python -c "import torch"`.
Exits 1 if a figure misses its target. Needs transformers.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from commands import median_seconds
from transformers import GPT2Config, GPT2LMHeadModel

import gradlab
from gradlab._trace import storage
from gradlab._views.diagram import build_step
from gradlab._views.folding import Fold, fold

NODES, MEGABYTES, RATIO = 40, 3, 5


def train(steps: int, path: Path) -> None:
    """GPT-2's depth at a small width: a trace holds no tensors, so width does not change it."""
    torch.manual_seed(0)
    sizes = {"n_layer": 12, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": 100}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters())
    with gradlab.watch(attribute=True) as trace:
        for _ in range(steps):
            tokens = torch.randint(100, (2, 16))
            optimizer.zero_grad()
            output = model(tokens, labels=tokens)
            language = output.loss
            z_loss = output.logits.logsumexp(-1).square().mean()
            (language + 0.01 * z_loss).backward()
            optimizer.step()
    trace.save(path)


def shown(item: Fold | int) -> int:
    return sum(map(shown, item.items)) if isinstance(item, Fold) and item.open else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace, page = Path(folder, "trace.json"), Path(folder, "report.html")
        train(args.steps, trace)
        commands = {
            "importing": ["-c", "import torch"],
            "writing": ["-m", "gradlab", "report", str(trace), "--html", str(page)],
        }
        importing, writing = median_seconds(commands, args.repeats).values()
        megabytes, record = page.stat().st_size / 1e6, storage.load(trace)
    picture = build_step(record, 0)
    nodes = shown(fold(record, picture))
    ratio = writing / importing
    print(f"opens at {nodes} of {len(picture.vertices)} nodes (target: at most {NODES})")
    print(f"{megabytes:.2f} MB (target: under {MEGABYTES})")
    print(f"written in {writing:.2f} s; torch imports in {importing:.2f} s")
    print(f"ratio {ratio:.2f} (target: under {RATIO})")
    return int(nodes > NODES or megabytes >= MEGABYTES or ratio >= RATIO)


if __name__ == "__main__":
    sys.exit(main())
