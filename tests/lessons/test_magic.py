"""`%%gradlab`, in a real kernel."""

import ast
import json
import re
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import gradlab

pytestmark = pytest.mark.notebook

SETUP = """
%load_ext gradlab
import inspect, signal, sys, torch

def hooks():
    from torch.nn.utils import clip_grad
    from torch.optim import optimizer
    owners = torch, torch.autograd, torch.utils, torch.nn.Module, torch.nn.Parameter
    owners += optimizer.Optimizer, torch.nn.MultiheadAttention, torch.amp.GradScaler
    return (
        [{k: v for k, v in vars(o).items() if callable(v) or k == "__new__"} for o in owners],
        [cell.cell_contents for cell in clip_grad.clip_grad_value_.__closure__],
        len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        torch.is_grad_enabled(),
        [p._backward_hooks or None for p in model.parameters()],
    )

def fresh():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)

x = torch.tensor([[1.0, 2.0]])
model, optimizer = fresh()
model(x).sum().backward()
optimizer.step()
pristine = hooks()
"""
HEALTHY = """\
for step in range(6):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
"""
STALE = HEALTHY.replace("    optimizer.zero_grad()\n", "")


class Cell:
    def __init__(self, client, source, on_print=None):
        self.report = self.printed = ""
        self.value = None
        self._on_print = on_print
        reply = client.execute_interactive(
            source, output_hook=self._take, timeout=120, stop_on_error=False
        )["content"]
        self.name, self.error = f"In[{reply['execution_count']}]", reply.get("ename")
        self.traceback = plain("\n".join(reply.get("traceback", ())))

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "display_data":
            self.report += plain(content["data"]["text/plain"])
        elif kind == "execute_result":
            self.value = content["data"]["text/plain"]
        elif kind == "stream":
            self.printed += content["text"]
            if self._on_print:
                self._on_print()


def plain(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder / "ipython"))
        manager, client = start_new_kernel(cwd=folder)
    assert Cell(client, SETUP).error is None
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def run(kernel):
    def run(source, on_print=None):
        return Cell(kernel[1], source, on_print)

    run("model, optimizer = fresh()")
    yield run
    assert run("hooks() == pristine").value == "True"


def test_a_finding_points_at_the_line_that_the_cell_shows(run):
    for _ in range(2):  # the same text again, under a new number
        cell = run(f"%%gradlab\n\n%env A=1\n{STALE}")
        assert "warning[stale-gradient]" in cell.report
        assert f"--> {cell.name}:6:5" in cell.report
        assert "6 |     loss.backward()" in cell.report
        assert "6 steps, 6 backward passes" in cell.report


def test_a_finding_in_an_earlier_cell_names_that_cell(run):
    helper = run("def penalty(output):\n    return output.abs().mean().item()")
    cell = run("%%gradlab\n" + HEALTHY.replace(".mean()", ".mean() + penalty(model(x))"))
    assert f"--> {helper.name}:2:12" in cell.report
    assert f"::: {cell.name}:5:5" in cell.report


def test_a_healthy_cell_runs_as_it_would_unwatched(run):
    source = f"{HEALTHY}print('done')\nmodel.weight.tolist(), step"
    unwatched = run(source)
    run("model, optimizer = fresh()")
    watched = run(f"%%gradlab\n{source}")
    assert (watched.printed, watched.value) == ("done\n", unwatched.value)
    assert "no gradient faults found" in watched.report
    assert run(f"%%gradlab\n{source};  # quiet").value is None


def test_a_pass_is_replayed_unless_that_is_switched_off(run):
    assert re.search(r"proved +all inputs used", run(f"%%gradlab\n{HEALTHY}").report)
    report = run(f"%%gradlab --no-replay\n{HEALTHY}").report
    assert "proved" not in report and "no pass was replayed" in " ".join(report.split())


def test_results_kept_by_earlier_cells_are_not_a_pile_of_graphs(run):
    for _ in range(6):
        assert "no gradient faults found" in run(f"%%gradlab\n{HEALTHY}loss").report


def test_it_takes_the_options_of_check_and_a_name_for_the_trace(run, tmp_path):
    files = {flag: tmp_path / f"my #{flag}" for flag in ("json", "save", "html")}
    options = " ".join(f'--{flag}="{path}"' for flag, path in files.items())
    cell = run(f"%%gradlab trace --steps 3 --why model.bias {options}  # why?\n{STALE}")
    assert (cell.error, run("trace.steps, step").value) == (None, "(3, 3)")
    assert "at the --steps limit" in cell.report and "`loss` reaches it" in cell.report
    (finding,) = json.loads(files["json"].read_text())["findings"]
    assert (finding["file"], finding["line"]) == (cell.name, 4)
    assert "loss.backward()" in str(gradlab.load(files["save"]).findings()[0])
    assert "stale-gradient" in files["html"].read_text()


@pytest.mark.parametrize(
    "source",
    [
        f"%%gradlab --ignore stale-gradient\n{STALE}",
        "%%gradlab\n"
        + STALE.replace("backward()", "backward()  # gradlab: ignore[stale-gradient]"),
    ],
)
def test_a_rule_can_be_silenced(run, source):
    assert re.search(r"silenced +1 stale-gradient", run(source).report)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("--steps 0", "from 1 up"),
        ("--select stale", "Did you mean stale-gradient?"),
        ("--processes=2", "unrecognized arguments"),
        ("model", "would replace `model`"),
        ("range", "would replace `range`"),
        ("--html 'open", "no closing quotation"),
        ("for", "cannot name a variable"),
        ("--save work.ipynb", "a notebook"),
        ("\n# gradlab: ignore[nothing]", "]:2: there is no rule"),
    ],
)
def test_wrong_usage_is_named_and_the_cell_does_not_run(run, start, message):
    cell = run(f"%%gradlab {start}\nprint('ran')")
    assert cell.error == "UsageError" and message in cell.printed
    assert "ran\n" not in cell.printed


@pytest.mark.parametrize("value", ["fresh", "torch.utils.data.DataLoader(x)", "None", "0"])
def test_the_trace_replaces_nothing_but_a_trace(run, value):
    run(f"mine = kept = {value}")
    cell = run("%%gradlab mine\nprint('ran')")
    assert cell.error == "UsageError" and "would replace `mine`" in cell.printed
    assert "ran\n" not in cell.printed and run("mine is kept").value == "True"
    for _ in range(2):  # the cell that makes it, run again
        run("del mine")
        cell = run(f"%%gradlab mine\nmine = kept\n{HEALTHY}")
        assert "the trace is in `mine_trace`" in cell.report
        assert run("mine is kept, mine_trace.steps").value == "(True, 6)"
    assert run(f"%%gradlab mine_trace\n{HEALTHY}").error is None


def test_a_cell_that_does_not_train_is_not_called_healthy(run):
    assert "nothing was checked" in run("%%gradlab\nmodel(x)").report
    assert "--attribute" in run("%%gradlab --help\nmodel(x)").printed
    assert "line 3" in run("%%gradlab\npass\n1 +").traceback


def test_training_goes_on_unharmed_after_the_step_limit(run):
    start = """
model, optimizer = fresh()
scaler = torch.amp.GradScaler("cpu")
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
def train(steps):
    for _ in range(steps):
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
"""
    unwatched = run(f"{start}train(6)\nmodel.weight.tolist()")
    run(start)
    assert "3 steps" in run("%%gradlab --steps 3\ntrain(100)").report
    assert run("train(3)\nmodel.weight.tolist()").value == unwatched.value


def test_a_cut_is_found_on_a_line_of_several_statements(run):
    cut = HEALTHY.replace(".mean()", ".mean() + model(x).abs().mean().item(); unused = 1")
    assert "warning[graph-cut]" in run(f"%%gradlab\n{cut}").report


def test_a_model_rebuilt_without_its_optimizer_is_told_as_that(run):
    run("model, _ = fresh()")
    report = run(f"%%gradlab\n{HEALTHY}").report
    assert "gradlab: 1 warning" in report and "build `optimizer` again" in report


def test_a_file_may_start_at_the_home_folder(run, tmp_path):
    run(f"import os; home = os.environ['HOME']; os.environ['HOME'] = {str(tmp_path)!r}")
    run(f"%%gradlab --json ~/found.json\n{HEALTHY}")
    run("os.environ['HOME'] = home")
    assert json.loads((tmp_path / "found.json").read_text())["steps"] == 6


def test_an_error_is_explained_and_still_raised(run):
    cell = run("%%gradlab\nloss = model(x).square().sum()\nloss.backward()\nloss.backward()")
    assert cell.error == "RuntimeError" and "error[graph-freed]" in cell.report
    assert f"{cell.name}, line 4" in cell.traceback
    assert "_capture" not in cell.traceback and "magic.py" not in cell.traceback


def test_a_late_fault_says_how_to_trace_it_in_a_cell(run):
    late = HEALTHY.replace("range(6)", "range(50)").replace(
        ".mean()", ".mean() * (float('nan') if step == 45 else 1)"
    )
    assert "%%gradlab --deep 44:47" in run(f"%%gradlab\n{late}").report


def test_an_interrupted_cell_reports_what_it_saw(run, kernel):
    endless = (
        STALE.replace("range(6)", "range(10**9)") + "    step == 5 and print('on', flush=True)"
    )
    cell = run(f"%%gradlab\n{endless}", on_print=kernel[0].interrupt_kernel)
    assert cell.error == "KeyboardInterrupt"
    assert "by an interrupt" in cell.report and "stale-gradient" in cell.report


def test_an_interrupt_stops_the_cell_and_leaves_no_hook_wherever_it_lands(run):
    source = HEALTHY.replace("range(6)", "range(2)")
    cell = run(f"""
def interrupted_at(call):
    calls = 0
    def count(frame, event, arg):
        nonlocal calls
        if {str(Path(gradlab.__file__).parent / "_capture")!r} not in frame.f_code.co_filename:
            return
        # No signal is handled as a generator is closed, which a tracer also sees as a call.
        calls += frame.f_lasti < 8 or not frame.f_code.co_flags & inspect.CO_GENERATOR
        if calls == call:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
    handler, stopped = signal.getsignal(signal.SIGINT), False
    sys.settrace(count)
    try:
        get_ipython().run_cell_magic("gradlab", "", {source!r})
    except KeyboardInterrupt:
        stopped = True
    finally:
        sys.settrace(None)
    return calls, stopped, hooks() == pristine and signal.getsignal(signal.SIGINT) is handler

interrupted_at(-1)
total = interrupted_at(-1)[0]
places = [*range(1, 100, 5), *range(100, total, total // 120), *range(total - 60, total, 2)]
[(calls == call, *rest) for call in places for calls, *rest in [interrupted_at(call)]]
""")
    assert cell.error is None, cell.traceback
    outcomes = ast.literal_eval(cell.value)
    assert all(clean and stopped == sent for sent, stopped, clean in outcomes)
    assert sum(sent for sent, _, _ in outcomes) > 150


def test_watch_in_a_notebook_also_names_cells(run):
    indented = "".join(f"    {line}\n" for line in STALE.splitlines())
    cell = run(f"import gradlab\nwith gradlab.watch() as trace:\n{indented}")
    assert run("f = trace.findings()[0]; f.file, f.line").value == repr((cell.name, 5))


def test_a_stopped_cell_replaces_no_file_and_later_cells_do(run):
    run("from torch import save; save('finished', 'last.pt'); import time; time.sleep(0.05)")
    loop = "".join(f"    {line}\n" for line in HEALTHY.splitlines())
    cell = run(f"%%gradlab --steps 2\ntry:\n{loop}finally:\n    save('short', 'last.pt')")
    assert re.search(r"held back +the changes to `last.pt`", cell.report)
    assert run("torch.load('last.pt')").value == "'finished'"
    assert run("save('later', 'last.pt'); torch.load('last.pt')").value == "'later'"
