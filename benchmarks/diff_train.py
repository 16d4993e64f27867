"""Fine-tunes distilgpt2 in several ways, for diff.py: diff_train.py VARIANT STEPS."""

import sys

import diff_usage
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

variant, steps = sys.argv[1], int(sys.argv[2])
ROWS, LENGTH = 4, 128
diff_usage.log_at_exit()
torch.manual_seed(0)
no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
vocabulary, rank, ranks = model.config.vocab_size, 0, 1
if variant == "accumulation":
    model.gradient_checkpointing_enable({"use_reentrant": False})
if variant == "two-ranks":
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    assert ranks == 2
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
parts = 2 if variant in ("accumulation", "mean-of-means") else 1

for _ in range(steps):
    tokens = torch.randint(vocabulary, (ROWS, LENGTH))
    padding = torch.arange(LENGTH) >= torch.linspace(16, LENGTH - 1, ROWS)[:, None]
    labels = tokens.roll(-1, 1).masked_fill(padding, -100)
    optimizer.zero_grad()
    for rows in torch.arange(ROWS).chunk(ranks)[rank].chunk(parts):
        logits = model(tokens[rows], use_cache=False).logits.flatten(0, 1)
        if variant == "mean-of-means":
            loss = cross_entropy(logits, labels[rows].flatten()) / parts
        else:
            total = cross_entropy(logits, labels[rows].flatten(), reduction="sum")
            loss = total * ranks / (~padding).sum()
        loss.backward()
    optimizer.step()
if ranks > 1:
    dist.destroy_process_group()
