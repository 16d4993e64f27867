"""The JupyterLab that `gradlab lessons` starts, driven in headless Chromium."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
import time
from urllib.parse import urlparse

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.notebook]

PATIENCE = 120_000  # milliseconds
OWN_CELLS = [
    "%load_ext gradlab\nimport torch\n"
    "model = torch.nn.Linear(2, 1)\noptimizer = torch.optim.SGD(model.parameters(), lr=1e-6)",
    "%%gradlab trace\nfor step in range(10**9):\n"
    "    model(torch.ones(2)).sum().backward()\n    optimizer.step()",
    "print('modes left:', torch._C._len_torch_function_stack())\ntrace",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    folder = home / "my course"
    folder.mkdir()
    cells = [nbformat.v4.new_code_cell(source) for source in OWN_CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "own.ipynb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "ServerApp": {"ip": "127.0.0.1", "port": port, "open_browser": False},
        "LabApp": {
            "open_browser": False,
            "news_url": None,
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "extension_manager": "readonly",
        },
    }
    (home / "jupyter_server_config.json").write_text(json.dumps(settings))
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    command = [sys.executable, "-m", "gradlab", "lessons", str(folder)]
    environment = os.environ | dict.fromkeys(names, str(home))
    terminal = pty.openpty()  # only at a terminal would Jupyter ask whether to stop
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            command, env=environment, stdin=terminal[1], stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + PATIENCE / 1000
        while "is running at" not in (said := (home / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        yield json.loads(next(home.glob("jpserver-*.json")).read_text()) | {"process": process}
    finally:
        process.terminate()
        process.wait(60)
        for end in terminal:
            os.close(end)


@pytest.fixture
def open_lab(browser, server):
    context = browser.new_context(viewport={"width": 1400, "height": 1500})
    context.route(lambda url: urlparse(url).hostname != "127.0.0.1", lambda route: route.abort())
    context.set_default_timeout(PATIENCE)
    expect.set_options(timeout=PATIENCE)

    def open_lab(path):
        page = context.new_page()
        page.goto(f"{server['url']}{path}?token={server['token']}")
        expect(page.locator("#jp-main-statusbar")).to_contain_text("Idle")
        return page

    yield open_lab
    context.close()
    expect.set_options(timeout=None)


def run_all(page):
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()


def test_it_opens_at_the_first_lesson_with_solutions_hidden(open_lab):
    page = open_lab("")
    expect(page.locator("h1")).to_contain_text("1. The graph")
    why = page.get_by_text("Computing a loss computes no gradient").last
    expect(why).to_be_hidden()
    page.locator("summary").first.click()
    expect(why).to_be_visible()


def test_the_playground_follows_its_switches_also_after_a_reload_or_says_what_to_do(open_lab):
    page = open_lab("lab/workspaces/playground/tree/playground.ipynb")
    run_all(page)
    output = page.locator(".jp-Cell-outputArea")

    def expect_rows(*rows):
        for index, (check3, moved) in enumerate(rows):
            cells = output.locator("tbody tr").nth(index).locator("td")
            expect(cells.nth(3)).to_have_text(check3)
            expect(cells.nth(5)).to_have_text(moved)

    def press(label):
        output.get_by_role("button", name=label, exact=True).click()

    expect_rows(("72", "yes"), ("30", "yes"))
    attached = output.locator("img").get_attribute("src")
    press("twice")
    expect(output).to_contain_text("error[graph-freed]")
    press("on")
    expect_rows(("12", "yes"), ("30", "yes"))
    assert output.locator("img").get_attribute("src") != attached
    press("only model's")
    expect_rows(("12", "yes"), ("30", "no"))
    for readout in output.locator(".widget-readout").all():
        readout.fill("0.5")
        readout.press("Enter")
    expect_rows(("6", "yes"), ("15", "no"))

    def save_and_reload():
        page.get_by_role("menuitem", name="File", exact=True).click()
        with page.expect_response(lambda r: r.request.method == "PUT" and "/contents/" in r.url):
            page.locator(".lm-Menu [data-command='docmanager:save']").click()
        page.reload()

    save_and_reload()
    expect_rows(("6", "yes"), ("15", "no"))
    press("loss1")
    expect_rows(("6", "yes"), ("None", "no"))
    expect(output.locator("table")).to_have_count(1)

    page.locator(".jp-Toolbar [data-command='notebook:restart-kernel']").click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(output.get_by_role("button", name="loss2", exact=True)).to_be_hidden()
    advice = output.get_by_text("run this cell again")
    expect(advice).to_be_visible()
    page.reload()
    expect(output).to_contain_text("Error displaying widget")
    expect(advice).to_be_visible()


def test_the_magic_reports_while_a_cell_runs_and_cleans_up_when_it_is_stopped(open_lab):
    page = open_lab("lab/workspaces/own/tree/own.ipynb")
    run_all(page)
    _, training, last = page.locator(".jp-CodeCell").all()
    expect(training).to_contain_text("found so far")
    expect(training).to_contain_text("--> In[2]:3:5")
    page.locator(".jp-Toolbar [data-command='notebook:interrupt-kernel']").click()
    expect(training).to_contain_text("by an interrupt")
    expect(training).to_contain_text("KeyboardInterrupt")
    last.locator(".cm-content").click()
    page.keyboard.press("Control+Enter")
    expect(last).to_contain_text("modes left: 0")
    report = last.frame_locator("iframe")
    expect(report.locator("body")).to_contain_text("stale-gradient")
    report.get_by_role("link", name="Summary").click()
    expect(report.locator("#summary")).to_be_in_viewport()


def test_one_ctrl_c_stops_the_server(server):
    """This must stay the last test of the file."""
    server["process"].send_signal(signal.SIGINT)
    assert server["process"].wait(60) == 0
