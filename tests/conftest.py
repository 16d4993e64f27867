import importlib.util
import os
import shutil

import pytest

# The models are small and the tests run side by side, so more threads would only wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

QUICK_TESTS = "not (slow or ranks or browser or notebook or gpu)"


def pytest_configure(config):
    """Leave the marked tests out, unless the command line chooses tests by a path or by `-m`."""
    if not config.getoption("file_or_dir") and not config.getoption("markexpr"):
        config.option.markexpr = QUICK_TESTS


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("markexpr") == QUICK_TESTS:
        terminalreporter.line(
            "Tests marked slow, ranks, browser, notebook or gpu were left out:"
            " name a path, or use -m."
        )


@pytest.fixture
def deepspeed(monkeypatch):
    if importlib.util.find_spec("deepspeed") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs DeepSpeed")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in process-wide state."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()
