"""What is said when something could not be checked."""

import dataclasses
import threading

import torch
from torch import nn

import gradlab
from gradlab._diagnosis.diagnose import diagnose
from gradlab._rules.catalogue import RULES


def never_clear():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def test_training_in_another_thread_is_checked_in_full():
    with gradlab.watch() as trace:
        thread = threading.Thread(target=never_clear)
        thread.start()
        thread.join()
    diagnosis = diagnose(trace._record)
    assert [finding.rule for finding in diagnosis.findings] == ["stale-gradient"]
    assert "graph-cut" not in {gap.rule for gap in diagnosis.not_checked}


def test_a_rule_that_fails_costs_only_itself(monkeypatch):
    failing = dataclasses.replace(RULES["non-finite"], check=lambda run: 1 / 0)
    monkeypatch.setitem(RULES, "non-finite", failing)
    with gradlab.watch() as trace:
        never_clear()
    diagnosis = diagnose(trace._record)
    assert [finding.rule for finding in diagnosis.findings] == ["stale-gradient"]
    assert "ZeroDivisionError" in {g.rule: g.reason for g in diagnosis.not_checked}["non-finite"]


def test_one_step_is_too_little_to_call_accumulation_or_an_idle_model_fine():
    held, loose = torch.nn.Linear(2, 1), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(held.parameters(), lr=0.1)
    with gradlab.watch() as trace:
        for x in torch.randn(2, 4, 2):
            held(loose(x)).square().mean().backward()
        optimizer.step()
    gaps = {gap.rule: gap.reason for gap in diagnose(trace._record).not_checked}
    assert "accumulation-scale" in gaps and "`loose`" in gaps["not-optimized"]
