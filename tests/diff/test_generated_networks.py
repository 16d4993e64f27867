"""On random trainings a rewrite passes, and a fault of three times the true rounding error fails.

GRADLAB_DIFF_SEEDS=200 tries more of them.
"""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pytest
import trainings
from in_process import diff, run
from trainings import FAULTS, REWRITES, Training

from gradlab._comparison.investigate import investigate
from gradlab._comparison.runs import Run
from gradlab._trace import storage
from gradlab._views.diff import Diff, diff_text

SEEDS = range(int(os.environ.get("GRADLAB_DIFF_SEEDS", 12)))
STAGES = {
    "forward": "forward",
    "backward": "backward",
    "last gradient": "backward",
    "last update": "update",
    "buffer": "state",
    "average": "state",
}


def assert_found(found, fault):
    text, parting = diff_text(found).plain, found.result.parting
    assert found.result.verdict in ("different", "scaled"), text
    assert parting.stage == STAGES[fault], text
    assert parting.step == trainings.STEPS - 1 or "last" not in fault, text


def test_the_default_seeds_draw_every_kind_of_training():
    drawn = [Training.drawn(seed) for seed in range(12)]
    for option, kinds in {"dtype": 2, "dropout": 2, "closure": 2, "gain": 3, "adam": 2}.items():
        assert len({getattr(training, option) for training in drawn}) == kinds


@pytest.mark.parametrize("seed", SEEDS)
def test_an_equivalent_rewrite_passes(seed):
    old = Training.drawn(seed)
    new = replace(old, rewrite=REWRITES[seed % len(REWRITES)])
    found = diff(replace(old, dtype="float32") if seed % 5 == 0 else old, new, None)
    assert found.result.verdict in ("identical", "rounding"), diff_text(found).plain


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fault_of_three_times_the_true_rounding_error_is_found(seed):
    old, fault = Training.drawn(seed), FAULTS[seed % len(FAULTS)]
    rewrite = random.Random(seed).choice([None, *REWRITES])
    found = diff(old, replace(old.with_fault(fault, 3), rewrite=rewrite), None)
    assert_found(found, fault)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_fault_of_one_percent_is_found_at_its_line(seed):
    old, fault = replace(Training.drawn(seed), gain=1), ("forward", "backward")[seed % 2]
    rewrite = random.Random(seed).choice([None, "accumulation", "checkpoint", "shuffled"])
    found = diff(old, replace(old, rewrite=rewrite, fault=fault, size=0.01), 1)
    assert_found(found, fault)
    layers = len(trainings.networks.Network(seed).layers)
    assert found.result.parting.module == f"model.layers.{seed % layers}"
    assert found.site.code.startswith({"forward": "hidden *", "backward": "Bent.apply"}[fault])


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """Runs a training in two processes, which last for all the tests."""
    file = tmp_path_factory.mktemp("ranks") / "store"
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        pool = partial(ProcessPoolExecutor, 1, get_context("spawn"), trainings.join)
        ranks = [stack.enter_context(pool((rank, file))) for rank in range(2)]

        def run_there(training, variant=None):
            futures = [rank.submit(trainings.as_a_rank, training, variant) for rank in ranks]
            records = [storage.loads(future.result(120).encode(), "rank") for future in futures]
            assert [(record.rank, record.world_size) for record in records] == [(0, 2), (1, 2)]
            assert any(info.wrapped for info in records[0].params.values())
            return Run(records)

        yield run_there


@pytest.mark.ranks
@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_holds_on_two_ranks(seed, on_two_ranks):
    def against(new):
        a, b = partial(run, old, None), partial(on_two_ranks, replace(new, rewrite="two ranks"))
        return Diff(investigate(a(), b(), a, b), Path(__file__).parent)

    old, fault = Training.drawn(seed), FAULTS[seed % len(FAULTS)]
    assert (found := against(old)).result.verdict == "rounding", diff_text(found).plain
    assert_found(against(old.with_fault(fault, 3)), fault)
