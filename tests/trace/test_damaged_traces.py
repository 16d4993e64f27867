"""Any file gives a clear error, or a trace that every reader copes with."""

import contextlib
import io
import json
import os
from functools import reduce
from operator import getitem

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab
from gradlab._capture.sampling.thinning import drop_steps
from gradlab._cli.main import main
from gradlab._trace import storage
from gradlab._trace.events import Step
from gradlab._trace.record import Record

EXAMPLES = int(os.environ.get("GRADLAB_FUZZ_EXAMPLES", 120))
seeded = settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None)

NUMBERS = [0, 1, 2, 3, 7, -1, 10**9, 2**63, -(2**63), 10**400, 1e308, -0.5, "nan", "inf", "-inf"]
TEXTS = [
    "",
    ".",
    "`",
    "a\nb",
    "\0",
    "\x1b[2J",
    "x" * 5000,
    "/",
    "leaf",
    "cut",
    "value",
    "op",
    "gap",
]
OTHERS = [None, True, False, [], {}, [0], [1, 1]]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A trace with several faults, attribution, light steps and a gap; and a file to damage."""
    torch.manual_seed(0)
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradlab._capture.sampling.policy.FIRST_TRACED", 3)
        with gradlab.watch(attribute=True) as trace:
            for step in range(8):
                optimizer.zero_grad()
                hidden = body(torch.randn(4, 2))
                fit, size = head(hidden.detach()).square().mean(), head.bias.abs().sum()
                loss = fit + 0.1 * (size - 9 * (step == 6)).sqrt() + hidden.mean().item()
                loss.backward()
                nn.utils.clip_grad_norm_(head.parameters(), 1.0)
                optimizer.step()
    drop_steps(trace._record, 0, lambda step: step not in (3, 4))
    path = tmp_path_factory.mktemp("damaged") / "trace.json"
    trace.save(path)
    assert {"non-finite", "graph-cut"} <= {f.rule for f in gradlab.load(path).findings()}
    return Sample(path)


class Sample:
    def __init__(self, path):
        self.path, self.data = path, path.read_bytes()
        # By kind of field, so that the many nodes and gradients do not crowd out the rest.
        self.fields = {}
        for place in places(json.loads(self.data)):
            kind = tuple(key for key in place if not str(key).isdecimal())
            self.fields.setdefault(kind, []).append(place)

    def __repr__(self):
        return "sample"


def places(value, place=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*place, key)
            yield from places(value[key], (*place, key))


def read_every_way(path):
    page = path.with_suffix(".html")
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = main(["report", str(path), "--html", str(page)])
    if status == 2:
        assert err.getvalue().startswith(f"gradlab: error: {path}")
        with pytest.raises(storage.TraceError):
            gradlab.load(path)
        return
    trace = gradlab.load(path)
    assert status == any(finding.severity != "note" for finding in trace.findings())
    for read in (trace.routes, trace.history, trace.timeline, trace.scalars):
        read()
    questions = [(trace.why, name) for name in ("body", "head.bias")]
    questions += [(trace.grads, check, step) for check in (1, 3, 4) for step in (0, 3, -1)]
    for ask, *args in questions:
        try:
            ask(*args)
        except LookupError as error:
            assert type(error) is LookupError, "a KeyError or IndexError explains nothing"


@seeded
@given(random=st.randoms(use_true_random=True))
def test_a_truncated_trace_is_refused(sound, random):
    with pytest.raises(storage.TraceError, match="is damaged"):
        storage.loads(sound.data[: random.randrange(len(sound.data) - 1)], "trace.json")


@settings(seeded, max_examples=EXAMPLES // 3)
@given(random=st.randoms(use_true_random=True))
def test_changed_bytes(sound, random):
    data = bytearray(sound.data)
    at = random.randrange(len(data))
    data[at : at + random.choice([0, 1, 1, 9])] = random.choice([b"", b"0", b"9", b'"', b"\xff"])
    sound.path.write_bytes(data)
    read_every_way(sound.path)


@seeded
@given(random=st.randoms(use_true_random=True))
def test_changed_fields(sound, random):
    document = json.loads(sound.data)
    for kind in random.sample(list(sound.fields), random.randint(1, 3)):
        *outer, key = random.choice(sound.fields[kind])
        with contextlib.suppress(LookupError, TypeError):  # an earlier change took it away
            holder = reduce(getitem, outer, document)
            sibling = reduce(getitem, random.choice(sound.fields[kind]), json.loads(sound.data))
            # Mostly of the right type, to get past the schema.
            alike = {int: NUMBERS, float: NUMBERS, str: TEXTS}.get(type(holder[key]), OTHERS)
            if random.random() < 0.25:
                del holder[key]
            else:
                holder[key] = json.loads(json.dumps(random.choice([sibling, *alike])))
    sound.path.write_text(json.dumps(document))
    read_every_way(sound.path)


@pytest.mark.parametrize("field", ["line", "step"])
def test_a_number_out_of_range_is_refused(sound, field):
    data = sound.data.replace(f'"{field}":'.encode(), f'"{field}":{10**80}'.encode())
    with pytest.raises(storage.TraceError, match=r"is damaged: .* is out of range"):
        storage.loads(data, "trace.json")


def test_learning_rates_that_are_no_list_are_refused():
    def saved(rates):
        return storage.dumps(Record(events=[Step(id=1, evidence={"learning_rates": rates})]))

    assert storage.loads(saved([0.1, None, float("nan"), float("inf")]).encode(), "t").events
    with pytest.raises(ValueError, match="learning rates that are not numbers"):
        storage.loads(saved(None).encode(), "t")


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(ValueError, match=r"huge\.json is larger than the limit of 512 MiB"):
        gradlab.load(tmp_path / "huge.json")


@pytest.mark.parametrize("opening", [b"[", b'{"a\\\\":'])
def test_deep_nesting_is_refused(opening):
    with pytest.raises(ValueError, match="deeper than the limit of 32 levels"):
        storage.loads(b'{"format":"gradlab-trace","version":1,"trace":' + opening * 10**6, "t")


def test_save_writes_nothing_that_load_refuses(tmp_path, monkeypatch):
    path = tmp_path / "trace.json"
    awkward = ('\\"' + "[" * 99, "\\ud800 \U0001f600")
    storage.save(Record(command=(*awkward, "caf\udce9")), path)
    assert storage.load(path).command == (*awkward, "caf\ufffd")

    monkeypatch.setattr(storage, "MAX_BYTES", path.stat().st_size)
    with pytest.raises(ValueError, match=r"was not written.*larger than the limit"):
        storage.save(Record(command=("x" * 999,)), path)
    assert storage.load(path).command[:2] == awkward
