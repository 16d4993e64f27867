import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab
from gradlab._diagnosis.diagnose import diagnose

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def saved(tmp_path):
    model, broken = nn.Linear(2, 1), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([*model.parameters(), broken], lr=0.1)
    with gradlab.watch(tensors=True) as trace:
        (model(torch.ones(2)) + broken.sqrt()).sum().backward()
        optimizer.step()
    trace.save(tmp_path / "trace.json")
    return trace, tmp_path / "trace.json"


def test_round_trip_is_whole_and_strict_json(saved):
    trace, path = saved
    json.loads(path.read_text(), parse_constant=pytest.fail)
    loaded = gradlab.load(path)
    assert loaded.grads() == trace.grads()
    assert loaded.grads()["broken"].sum == float("inf")
    assert loaded.grads()["model.weight"].tensor.tolist() == [[1, 1]]
    loaded.save(path.with_name("again.json"))
    assert path.with_name("again.json").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_trace_resaved_on_windows_opens(saved, encoding):
    trace, path = saved
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert gradlab.load(path).grads() == trace.grads()


def test_a_trace_resaved_as_utf_16_is_refused_with_the_cause(saved):
    _, path = saved
    path.write_text(path.read_text(), "utf-16")
    with pytest.raises(ValueError, match=r"not a gradlab trace in UTF-8.*save it as UTF-8"):
        gradlab.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1, 2]", "not a gradlab trace"),
        (lambda text: text.replace('"version":3', '"version":99'), "format 99.*upgrade"),
        (lambda text: text.replace('"steps":1', '"steps":[]'), "damaged.*steps"),
        (lambda text: text.replace('"moved":[', '"moved":[77,'), "77 of `params`"),
    ],
)
def test_a_bad_trace_gets_a_clear_error(saved, damage, message):
    _, path = saved
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=message):
        gradlab.load(path)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    trace, path = saved
    path.write_text("precious")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*trace\.json"):
        trace.save(path)
    assert path.read_text() == "precious"
    assert list(path.parent.iterdir()) == [path]


def test_format_1_still_opens():
    # Two SGD steps at lr 0.25 on (weight ** 2), from weight = 1.
    trace = gradlab.load(SAMPLES / "format-1.json")
    assert [trace.grads(3, step)["weight"].tensor.item() for step in range(2)] == [2, 1]
    assert trace.grads(1, 1) == {"weight": None}
    assert trace.moved(1) == {"weight": True}


def test_format_1_of_a_thinned_attributed_check_still_opens():
    # 100 SGD steps on w ** 2 + 0.5 * w + a third term that is cut on line 11, from w = 1.
    trace = gradlab.load(SAMPLES / "format-1-check.json")
    assert (trace.steps, trace.grads(3, 0)["model.weight"].sum) == (100, 2.5)
    assert trace.grads(3, 99)["model.weight"].norm == pytest.approx(2.5 * 0.98**99, rel=1e-4)
    assert [(f.rule, f.file, f.line) for f in trace.findings()] == [("graph-cut", "train.py", 11)]
    assert [trace.attribution(0).norm(loss) for loss in ("fit", "size")] == [2, 0.5]
    assert "probe(output).sum().item()" in trace._repr_html_()


def test_format_1_keeps_its_broadcast_its_pile_and_what_it_did_not_see():
    trace = gradlab.load(SAMPLES / "format-1-faults.json")
    found = [(f.rule, f.line) for f in trace.findings()]
    assert found == [("loss-broadcast", 8), ("graph-retained", 12)]
    reasons = {item.rule: item.reason for item in diagnose(trace._record).not_checked}
    assert "torch.func" in reasons["graph-cut"]


def test_format_2_still_opens():
    # The script of format-1-faults.json.
    trace = gradlab.load(SAMPLES / "format-2.json")
    found = [(f.rule, f.line) for f in trace.findings()]
    assert found == [("loss-broadcast", 8), ("graph-retained", 12)]
    assert trace.grads(3, 0)["weight"].sum == -3


def test_format_3_still_opens():
    # Two of five steps on (weight - 3) ** 2 from weight = 1, with a float8 gain. It saves last.pt.
    trace = gradlab.load(SAMPLES / "format-3.json")
    assert trace.grads(3, 0)["weight"].sum == -4
    assert repr(trace.grads(3, 0)["gain"]) == "Snapshot(not read)"
    assert "last.pt" in trace._repr_html_()


def holds(new, old):
    """Whether everything in `old` is also in `new`. Format 2 lists a node's broadcasts."""
    if isinstance(old, dict):
        new = new | {"broadcast": new["broadcasts"][0]} if "broadcasts" in new else new
        new = {"step": 0} | new  # which is now left out, like any default
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("format-*.json")), ids=lambda p: p.name)
def test_no_field_of_a_sample_is_dropped_on_loading(sample, tmp_path):
    gradlab.load(sample).save(tmp_path / "again.json")
    again, saved = (json.loads(path.read_text()) for path in (tmp_path / "again.json", sample))
    assert holds(again["trace"], saved["trace"])
