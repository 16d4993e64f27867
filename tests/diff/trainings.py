"""Random trainings: a network, how it is trained, a rewrite of that, and a fault to plant."""

import copy
import random
from dataclasses import dataclass, replace

import networks
import torch
import torch.distributed as dist
from in_process import record_of
from torch import nn
from torch.nn.functional import cross_entropy

from gradlab._trace import storage

STEPS = 3
REWRITES = ("accumulation", "checkpoint", "reentrant", "shuffled", "two losses", "fused")
FAULTS = ("forward", "backward", "last gradient", "last update", "buffer", "average")


@dataclass(frozen=True)
class Training:
    seed: int
    dtype: str  # bfloat16 is autocast's
    dropout: float
    closure: bool
    gain: float  # on one layer's branch, whose gradients are as small
    adam: bool
    rewrite: str | None = None
    fault: str | None = None
    size: float = 0.0

    @classmethod
    def drawn(cls, seed):
        chance = random.Random(f"training {seed}")
        dtype, dropout = chance.choice(["float32", "bfloat16"]), chance.choice([0, 0.1])
        gain = chance.choice([1, 1e-4, 1e-7])
        return cls(seed, dtype, dropout, chance.random() < 0.4, gain, chance.random() < 0.6)

    def __call__(self):
        """Trains, and returns the tensor that each kind of fault would show in."""
        model = networks.Network(self.seed, self.dropout)
        layer = model.layers[self.seed % len(model.layers)]
        layer.residual, layer.gain = layer.residual or self.gain < 1, self.gain
        model.register_buffer("mean_logits", torch.zeros(networks.CLASSES))
        model.to(torch.float64 if self.dtype == "float64" else torch.float32)
        average, wrapped = copy.deepcopy(model.head).requires_grad_(False), model
        if self.rewrite == "two ranks":
            wrapped = nn.parallel.DistributedDataParallel(model)
            assert dist.get_world_size() == 2 and wrapped.module is model
        kind, rate = (torch.optim.AdamW, 0.003) if self.adam else (torch.optim.SGD, 0.1)
        optimizer = kind(model.parameters(), rate, fused=self.rewrite == "fused" or None)
        shown, off = {}, {fault: self.size * (self.fault == fault) for fault in FAULTS}
        for step in range(STEPS):
            is_last, before = step == STEPS - 1, model.head.weight.detach().clone()
            if self.fault in ("forward", "backward"):
                layer.fault = self.fault, self.size
            if self.fault == "last gradient" and is_last:
                layer.fault = "backward", self.size
            optimizer.param_groups[0]["lr"] = rate * (1 + is_last * off["last update"])
            logits = []

            def closure(step=step, logits=logits):
                optimizer.zero_grad()
                logits += self._passes(wrapped, *networks.batch(self.seed + step))

            optimizer.step(closure if self.closure else closure())
            mean = torch.cat(logits).to(before.dtype).mean(0)
            if self.rewrite == "two ranks":
                dist.all_reduce(mean)
                mean /= 2
            with torch.no_grad():
                model.mean_logits.lerp_(mean, 0.5 * (1 + off["buffer"]))
                average.weight.lerp_(model.head.weight, 0.5 * (1 + off["average"]))
            shown["last gradient"] = layer.linear.weight.grad.clone()
            shown.setdefault("forward", shown.setdefault("backward", shown["last gradient"]))
            shown["last update"] = model.head.weight.detach().double() - before
        return shown | {"buffer": model.mean_logits, "average": average.weight}

    def _passes(self, model, x, y):
        x, ranks = x.double() if self.dtype == "float64" else x, 1
        if self.rewrite == "shuffled":
            x, y = x.roll(5, 0), y.roll(5)
        if self.rewrite == "two ranks":
            x, y, ranks = x[dist.get_rank() :: 2], y[dist.get_rank() :: 2], 2
        sizes = [3, 5, 8] if self.rewrite == "accumulation" else [len(x)]
        for inputs, labels in zip(x.split(sizes), y.split(sizes), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == "bfloat16"):
                logits = model(inputs, self.rewrite).to(x.dtype)
            loss = cross_entropy(logits, labels, reduction="sum") * ranks / networks.ROWS
            if self.rewrite == "two losses":
                (0.3 * loss).backward(retain_graph=True)
                loss = 0.7 * loss
            loss.backward()
            yield logits.detach()

    def with_fault(self, fault, times):
        """With a fault that is `times` as large as the true rounding error, where it shows.

        Both are measured against a run in float64, with plain torch.
        """
        exact = replace(self, dtype="float64")
        truth, probe = exact()[fault], replace(exact, fault=fault, size=1e-6)()[fault]
        error, effect = (
            torch.dist(other.double(), truth).item() for other in (self()[fault], probe)
        )
        return replace(self, fault=fault, size=times * error / effect * 1e-6)


def join(rank, file):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=file.as_uri(), rank=rank, world_size=2)


def as_a_rank(training, variant):
    return storage.dumps(record_of(training, None, variant))
