"""Turns `--model` into something to train: a way to build it, its batches and its loss."""

import argparse
import copy
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from options import positive, refuse
from requirements import missing
from torch import Tensor, nn

# Known without a download. Everything else about them is transformers' GPT2Config default.
PRESETS: dict[str, dict[str, Any]] = {
    "gpt2-xl": {"n_layer": 48, "n_embd": 1600, "n_head": 25},
    "tiny-gpt2": {"n_layer": 4, "n_embd": 64, "n_head": 4, "n_positions": 32, "vocab_size": 128}
    | {"bos_token_id": 0, "eos_token_id": 0},
}
_LONGEST_DEFAULT = 1024


@dataclass
class Workload:
    name: str
    build: Callable[..., nn.Module]
    shape: tuple[int, ...]  # of one sample
    vocabulary: int | None = None  # samples are token ids below this, or else floats
    depth: int = 0  # of a stack of like layers, which `build(depth)` can make shallower

    def random_batch(self, count: int) -> Tensor:
        if self.vocabulary:
            return torch.randint(self.vocabulary, (count, *self.shape))
        return torch.randn(count, *self.shape)


def loss_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """A language model's own loss, or else the mean square of the output."""
    if _generates_text(model):
        return model(input_ids=inputs, labels=inputs, use_cache=False).loss
    output = model(inputs)
    first = output if isinstance(output, Tensor) else output[0]
    return first.float().square().mean()


def _generates_text(model: nn.Module) -> bool:
    return hasattr(model, "generate") and getattr(model, "main_input_name", "") == "input_ids"


def shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(positive(part) for part in text.split(","))
    except argparse.ArgumentTypeError:
        raise argparse.ArgumentTypeError(f"expected sizes like 3,224,224, not {text!r}") from None


def find(name: str, seq_len: int | None, input_shape: tuple[int, ...] | None = None) -> Workload:
    if ":" in name and not Path(name).exists():
        return _from_factory(name, seq_len, input_shape)
    if input_shape:
        refuse("--input-shape is for a module:factory; a language model takes --seq-len")
    return language_model(name, seq_len)


def language_model(name: str, seq_len: int | None, pretrained: bool = False) -> Workload:
    if problem := missing("transformers"):
        refuse(problem)
    import transformers as hf

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    try:
        if name in PRESETS and (not pretrained or name == "tiny-gpt2"):
            config, pretrained = hf.GPT2Config(**PRESETS[name]), False
        else:
            config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        refuse(
            f"--model {name} is not a transformers model on the Hub or on disk, nor"
            f" {' or '.join(PRESETS)}. transformers says: {first_line(error)}"
        )
    if type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        refuse(f"--model {name} is a {config.model_type}, which is not a causal language model")
    # Eager attention makes the same tensors on every device. Fused kernels make fewer.
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}

    def build(depth: int = 0) -> nn.Module:
        if not pretrained:
            sized = copy.deepcopy(config)
            if depth:
                sized.num_hidden_layers = depth
            return hf.AutoModelForCausalLM.from_config(sized, **options)
        try:
            return hf.AutoModelForCausalLM.from_pretrained(name, use_safetensors=True, **options)
        except OSError as error:
            refuse(f"cannot load the weights of --model {name}: {first_line(error)}")

    workload = _of_tokens(name, build, config, seq_len)
    if len(set(getattr(config, "layer_types", None) or ())) < 2:
        workload.depth = getattr(config, "num_hidden_layers", 0)
    return workload


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _of_tokens(name: str, build: Any, config: Any, seq_len: int | None) -> Workload:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    length = seq_len or min(limit or _LONGEST_DEFAULT, _LONGEST_DEFAULT)
    if length < 2 or length > (limit or length):
        refuse(
            f"--seq-len {length} does not suit {name}: use 2 to {limit or 'any number of'} tokens"
        )
    return Workload(name, build, (length,), text.vocab_size)


def _from_factory(name: str, seq_len: int | None, sample: tuple[int, ...] | None) -> Workload:
    from torch._subclasses.fake_tensor import FakeTensorMode

    module, _, function = name.rpartition(":")
    path = Path(module if module.endswith(".py") else ".")
    sys.path.append(str(path.parent.resolve()))  # the file's folder, or the current one
    try:
        build = getattr(importlib.import_module(path.stem or module), function)
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = build()
    except Exception as error:
        refuse(f"cannot build --model {name}: {first_line(error)}")
    if not isinstance(model, nn.Module):
        refuse(f"--model {name} returns a {type(model).__name__}, not a torch.nn.Module")
    if not any(p.requires_grad for p in model.parameters()):
        refuse(f"--model {name} has no parameters to train")
    if getattr(model, "main_input_name", "") == "input_ids":
        return _of_tokens(name, build, model.config, seq_len)
    first = next(m for m in model.modules() if [*m.parameters(recurse=False)])
    if isinstance(first, nn.Embedding) and (sample or seq_len):
        return Workload(name, build, sample or (seq_len,), first.num_embeddings)
    if sample or isinstance(first, nn.Linear):
        return Workload(name, build, sample or (first.in_features,))
    refuse(
        f"cannot tell what {name} takes: give one sample's shape, as in --input-shape 3,224,224,"
        " or --seq-len for tokens"
    )
