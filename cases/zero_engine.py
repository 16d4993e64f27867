"""Starts DeepSpeed ZeRO-3 under Accelerate, on CPUs too, and reads its sharded weights."""

import logging
import os
import warnings

import options
import requirements
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch import Tensor, nn

if problem := requirements.missing("deepspeed"):
    options.refuse(problem)


def start(device: torch.device, images_a_rank: int) -> None:
    """After this, every `Accelerator()` in the process uses ZeRO-3."""
    # DeepSpeed calls deprecated collectives, and torch would say so dozens of times.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # read when deepspeed is imported
        import deepspeed.ops

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a two-minute C++ build
        PartialState(cpu=True)  # or Accelerate counts one process
    config = {
        "train_micro_batch_size_per_gpu": images_a_rank,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,  # shard even the smallest tensor
            "reduce_bucket_size": 2_000_000,  # the default reserves 2 GB for each engine
        },
    }
    Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)


def stage(engine: nn.Module) -> int:
    """The ZeRO stage really in use; 0 where Accelerate fell back to something else."""
    from deepspeed import DeepSpeedEngine

    return int(engine.zero_optimization_stage()) if isinstance(engine, DeepSpeedEngine) else 0


def share(model: nn.Module) -> float:
    """The fraction of the model's weights that this rank holds."""
    held = sum(getattr(p, "ds_tensor", p).numel() for p in model.parameters())
    return held / sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())


def weights(model: nn.Module) -> Tensor:
    """A flat copy of the whole weights. Every rank must call this: between uses they are empty."""
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters([*model.parameters()]):
        return torch.cat([p.detach().flatten() for p in model.parameters()]).double()
