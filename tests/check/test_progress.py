"""Long work shows progress, and Ctrl-C during it keeps what was found."""

import dataclasses
import io
import re
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab
from gradlab._check.report import report
from gradlab._check.request import Request
from gradlab._cli.main import main
from gradlab._launch.messages import Ending
from gradlab._rules.catalogue import RULES
from gradlab._support import progress
from gradlab._views.report import page

STOPPED_IN = "non-finite"


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty, self.written = lambda: terminal, threading.Event()

    def write(self, text):
        super().write(text)
        self.written.set()


def shown(monkeypatch, terminal, quiet, action):
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    with progress.working():
        assert progress.stage("checking", lambda: action(stream))
    return stream.getvalue()


def test_a_log_gets_a_plain_line(monkeypatch):
    text = shown(monkeypatch, False, 0, lambda stream: stream.written.wait(60))
    assert re.fullmatch(r"(gradlab: checking \(\d+ s so far\)\n)+", text)


def test_a_terminal_gets_a_line_that_is_erased(monkeypatch):
    text = shown(monkeypatch, True, 0, lambda stream: stream.written.wait(60))
    *_, last, blank, rest = text.split("\r")
    assert last.startswith("gradlab: checking") and blank == " " * len(last) and rest == ""


@pytest.mark.parametrize("terminal", [False, True])
def test_short_work_shows_nothing(monkeypatch, terminal):
    assert shown(monkeypatch, terminal, 3600, lambda stream: True) == ""


def trained(clears):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradlab.watch() as trace:
        for _ in range(6):
            if clears:
                optimizer.zero_grad()
            model(torch.randn(4, 2)).square().mean().backward()
            optimizer.step()
    return trace


def press(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c():
    """As in a terminal: a test run in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.fixture
def while_judging(ctrl_c, monkeypatch):
    monkeypatch.setitem(RULES, STOPPED_IN, dataclasses.replace(RULES[STOPPED_IN], check=press))


def checked(trace, html, save=None):
    request = Request(tuple(RULES), "train.py", (), Path.cwd(), save=save, html=html)
    return report(request, trace._record, Ending())


def test_ctrl_c_prints_the_findings_so_far_and_names_the_other_rules(
    while_judging, tmp_path, capfd
):
    assert checked(trained(False), html=tmp_path / "r.html", save=tmp_path / "t.json") == 130
    text = " ".join(capfd.readouterr().err.split())
    assert "warning[stale-gradient]" in text
    assert "r.htmlwasnotwritten" in text.replace(" ", "")  # a long path wraps anywhere
    listed = re.search(r"not checked (.*?): judging was interrupted", text)[1]
    assert re.split(", | and ", listed) == [*RULES][[*RULES].index(STOPPED_IN) :]
    assert [path.name for path in tmp_path.iterdir()] == ["t.json"]


def test_an_interrupted_report_clears_no_run(while_judging, tmp_path, capfd):
    trained(True).save(tmp_path / "t.json")
    assert main(["report", str(tmp_path / "t.json")]) == 130
    text = capfd.readouterr().out
    assert "gradlab: judging was interrupted" in text and "no gradient faults" not in text


def test_ctrl_c_while_drawing_keeps_the_whole_verdict(ctrl_c, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(page, "report_html", press)
    assert checked(trained(False), html=tmp_path / "r.html") == 130
    text = capfd.readouterr().err
    assert "warning[stale-gradient]" in text and "judging was interrupted" not in text


def test_a_second_ctrl_c_ends_the_command(ctrl_c, monkeypatch):
    monkeypatch.setattr(progress, "_ECHO_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt), progress.working():
        assert progress.stage("checking", press) is None
        press()


def test_outside_a_command_ctrl_c_is_the_callers(while_judging):
    with pytest.raises(KeyboardInterrupt):
        trained(True).findings()
