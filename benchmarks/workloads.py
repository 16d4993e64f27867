"""The models that the benchmarks train, and the interleaved timing that they share."""

import multiprocessing
import os
import random
import resource
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from gradlab._cases.networks import Net
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


@dataclass
class Workload:
    model: nn.Module
    forward: Callable[[], Tensor]  # the model's output on a fixed batch
    loss: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-6)

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.loss(self.forward()).backward()
        self.optimizer.step()


def classifier(model: nn.Module, x: Tensor) -> Workload:
    labels = torch.randint(10, (len(x),))
    return Workload(model, lambda: model(x), lambda output: cross_entropy(output, labels))


def cnn() -> Workload:
    return classifier(Net(), torch.randn(32, 1, 28, 28))


def mlp() -> Workload:
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return classifier(nn.Sequential(*layers), torch.randn(32, 32))


def transformer() -> Workload:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), torch.randn(8, 64, 256)
    return Workload(model, lambda: model(x), lambda output: (output - x).square().mean())


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    return Workload(
        model,
        lambda: model(tokens, use_cache=False).logits,
        lambda logits: cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten()),
    )


Step = Callable[[], object]
Setup = Callable[[ExitStack], Step]  # builds a variant, whose contexts last as long as the stack


def _serve(setup: Setup, warm_up: int, pipe: Connection) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.set_default_device(accelerator)
    clock = time.perf_counter if accelerator else time.process_time
    with ExitStack() as stack:
        step, count = setup(stack), warm_up
        while count:
            start = clock()
            for _ in range(count):
                step()
            if accelerator:
                torch.accelerator.synchronize()
            pipe.send((clock() - start) / count)
            count = pipe.recv()
        pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


@dataclass
class Result:
    seconds: float  # the median for a step
    ratio: float  # to the first variant: the median over rounds
    peak_memory: int  # resident, in the platform's unit
    times: list[float]  # for a step, in each round


def compare(variants: dict[str, tuple[Setup, int]], rounds: int, steps: int) -> dict[str, Result]:
    """Time the variants in turn, `steps` at a time, after each one's number of warm-up steps.

    Each has a process of its own, since every tool hooks torch globally. Only one runs at a time.
    """
    # glibc otherwise returns and refetches pages at a rate that differs from process to process.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**33), MALLOC_MMAP_THRESHOLD_=str(2**25))
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for name, (setup, warm_up) in variants.items():
        pipes[name], other_end = context.Pipe()
        workers.append(context.Process(target=_serve, args=(setup, warm_up, other_end)))
        workers[-1].start()
        other_end.close()
    for pipe in pipes.values():
        pipe.recv()
    times: dict[str, list[float]] = {name: [] for name in variants}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(pipes), len(pipes)):
            pipes[name].send(steps)
            times[name].append(pipes[name].recv())
    base, results = next(iter(times.values())), {}
    for name, pipe in pipes.items():
        pipe.send(0)
        ratio = statistics.median(a / b for a, b in zip(times[name], base, strict=True))
        results[name] = Result(statistics.median(times[name]), ratio, pipe.recv(), times[name])
    for worker in workers:
        worker.join()
    return results
