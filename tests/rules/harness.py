"""Turns ordinary training code into a test of what gradlab says about it.

A broken form marks with `# blame` each line that a maintainer would accept as the one to change.
"""

import functools
import inspect
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import gradlab
from gradlab._capture.torch_internals import SAVED_TENSORS, lacking
from gradlab._diagnosis.diagnose import RULE_FAULT, diagnose
from gradlab._rules.catalogue import RULES
from gradlab._rules.finding import Finding
from gradlab._trace.record import Record
from gradlab._trace.replays import Replay

NOTES = [name for name, rule in RULES.items() if rule.severity == "note"]


@dataclass
class Outcome:
    """What a form did, and what gradlab said about it."""

    record: Record
    findings: list[Finding]
    checked: set[str]  # the rules that could judge the whole run
    crash: RuntimeError | None
    result: object

    @property
    def faults(self):
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def notes(self):
        return [finding.rule for finding in self.findings if finding.severity == "note"]

    def line(self, finding):
        return None if finding.site is None else self.record.sites[finding.site].line

    def text(self, rule):
        """All that the rule's findings say."""
        found = (finding for finding in self.findings if finding.rule == rule)
        return "\n".join(line for f in found for line in (f.message, f.label, *f.evidence, f.help))

    def __repr__(self):
        said = [f"{f.severity}[{f.rule}] line {self.line(f)}: {f.message}" for f in self.findings]
        return "\n".join(said) or "no findings"


def observe(form, attribute=False):
    torch.manual_seed(0)
    crash = result = None
    with gradlab.watch(attribute=attribute) as trace:
        try:
            result = form()
        except RuntimeError as error:
            crash = error
    record = trace._record
    assert record.failure is None, record.failure
    assert not [replay for replay in record.replays if Replay.OWN_FAULT in replay.problem]
    diagnosis = diagnose(record)
    assert not [item for item in diagnosis.not_checked if item.reason.startswith(RULE_FAULT)]
    checked = RULES.keys() - {item.rule for item in diagnosis.not_checked}
    return Outcome(record, diagnosis.findings, checked, crash, result)


def assert_clean(outcome):
    if outcome.crash:
        raise outcome.crash
    assert outcome.checked, "nothing was checked, so the lack of findings says nothing"
    assert not outcome.faults, repr(outcome)


def assert_found(outcome, rule, *, crashes=False):
    """On a torch that hides its saved tensors, it skips what needs them."""
    assert (outcome.crash is not None) == crashes, f"crash: {outcome.crash}"
    if rule in ("loss-conflict", "loss-dominated") and lacking(SAVED_TENSORS):
        pytest.skip(lacking(SAVED_TENSORS))
    if rule in NOTES:
        assert rule in outcome.notes, repr(outcome)
        assert not outcome.faults, repr(outcome)
    else:
        assert [finding.rule for finding in outcome.faults] == [rule], repr(outcome)
    if rule == "inplace-modified" and lacking(SAVED_TENSORS):
        pytest.skip(f"found, but not at its line: {lacking(SAVED_TENSORS)}")


def assert_blamed(outcome, rule, form):
    """Every finding of the rule points at a line of `form` that is marked `# blame`."""
    source, first = inspect.getsourcelines(form)
    blamed = {number for number, text in enumerate(source, first) if "# blame" in text}
    lines = {outcome.line(finding) for finding in outcome.findings if finding.rule == rule}
    assert lines and lines <= blamed, f"{outcome}\nblamed: {sorted(blamed)}"


def broken(rule, *, crashes=False, says=""):
    """The form draws one error or warning, of this rule, or else this note; on a blamed line."""

    def decorate(form):
        @functools.wraps(form)
        def test():
            outcome = observe(form)
            assert_found(outcome, rule, crashes=crashes)
            assert_blamed(outcome, rule, form)
            assert says in outcome.text(rule), outcome.text(rule)

        return test

    return decorate


def noted(rule):
    """The form draws no warning, and only this note, on a blamed line."""

    def decorate(form):
        @functools.wraps(form)
        def test():
            outcome = observe(form)
            assert_clean(outcome)
            assert outcome.notes == [rule], repr(outcome)
            assert_blamed(outcome, rule, form)

        return test

    return decorate


def healthy(form):
    """The form draws no error or warning, and its file's `RULE` was checked."""

    @functools.wraps(form)
    def test():
        outcome = observe(form)
        assert_clean(outcome)
        rule = inspect.unwrap(form).__globals__["RULE"]
        assert rule in outcome.checked, f"{rule} was not checked, so its silence says nothing"

    return test


def without_note(rule):
    """The form is healthy, and does not draw this note either."""

    def decorate(form):
        @functools.wraps(form)
        def test():
            outcome = observe(form)
            assert_clean(outcome)
            assert rule in outcome.checked
            assert rule not in outcome.notes, repr(outcome)

        return test

    return decorate


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def batches(count=8, outputs=1):
    return [(torch.randn(10, 4), torch.randn(10, outputs)) for _ in range(count)]


def sgd(*modules, lr=0.05):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=lr)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
