"""Nothing that the user's code can observe gives a patch, a hook or the mode away."""

import contextlib
import functools
import inspect
import io
import pickle
import signal
import sys
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import gradlab
from gradlab._api.watching import watching
from gradlab._capture.patches import Patches
from gradlab._capture.state.steps import StepLimitReached
from gradlab._capture.training import gradients


def appearance(function):
    """What introspection sees. A function of C's may have no signature."""
    function = getattr(function, "__func__", function)  # of a class method
    if not inspect.isfunction(inspect.unwrap(function)):
        return function.__doc__
    code = function.__code__
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return (
        (code.co_name, code.co_varnames, counts, stars, code.co_firstlineno),
        (function.__defaults__, dict(function.__kwdefaults__ or {}), function.__annotations__),
        (inspect.signature(function), inspect.getfullargspec(function), function.__doc__),
        inspect.getsource(function),
    )


def use_what_is_patched_on_demand():
    iter(torch.utils.data.DataLoader([0]))
    torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


@pytest.mark.slow
def test_every_patch_pickles_keeps_its_code_and_defaults_and_is_undone(monkeypatch):
    import accelerate  # noqa: F401  (each adapter waits for its library)
    import safetensors.torch  # noqa: F401

    with contextlib.suppress(ImportError):
        import deepspeed  # noqa: F401
    patched = {}

    def spy(method, find):
        def spying(patches, *args, **options):
            *place, _ = args
            if getattr(place[0], "__module__", "") == "__main__":  # another test's subclass
                return method(patches, *args, **options)
            function = find(*place)
            state = getattr(function, "__code__", None), dict(getattr(function, "__dict__", {}))
            before = (find, function, appearance(function), state)
            patched.setdefault(tuple(place), before)
            return method(patches, *args, **options)

        monkeypatch.setattr(Patches, method.__name__, spying)

    spy(Patches.around, getattr)
    spy(Patches.inside, lambda decorated: decorated)
    cell = nn.utils.clip_grad_value_.__closure__[0]
    clip = cell.cell_contents
    with watching(attribute=True, step_limit=9):
        use_what_is_patched_on_demand()
        assert cell.cell_contents is not clip
        assert appearance(cell.cell_contents) == appearance(clip)
        assert {"__next__", "unscale_", "step"} < {place[-1] for place in patched}
        assert {"load", "load_file", "backward", "zero_grad", "start"} < {p[-1] for p in patched}
        for place, (find, original, looks, _) in patched.items():
            now = find(*place)
            copies = [module.loads(module.dumps(now)) for module in (pickle, cloudpickle)]
            if inspect.ismethod(original):  # bound anew each time; cloudpickle copies torch's too
                assert copies[0] == now and copies[1].__self__ is now.__self__, place
            else:
                assert all(copy is now for copy in copies), place
            assert appearance(now) == looks, place
            if inspect.ismodule(place[0]) and place[1][0] != "_":  # a copy imported by name
                assert pickle.loads(pickle.dumps(original)) is original, place
    assert len(patched) > 25 and cell.cell_contents is clip
    for place, (find, original, _, state) in patched.items():
        now = find(*place)
        assert now == original, place
        assert (getattr(now, "__code__", None), getattr(now, "__dict__", {})) == state, place


def test_a_loader_imported_before_the_watch_is_seen_and_nested_watches_undo_it():
    from torch import load

    model, code = nn.Linear(2, 1), load.__code__
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "adam": optimizer.state_dict()}, file := io.BytesIO())
    with gradlab.watch() as outer, gradlab.watch() as inner:
        model.load_state_dict(load(io.BytesIO(file.getvalue()), weights_only=True)["model"])
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        optimizer.step()
    for trace in (outer, inner):
        assert [finding.rule for finding in trace.findings()] == ["resume-state-lost"]
    assert load.__code__ is code and not hasattr(load, "__wrapped__")


class Recording(torch.optim.SGD):
    def step(self, closure=None, *, extra=None):
        self.given = closure, extra
        return super().step(closure if extra is None else None)


class Closure:
    def __init__(self, model):
        self.model = model

    def __call__(self, scale=1):
        self.model.zero_grad()
        output = self.model(torch.randn(4, 2))
        loss = scale * output.square().mean() + output.abs().mean().item()
        loss.backward()
        return loss


@pytest.mark.parametrize(
    "form",
    [
        lambda c: c,
        lambda c: c.__call__,
        lambda c: functools.partial(c, 2),
        lambda c: lambda: c(),
        lambda c: torch.enable_grad()(lambda: c()),
    ],
)
def test_a_closure_arrives_as_it_was_passed_and_is_traced(form):
    model = nn.Linear(2, 1)
    optimizer, closure = Recording(model.parameters(), lr=0.01), form(Closure(model))
    with gradlab.watch() as trace:
        for _ in range(3):
            optimizer.step(closure)
            assert optimizer.given[0] is closure
        optimizer.step(extra=model)
    assert optimizer.given[1] is model
    assert [finding.rule for finding in trace.findings(select="graph-cut")] == ["graph-cut"]
    assert not [e for e in trace._record.events if type(e).__name__ in ("Read", "Write", "Edit")]


def warn_in_many_ways():
    x = torch.randn(3, 2, requires_grad=True)
    F.softmax(x)  # from Python, three frames up
    nn.Softmax()(x)  # five frames up
    F.mse_loss(x, x[:, :1])  # two frames up
    x[:1].std(0)  # from C++
    torch.tensor(x)
    torch.optim.SGD([x, x])  # from a patched function
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
        torch.save(1, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()))  # from a function that is patched in place


@pytest.mark.skipif(bool(sys.gettrace()), reason="a debugger or coverage is tracing")
@pytest.mark.parametrize("only_from_here", [False, True])
def test_warnings_keep_their_file_line_and_filters(only_from_here):
    def warned(context):
        with warnings.catch_warnings(record=True) as seen, context:
            warnings.simplefilter("ignore" if only_from_here else "always")
            warnings.filterwarnings("always", module=__name__)
            warn_in_many_ways()
        return [(w.filename, w.lineno, str(w.message)) for w in seen]

    torch.set_warn_always(True)
    try:
        plain, watched = warned(contextlib.nullcontext()), warned(gradlab.watch())
    finally:
        torch.set_warn_always(False)
    assert len(plain) >= 5 and watched == plain


def test_a_traceback_shows_each_of_the_users_lines_once():
    with gradlab.watch(), pytest.raises(IndexError) as raised:
        F.softmax(torch.ones(2), dim=3)
    assert [f.filename for f in traceback.extract_tb(raised.tb)].count(__file__) == 1


def test_the_default_device_can_change_whenever_tracing_resumes():
    """An update by hand resumes it inside `backward`, while the device's mode is off the stack."""
    weight = torch.ones(2, requires_grad=True)
    torch.set_default_device("cpu")
    try:
        with gradlab.watch() as trace:
            for step in range(62):
                (weight - step).square().sum().backward()
                with torch.no_grad():
                    weight -= 0.1 * weight.grad
                weight.grad = None
            torch.set_default_device("meta")
            assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    assert trace.steps == 62 and torch._C._len_torch_function_stack() == 0


def test_overridden_parameters_are_not_called():
    class Scored(nn.Linear):
        def parameters(self, group):
            return [getattr(self, group)]

    with gradlab.watch() as trace:
        model = Scored(2, 1)
        optimizer = torch.optim.SGD(model.parameters("weight"), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            (model(torch.randn(3, 2)) - 1).square().mean().backward()
            optimizer.step()
    assert [(f.rule, f.parameters) for f in trace.findings()] == [
        ("not-optimized", ("model.bias",))
    ]


@pytest.mark.parametrize("updater", ["optimizer", "two optimizers", "hand"])
def test_the_step_limit_outlasts_a_fault_of_gradlabs_own(updater, monkeypatch):
    monkeypatch.setattr(gradients, "whole", lambda *_: 1 / 0)
    weights, done = [nn.Parameter(torch.ones(())) for _ in range(2)], 0
    with pytest.raises(StepLimitReached), watching(step_limit=5) as trace:
        count = {"hand": 0, "optimizer": 1, "two optimizers": 2}[updater]
        optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights[:count]]
        for _ in range(50):
            for optimizer, weight in zip(optimizers or [None], weights, strict=False):
                weight.square().backward()
                if optimizer:
                    optimizer.step()
                done += weight is weights[0]
    assert done == 5 and "ZeroDivisionError" in trace._record.failure


def test_what_a_signal_handler_raises_inside_gradlab_is_still_the_users(monkeypatch):
    def interrupt(*args):
        raise TimeoutError("time is up")

    monkeypatch.setattr(gradients, "whole", lambda *_: signal.raise_signal(signal.SIGINT))
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        with gradlab.watch() as trace, pytest.raises(TimeoutError, match="time is up"):
            nn.Parameter(torch.ones(())).backward()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (trace._record.failure, trace._record.stood_down) == (None, "a signal")


def test_a_patched_layer_compiles_as_it_would_unwatched():
    def graphs(context):
        torch.compiler.reset()
        compiled = []
        layer = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0)
        layer = torch.compile(layer, backend=lambda g, _: compiled.append(g) or g, fullgraph=True)
        with context:
            layer(torch.ones(3, 1, 4)).sum().backward()
        return len(compiled)

    assert graphs(gradlab.watch()) == graphs(contextlib.nullcontext()) == 1


def test_a_closure_that_step_was_not_given_is_said_to_be_unseen():
    class Stored(torch.optim.SGD):
        def step(self):
            return Closure(model)()

    model = nn.Linear(2, 1)
    with gradlab.watch() as trace:
        Stored(model.parameters()).step()
    assert "closure" in trace._record.missed["calls"][0]


class Logging(TorchFunctionMode):
    """A user's mode, which also changes a result, so that its place on the stack matters."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.log.append(getattr(func, "__name__", ""))
        return (torch.sigmoid if func is torch.tanh else func)(*args, **(kwargs or {}))


class Dispatching(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.log.append(str(func))
        return func(*args, **(kwargs or {}))


BLOCKS = {
    "none": lambda log: contextlib.nullcontext(),
    "device": lambda log: torch.device("cpu"),
    "function mode": Logging,
    "dispatch mode": Dispatching,
    "autocast": lambda log: torch.autocast("cpu"),
}
blocks = st.sampled_from(list(BLOCKS))
TRIALS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 999),
        "steps": st.sampled_from([3, 24, 63]),  # traced throughout, then steady, then traced again
        "around": st.fixed_dictionaries(dict.fromkeys(["run", "forward", "step"], blocks)),
        "update": st.sampled_from(["step", "closure", "lbfgs", "hand"]),
        "forward in a pool": st.booleans(),
        "loads on meta": st.booleans(),
    }
)


def run_trial(spec):
    generator, log = torch.Generator().manual_seed(spec["seed"]), []
    shapes = {"weight": (2, 3), "bias": (2,)}
    state = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    torch.save(state, file := io.BytesIO())
    with torch.device("meta" if spec["loads on meta"] else "cpu"):
        model = nn.Linear(3, 2, device="meta")
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"), assign=True)
    kind = (
        functools.partial(torch.optim.LBFGS, max_iter=2)
        if spec["update"] == "lbfgs"
        else torch.optim.Adam
    )
    optimizer = kind(model.parameters(), lr=0.01)

    def block(place):
        return BLOCKS[spec["around"][place]](log)

    def forward():
        with block("forward"):
            return (torch.tanh(model(x)).float() - x[:, :2]).square().mean()

    def closure():
        optimizer.zero_grad()
        loss = pool.submit(forward).result() if spec["forward in a pool"] else forward()
        loss.backward()
        return loss

    with ThreadPoolExecutor(1) as pool, block("run"):
        for _ in range(spec["steps"]):
            x = torch.randn(4, 3, generator=generator)
            with block("step"):
                if spec["update"] in ("closure", "lbfgs"):
                    optimizer.step(closure)
                    continue
                closure()
                if spec["update"] == "step":
                    optimizer.step()
                    continue
                with torch.no_grad():
                    for param in model.parameters():
                        param -= 0.01 * param.grad
    after = torch.tanh(torch.ones(1))  # every block has ended
    return [p.tolist() for p in model.parameters()], after.tolist(), after.device, log


@settings(max_examples=15, derandomize=True, deadline=None, phases=[Phase.generate])
@given(st.lists(TRIALS, min_size=1, max_size=3), st.booleans(), blocks)
def test_threads_modes_device_blocks_and_closures_give_identical_results(trials, at_once, outside):
    def run(context):
        with BLOCKS[outside]([]), context as trace, ThreadPoolExecutor(3) as pool:
            results = list((pool.map if at_once else map)(run_trial, trials))
        assert torch._C._len_torch_function_stack() == 0
        return trace, results

    (_, plain), (trace, watched) = run(contextlib.nullcontext()), run(gradlab.watch())
    assert watched == plain
    assert trace._record.failure is None and trace.steps >= 2
    assert not [str(finding) for finding in trace.findings() if finding.severity != "note"]
