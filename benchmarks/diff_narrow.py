"""Trains a narrow stock model, for diff.py: diff_narrow.py VARIANT STEPS.

Its time goes to the host, as it does on a fast GPU, so it shows sketching at its most costly.
"""

import sys

import diff_usage
import torch
from transformers import LlamaConfig, LlamaForCausalLM

variant, steps = sys.argv[1], int(sys.argv[2])
diff_usage.log_at_exit()
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=4, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
parts = 2 if variant == "accumulation" else 1
for _ in range(steps):
    optimizer.zero_grad()
    for tokens in torch.randint(256, (8, 32)).chunk(parts):
        (model(tokens, labels=tokens, use_cache=False).loss / parts).backward()
    optimizer.step()
