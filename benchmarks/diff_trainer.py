"""Trainer with LoRA on distilgpt2, for diff.py: diff_trainer.py VARIANT STEPS.

All that a variant does not change is at its default, dropout and clipping included.
"""

import os
import sys
from pydoc_data.topics import topics

import diff_usage
import torch
import transformers
from peft import LoraConfig, get_peft_model

variant, steps = sys.argv[1], int(sys.argv[2])
diff_usage.log_at_exit()
MODEL, BATCH = "distilbert/distilgpt2", 8


class HastyGelu(torch.autograd.Function):
    """Its backward pass is that of a sigmoid approximation, which is a few percent off."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.gelu(x, approximate="tanh")

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        gate = (1.702 * x).sigmoid()
        return grad * gate * (1 + 1.702 * x * (1 - gate))


class Activation(torch.nn.Module):
    def forward(self, x):
        return HastyGelu.apply(x)


class MeanOfMeans(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
if variant == "wrong-backward":
    model.transformer.h[3].mlp.act = Activation()
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
lines = [line.strip() for line in topics["types"].splitlines() if len(line.strip()) > 30]
ranks = int(os.environ.get("WORLD_SIZE", 1))
parts = 4 if variant in ("accumulation", "wrong-divisor") else 1
arguments = transformers.TrainingArguments(
    "resumed" if variant == "resume" else "first",
    max_steps=steps or 1,
    per_device_train_batch_size=BATCH // parts // ranks,
    gradient_accumulation_steps=parts,
    gradient_checkpointing=variant == "checkpointing",
    bf16=variant == "bf16",
    save_strategy="steps" if variant == "saving" else "no",
    save_steps=1,
    use_cpu=True,
    ddp_backend="gloo" if ranks > 1 else None,
    disable_tqdm=True,
)
trainer = (MeanOfMeans if variant == "wrong-divisor" else transformers.Trainer)(
    model,
    arguments,
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    [tokenizer(line) for line in lines[:256]],
)
trainer.train(resume_from_checkpoint="first/checkpoint-1" if variant == "resume" else None)
if variant == "two-ranks":
    assert torch.distributed.get_world_size() == 2
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
