"""duplicate-data among a loader's workers. tests/stack/test_ddp_rules.py has the ranks."""

import contextlib
import multiprocessing
import pickle
import random

import pytest
import torch
from harness import broken, healthy, mlp, sgd, update
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import gradlab

RULE = "duplicate-data"
pytestmark = pytest.mark.skipif(
    multiprocessing.get_all_start_methods()[0] != "fork",
    reason="other workers take seconds to start",
)


class Drawn(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return {"x": torch.tensor([self.draw() for _ in range(4)])}


class Stream(IterableDataset):
    def __init__(self, sharded):
        self.rows, self.sharded = torch.randn(32, 4), sharded

    def __iter__(self):
        worker = get_worker_info()
        rows = self.rows[worker.id :: worker.num_workers] if self.sharded else self.rows
        return ({"x": row} for row in rows)


def train(loader):
    optimizer = sgd(model := mlp())
    for batch in loader:
        update(optimizer, model(batch["x"]).square().mean())


@broken(RULE, says="the 2 workers")
def test_a_generator_in_the_dataset():
    train(DataLoader(Drawn(random.Random(0).random), 4, num_workers=2))  # blame


@broken(RULE, says="its first 6 batches hold only 3 different ones")
def test_a_stream_that_is_not_split():
    train(DataLoader(Stream(sharded=False), 4, num_workers=2))  # blame


@healthy
def test_generators_that_torch_reseeds_a_split_stream_and_constant_data():
    for dataset in (Drawn(random.random), Stream(sharded=True), Drawn(lambda: 1.0)):
        train(DataLoader(dataset, 4, num_workers=2))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_watching_a_loader_changes_no_order_no_random_number_and_no_pickle(options):
    def run(context):
        torch.manual_seed(0)
        with context:
            loader = DataLoader([*range(24)], 4, shuffle=True, **options)
            saved, seen = pickle.dumps(loader), [next(iter(loader)).tolist()]
            seen += [batch.tolist() for _ in range(2) for batch in loader]
        return seen, saved, [*vars(loader)], torch.rand(1).item()

    assert run(gradlab.watch()) == run(contextlib.nullcontext())
