"""Python ignores an exception in a finalizer, so an interrupt that lands in one is lost."""

import gc
import inspect
import sys
import weakref
from pathlib import Path

import torch
from torch import nn

import gradlab

PACKAGE = str(Path(gradlab.__file__).parent)
CONTAINERS = (weakref.__file__, inspect.getfile(weakref.WeakSet))


def train(pause=lambda: None):
    """Tensors, modules, optimizers and graphs die all along, at both depths."""
    with gradlab.watch():
        for _ in range(2):
            model = nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(12):
                optimizer.zero_grad()
                model(torch.ones(2, requires_grad=True)).square().sum().backward()
                optimizer.step()
            pause()
            del model, optimizer
            gc.collect(1)


def finalizers_run_by(action):
    """The qualified names of the finalizers of gradlab and of `weakref` that the action runs."""
    callbacks, called = set(), set()

    def note_callbacks():
        for held in gc.get_objects():
            if issubclass(type(held), weakref.ref):
                callback = getattr(held.__callback__, "func", held.__callback__)
                callbacks.add(getattr(callback, "__code__", None))

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith((PACKAGE, *CONTAINERS)):
            called.add(frame.f_code)

    action(note_callbacks)
    gc.collect()  # what earlier tests left
    sys.setprofile(profile)
    try:
        action()
        gc.collect()
    finally:
        sys.setprofile(None)
    return {code.co_qualname for code in called if code in callbacks or code.co_name == "__del__"}


def test_a_watch_runs_no_finalizer_in_the_thread_that_gets_interrupts():
    assert finalizers_run_by(train) == set()


def test_the_search_finds_a_finalizer_where_there_is_one():
    def use_a_weak_set(pause=lambda: None):
        members = weakref.WeakSet([member := nn.Identity()])
        pause()
        del member
        assert not members

    assert finalizers_run_by(use_a_weak_set) == {"WeakSet.__init__.<locals>._remove"}
