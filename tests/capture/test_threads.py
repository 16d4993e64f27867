"""Threads that train, load or run forward passes are each watched, and kept apart."""

import io
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradlab
from gradlab._diagnosis.diagnose import diagnose


def in_threads(*tasks):
    """Run them at once in new threads, as `nn.DataParallel` runs its replicas."""
    results = {}
    threads = [
        threading.Thread(target=lambda n=n, task=task: results.update({n: task()}))
        for n, task in enumerate(tasks)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[n] for n in range(len(tasks))]


def not_checked(trace):
    assert trace._record.failure is None
    return {item.rule: item.reason for item in diagnose(trace._record).not_checked}


def line_of(finding):
    with open(finding.file) as file:
        return file.readlines()[finding.line - 1]


def trial(seed, turns, steps=30, clears=True, norms=None):
    """`turns` makes the threads alternate inside each step, which is the worst interleaving."""
    generator = torch.Generator().manual_seed(seed)
    weight = nn.Parameter(torch.randn(4, seed + 1, generator=generator))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for _ in range(steps):
        x = torch.randn(8, 4, generator=generator)
        if clears:
            optimizer.zero_grad()
        turns.wait()
        loss = (x @ weight - 1).square().mean()
        loss.backward()
        if norms is not None:
            norms.append(weight.grad.norm().item())
        turns.wait()
        nn.utils.clip_grad_norm_([weight], 10.0)
        optimizer.step()
        turns.wait()
    return weight


def test_trials_at_once_are_clean_counted_apart_and_true_at_every_kept_step():
    turns, norms = threading.Barrier(3, timeout=60), [[], [], []]
    with gradlab.watch() as trace:
        in_threads(*(lambda n=n: trial(n, turns, 120, norms=norms[n]) for n in range(3)))
    assert trace.steps == 120 and not trace.findings() and not not_checked(trace)
    seeds = {info.name: info.shape[1] - 1 for info in trace._record.params.values()}
    assert sorted(seeds.values()) == [0, 1, 2]
    rows = [row for row in trace.history() if row["norm"] is not None]
    assert 3 * 40 < len(rows) < 3 * 120
    for row in rows:
        step, name = row["step"], row["parameter"]
        assert row["norm"] == pytest.approx(norms[seeds[name]][step], rel=1e-5)
        assert trace.grads(3, step)[name].norm == row["norm"]
        assert trace.grads(2, step)[name] is None


def test_a_fault_in_one_trial_is_pinned_on_that_trial_alone():
    turns = threading.Barrier(2, timeout=60)
    with gradlab.watch() as trace:
        in_threads(lambda: trial(0, turns), lambda: trial(1, turns, clears=False))
    (finding,) = trace.findings()
    shapes = {info.name: info.shape for info in trace._record.params.values()}
    assert finding.rule == "stale-gradient"
    assert [shapes[name] for name in finding.parameters] == [(4, 2)]


def test_a_fault_that_every_trial_has_is_told_once():
    turns = threading.Barrier(2, timeout=60)
    with gradlab.watch() as trace:
        in_threads(*(lambda n=n: trial(n, turns, clears=False) for n in range(2)))
    (finding,) = trace.findings()
    assert (finding.rule, len(finding.parameters)) == ("stale-gradient", 2)


class Leaky(nn.Module):
    def __init__(self, leaks=lambda: True):
        super().__init__()
        self.encoder, self.head, self.leaks = nn.Linear(4, 4), nn.Linear(4, 1), leaks

    def forward(self, x):
        code = self.encoder(x)
        size = code.square().mean()
        return (self.head(code) - 1).square().mean() + (size.item() if self.leaks() else size)


def train_on(net, forward, steps=6):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for net.step in range(steps):
        optimizer.zero_grad()
        sum(forward([torch.randn(3, 4), torch.randn(3, 4)])).backward()
        optimizer.step()


@pytest.mark.parametrize("runner", ["new threads", "pool", "older pool"])
def test_a_cut_in_forward_passes_on_other_threads_is_found(runner):
    net = Leaky()
    with ThreadPoolExecutor(2) as pool:
        if runner == "older pool":
            list(pool.map(threading.Barrier(2).wait, [60, 60]))

        def forward(parts):
            if runner == "new threads":
                return in_threads(*(lambda x=x: net(x) for x in parts))
            return pool.map(net, parts)

        with gradlab.watch() as trace:
            train_on(net, forward)
        assert pool.submit(torch._C._len_torch_function_stack).result() == 0
    (finding,) = trace.findings()
    assert finding.rule == "graph-cut" and "size.item()" in line_of(finding)
    assert "graph-cut" not in not_checked(trace)


def test_a_forward_pass_on_a_thread_that_is_older_than_the_watch_is_said_to_be_unseen():
    net, tasks, results = Leaky(), queue.Queue(), queue.Queue()
    worker = threading.Thread(target=lambda: [results.put(net(x)) for x in iter(tasks.get, None)])
    worker.start()
    with gradlab.watch() as trace:
        train_on(net, lambda parts: [tasks.put(x) or results.get() for x in parts])
    tasks.put(None)
    worker.join()
    assert "part of a forward pass" in not_checked(trace)["graph-cut"]


def test_an_idle_older_thread_and_logging_as_tracing_resumes_leave_everything_checked():
    """As in a notebook. The loss that is logged after step 59 was made in a steady step."""
    model, over = nn.Linear(4, 1), threading.Event()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    threading.Thread(target=over.wait, daemon=True).start()
    with gradlab.watch() as trace:
        for _ in range(64):
            optimizer.zero_grad()
            loss = (model(torch.randn(8, 4)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
    over.set()
    assert not not_checked(trace)


def test_threads_that_take_turns_on_one_model_are_one_loop():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(clears):
        if clears:
            optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 1).square().mean().backward()
        optimizer.step()

    with gradlab.watch() as trace, ThreadPoolExecutor(1) as odd, ThreadPoolExecutor(1) as even:
        for number in range(10):
            (odd if number % 2 else even).submit(step, number != 7).result()
    assert trace.steps == 10 and not not_checked(trace)
    assert [(f.rule, f.step) for f in trace.findings()] == [("stale-gradient", 7)]


def test_threads_that_race_on_one_model_draw_no_finding_and_are_said_to_be_unchecked():
    weight, turns = nn.Parameter(torch.ones(4)), threading.Barrier(2, timeout=60)

    def race():
        optimizer = torch.optim.SGD([weight], lr=0.01)
        for _ in range(8):
            optimizer.zero_grad(set_to_none=False)
            turns.wait()
            (weight * torch.randn(4)).sum().backward()
            turns.wait()
            optimizer.step()
            turns.wait()

    with gradlab.watch() as trace:
        in_threads(race, race)
    assert not trace.findings()
    assert "one training loop at once" in not_checked(trace)["double-optimized"]


def test_a_thread_that_loads_and_evaluates_changes_nothing_for_the_one_that_trains():
    torch.save(torch.randn(8, 4), file := io.BytesIO())
    net, shards = Leaky(), queue.Queue(1)

    def feed():
        with torch.no_grad():
            for _ in range(12):
                shards.put(torch.load(io.BytesIO(file.getvalue())) * 2)

    with gradlab.watch() as trace:
        threading.Thread(target=feed, daemon=True).start()
        train_on(net, lambda parts: [net(shards.get()) for _ in parts])
    assert [finding.rule for finding in trace.findings()] == ["graph-cut"]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_thread_that_outlives_the_watch_gets_the_same_numbers_and_leaves_no_patch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    forward, over, results = nn.TransformerEncoder.forward, threading.Event(), []

    def evaluate():
        over.wait()
        with torch.no_grad():
            results.append(encoder(x, src_key_padding_mask=padding))

    with gradlab.watch():
        late = threading.Thread(target=evaluate)
        late.start()
        while "run" in vars(late):  # until it has joined the watch
            late.join(0.01)
    over.set()
    late.join()
    evaluate()
    assert torch.equal(*results)
    assert nn.TransformerEncoder.forward is forward


def test_parts_that_threads_trained_earlier_can_be_trained_together():
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - 1).square().mean().backward()
            optimizer.step()

    with gradlab.watch() as trace:
        train(head)
        in_threads(lambda: train(body))
        train(nn.Sequential(body, head))
    assert not trace.findings() and not not_checked(trace).keys() - {
        "loss-conflict",
        "loss-dominated",
    }


def test_a_reason_that_holds_for_one_loop_says_so():
    probe = nn.Linear(4, 1)
    with gradlab.watch() as trace:
        trial(0, threading.Barrier(1))
        in_threads(lambda: probe(torch.ones(4)).backward())
    assert not_checked(trace)["double-optimized"] == "no optimizer stepped (in 1 of 2 loops)"


def test_watches_in_two_threads_may_end_in_any_order():
    before = torch.optim.Optimizer.zero_grad, threading.Thread.start, torch.load.__code__
    began, may_begin, ended = threading.Event(), threading.Event(), threading.Event()

    def first():
        with gradlab.watch() as trace:
            may_begin.set()
            began.wait(60)
            trial(0, threading.Barrier(1), steps=6, clears=False)
        ended.set()
        return trace

    def second():
        may_begin.wait(60)
        with gradlab.watch() as trace:
            began.set()
            ended.wait(60)
            trial(1, threading.Barrier(1), steps=6)
        return trace

    one, other = in_threads(first, second)
    assert [finding.rule for finding in one.findings()] == ["stale-gradient"]
    assert not other.findings()
    assert [row["event"] for row in other.timeline()] == [
        "zero_grad",
        "backward",
        "clip",
        "step",
    ] * 6
    assert (torch.optim.Optimizer.zero_grad, threading.Thread.start, torch.load.__code__) == before
