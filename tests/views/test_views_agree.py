"""Over generated runs, the terminal, the JSON, the HTML and the reopened trace say the same.

Run as a script, this file is one of the two ranks that train those runs under DDP.
"""

import html
import json
import os
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradlab
from gradlab._check.report import report, report_ranks
from gradlab._check.request import Request
from gradlab._cli.main import main
from gradlab._launch.job import results
from gradlab._launch.messages import AT_LIMIT, Ending, Outcome
from gradlab._launch.program import find
from gradlab._launch.task import Task
from gradlab._rules.catalogue import RULES
from gradlab._trace import storage
from gradlab.testing import assert_no_findings

SEEDS = range(15)
FAULTS = {"item": "graph-cut", "stale": "stale-gradient", "nan": "non-finite", "none": None}
RAISED = Ending("failed", "the script raised ValueError", 1, "ValueError: <bad> batch\n", "a.py:3")
WAITING = Ending("stopped", where="a.py:7")
ENDINGS = {
    "finished": Ending(),
    "limit": AT_LIMIT,
    "raised": RAISED,
    "signal": Ending.by_signal(2),
    "killed": Ending.by_status(-9),
}


class Plan(NamedTuple):
    faults: list[str]  # one for each rank
    frozen: bool
    steps: int
    ending: str
    victim: int

    @classmethod
    def of(cls, seed, ranks):
        rng = random.Random(seed)
        # A NaN would spread to the other rank.
        faults = rng.choices([fault for fault in FAULTS if fault != "nan" or ranks == 1], k=ranks)
        endings = [ending for ending in ENDINGS if ending != "killed" or ranks > 1]
        ending = endings[seed % len(endings)]
        return cls(faults, rng.random() < 0.3, rng.randint(6, 9), ending, rng.randrange(ranks))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.body(x))


def train(plan, rank=0, wrap=lambda net: net):
    torch.manual_seed(0)
    net, fault = Net(), plan.faults[rank]
    net.body.requires_grad_(not plan.frozen)
    model = wrap(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradlab.watch(net=model) as trace:
        for step in range(plan.steps):
            if fault != "stale":
                optimizer.zero_grad()
            output = model(torch.randn(8, 4) + rank)
            fit = (output * (torch.nan if fault == "nan" and step == 3 else 1)).square().mean()
            size = output.abs().mean()
            loss = fit + (size.item() if fault == "item" else size)
            loss.backward()
            optimizer.step()
    return trace, type(model).__name__


class Said(NamedTuple):
    findings: list[tuple]  # severity, rule, line, ranks
    routes: set[tuple]  # module, loss, status
    ending: str


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def in_terminal(text):
    findings = [
        (severity, rule, int(line), numbers("".join(re.findall(r"= on: (.*)", rest))))
        for severity, rule, line, rest in re.findall(
            r"^(\w+)\[([\w-]+)\]: .*?--> \S+:(\d+):\d+(.*?)= more:", text, re.M | re.S
        )
    ]
    losses, *rows = re.search(r"^routes: .*\n((?:.+\n)+)", text, re.M)[1].splitlines()
    cells = [re.split(r"\s{2,}", row.strip()) for row in rows if row.startswith("  net")]
    routes = {
        (module, loss, cell.split()[0])
        for module, *own in cells
        for loss, cell in zip(losses.split(), own, strict=True)
    }
    stopped = re.findall(r"^  stopped (.*(?:\n {15}.*)*)", text, re.M)
    return Said(findings, routes, " ".join("".join(stopped).split()))


def in_json(content):
    findings = [
        (f["severity"], f["rule"], f["line"], f.get("ranks", [])) for f in content["findings"]
    ]
    routes = {(cell["module"], cell["loss"], cell["status"]) for cell in content["routes"]}
    return Said(findings, routes, content["stopped"] or "")


def in_html(page):
    page = re.sub(r"</?(code|wbr|button)[^>]*>", "", page.partition("<script")[0])
    findings = [
        (severity, rule, int(line), numbers("".join(re.findall(r"On</dt><dd>(.*?)<", rest))))
        for severity, rule, line, rest in re.findall(
            r'">(\w+) · ([\w-]+)</span>.*?class="file">\S+?:(\d+)<(.*?)</article>', page, re.S
        )
    ]
    losses = re.findall(r'<th scope="col">([^<\s]+)', page.partition('id="sight"')[0])[1:]
    routes = {
        (module, loss, status)
        for module, row in re.findall(r'data-depth="0">\s*<th.*?>(.*?)</th>(.*?)</tr>', page, re.S)
        for loss, status in zip(losses, re.findall(r"<b>(\w+)", row), strict=True)
    }
    return Said(
        findings, routes, html.unescape("".join(re.findall(r"Stopped:</b> (.*)</p>", page)))
    )


def request(folder):
    files = {name: folder / f"live.{name}" for name in ("json", "save", "html")}
    options = {"why": [], "steps": None, "deep": (0, 0), "attribute": False, "strict": False}
    return Request(tuple(RULES), "run", (), folder, **files, **options)


def agreed(folder, capsys):
    """What every view says of the run that was just reported."""
    live, saved, again = capsys.readouterr().err, folder / "live.save", folder / "again.html"
    trace = gradlab.load(saved)
    trace.save(folder / "resaved.json")
    assert (folder / "resaved.json").read_bytes() == saved.read_bytes()
    status = main(["report", str(saved), "--html", str(again)])
    reopened = capsys.readouterr().out
    said = in_json(json.loads((folder / "live.json").read_text()))
    assert in_terminal(live) == in_terminal(reopened) == said
    assert live.partition("routes: ")[2].strip() in reopened
    for page in (folder / "live.html", again):
        assert in_html(page.read_text("utf-8")) == said
    assert [(f.severity, f.rule, f.line) for f in trace.findings()] == [
        f[:3] for f in said.findings
    ]
    assert {(r["module"], r["loss"], r["status"]) for r in trace.routes()} == said.routes
    assert status == any(finding[0] != "note" for finding in said.findings)
    if "raised" in said.ending:
        assert "ValueError: <bad> batch" in reopened
        assert "ValueError: &lt;bad&gt; batch" in again.read_text("utf-8")
    return said


def assert_as_planned(said, plan, traced):
    expected = {}
    for rank in traced:
        if rule := FAULTS[plan.faults[rank]]:
            expected.setdefault(rule, []).extend([rank] * (len(plan.faults) > 1))
    assert {f[1]: f[3] for f in said.findings if f[0] != "note"} == expected
    shown = next(iter(said.findings[0][3] if said.findings else ()), traced[0])
    trained = {
        (loss.removesuffix(".item()"), status)
        for module, loss, status in said.routes
        if module != "net.body"
    }
    size = "cut" if plan.faults[shown] == "item" else "reached"
    assert trained == {("fit", "reached"), ("size", size)}
    assert (("net.body", "fit", "frozen") in said.routes) == plan.frozen
    assert ENDINGS[plan.ending].detail in said.ending
    assert bool(said.ending) == (plan.ending != "finished")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_on_one_rank(seed, tmp_path, capsys):
    plan = Plan.of(seed, 1)
    record = train(plan)[0]._record
    record.stopped_early = plan.ending != "finished"
    report(request(tmp_path), record, ENDINGS[plan.ending])
    assert_as_planned(agreed(tmp_path, capsys), plan, [0])


@pytest.fixture(scope="module")
def ddp_traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    results(Task(find([__file__, str(folder)])), 2)
    return folder


@pytest.mark.ranks
@pytest.mark.parametrize("seed", SEEDS)
def test_on_two_ranks(seed, ddp_traces, tmp_path, capsys):
    plan, outcomes = Plan.of(seed, 2), []
    ending, fails = ENDINGS[plan.ending], plan.ending in ("raised", "killed")
    for rank in range(2):
        lost = plan.ending == "killed" and rank == plan.victim
        trace = None if lost else (ddp_traces / f"{seed}-{rank}.json").read_bytes()
        own = WAITING if fails and rank != plan.victim else ending
        outcomes.append(Outcome(rank, own, str(tmp_path), trace))
    report_ranks(request(tmp_path), outcomes, 2, ending if plan.ending == "signal" else None)
    said = agreed(tmp_path, capsys)
    assert_as_planned(said, plan, [o.rank for o in outcomes if o.result])
    header = (tmp_path / "again.html").read_text("utf-8").partition("</header>")[0]
    assert (f"on rank {plan.victim}, the script" in header) == fails
    assert (f"rank {1 - plan.victim} at a.py:7" in header) == fails


def two_outcomes(*faults):
    records = [train(Plan([fault], False, 6, "finished", 0))[0]._record for fault in faults]
    for rank, record in enumerate(records):
        record.rank, record.world_size = rank, 2
    return [Outcome(r.rank, Ending(), "", storage.dumps(r).encode()) for r in records]


def test_an_assertion_on_a_loaded_job_names_every_rank(tmp_path):
    report_ranks(request(tmp_path), two_outcomes("item", "stale"), 2, None)
    with pytest.raises(AssertionError, match=r"(?s)2 gradient faults.*on: rank 0.*on: rank 1"):
        assert_no_findings(gradlab.load(tmp_path / "live.save"))


def test_a_trace_of_one_rank_says_that_there_were_more(tmp_path, capsys, monkeypatch):
    outcomes = two_outcomes("none", "none")
    monkeypatch.setattr(storage, "MAX_BYTES", len(outcomes[0].result) + 100)
    assert report_ranks(request(tmp_path), outcomes, 2, None) == 2
    assert "holds only rank 0's trace" in " ".join(capsys.readouterr().err.split())
    main(["report", "live.save"])
    assert "but the trace holds only rank 0 of 2 ranks" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "damage",
    [
        {"processes": 2**40},
        {"lead": 2},
        {"culprits": [-1]},
        {"ended": "well"},
        {"records": {"1": {"events": [{"event": "step", "site": 5}]}}},
    ],
)
def test_a_damaged_job_is_refused(damage, tmp_path):
    content = {"format": "gradlab-trace", "version": 2, "trace": {}, "job": {"processes": 2}}
    (tmp_path / "sound.json").write_text(json.dumps(content))
    assert gradlab.load("sound.json").steps == 0
    content["job"] |= damage
    (tmp_path / "damaged.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="is damaged"):
        gradlab.load("damaged.json")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for number in SEEDS:
        watched, wrapper = train(
            Plan.of(number, 2), dist.get_rank(), nn.parallel.DistributedDataParallel
        )
        assert (dist.get_world_size(), wrapper) == (2, "DistributedDataParallel")
        watched.save(Path(sys.argv[1], f"{number}-{dist.get_rank()}.json"))
    dist.barrier()
    os._exit(0)  # gloo can abort at interpreter shutdown
