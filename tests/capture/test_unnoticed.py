"""A watch keeps nothing of the user's alive, runs none of their code, and stays out of tracers."""

import collections
import contextlib
import gc
import io
import weakref

import cloudpickle
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader, Dataset

import gradlab


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def fit(model, optimizer, backward=torch.Tensor.backward, steps=3):
    torch.manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        backward(loss_of(model, torch.randn(4, 2)))
        optimizer.step()
    return [param.tolist() for param in model.parameters()]


def fresh():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"rows": [x]}])
def test_a_batch_dies_when_the_loop_lets_go_of_it(form, no_collector):
    made = []

    class Rows(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            made.append(weakref.ref(x := torch.randn(4, 2)))
            return form(x)

    model, optimizer = fresh()
    with gradlab.watch():
        for batch in DataLoader(Rows(), batch_size=None, collate_fn=lambda b: b):
            if len(made) % 7 < 5:
                optimizer.zero_grad()
                loss_of(model, made[-1]()).backward()
                optimizer.step()
            del batch
            assert [reference for reference in made if reference() is not None] == []


@pytest.mark.parametrize("steps", [1, 3, 25])
def test_weights_that_were_updated_by_hand_die_with_their_function(steps, no_collector):
    def train():
        weight = torch.ones(2, requires_grad=True)
        for _ in range(steps):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
            weight.grad = None
        return weakref.ref(weight)

    with gradlab.watch() as trace:
        assert train()() is None
    assert trace.steps == steps and not trace.findings()
    assert trace.moved(min(steps, 3) - 1) == {"weight": True}


def test_a_model_a_dropped_parameter_and_a_replaced_gradient_die_at_once(no_collector):
    model, optimizer = fresh()
    with gradlab.watch(net=model) as trace:
        fit(model, optimizer)
        grad, freed = weakref.ref(model.weight.grad), []

        def replace(param):
            param.grad = param.grad.clone()
            freed.append(grad() is None)

        model.weight.register_post_accumulate_grad_hook(replace)
        loss_of(model, torch.ones(2)).backward()
        references = [weakref.ref(model), weakref.ref(optimizer.param_groups[0]["params"].pop())]
        del model
        assert freed == [True] and [reference() for reference in references] == [None, None]
    assert "net.weight" in trace.grads()


def counted_run(calls):
    def counting(name):
        def get(self):
            calls[type(self).__name__, name] += 1
            return vars(self)[f"_{name}"]

        return property(get, lambda self, value: vars(self).__setitem__(f"_{name}", value))

    class Loader(DataLoader):
        dataset, num_workers = counting("dataset"), counting("num_workers")

    class Descent(torch.optim.SGD):
        param_groups, state = counting("param_groups"), counting("state")

        def __getattr__(self, name):
            calls["getattr", name] += 1
            raise AttributeError(name)

    class Schedule(torch.optim.lr_scheduler.StepLR):
        last_epoch = counting("last_epoch")

    class Weight(nn.Parameter):
        @property
        def grad(self):
            calls["grad"] += 1
            return super().grad

        @grad.setter
        def grad(self, value):
            torch.Tensor.grad.__set__(self, value)

    class Net(nn.Sequential):
        training = counting("training")

        def parameters(self):
            calls["parameters"] += 1
            return super().parameters()

    torch.manual_seed(0)
    model = Net(nn.Linear(2, 4), nn.Dropout(0.1), nn.Linear(4, 1))
    model[0].weight = Weight(model[0].weight.detach())
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    optimizer = Descent(model.parameters(), lr=0.1)
    schedule = Schedule(optimizer, 10)
    for x in Loader(torch.randn(100, 2), batch_size=4):
        model.zero_grad()
        loss_of(model, x).backward()
        optimizer.step()
        schedule.step()


def test_the_users_properties_and_overrides_run_as_often_as_unwatched():
    plain, watched = collections.Counter(), collections.Counter()
    counted_run(collections.Counter())  # torch wraps `step` on first use
    counted_run(plain)
    with gradlab.watch() as trace:
        counted_run(watched)
    assert watched == plain and len(plain) > 5
    assert trace.steps == 25 and all(trace.moved(1).values()) and not trace.findings()


@pytest.mark.parametrize("overridden", ["scale", "unscale_"])
def test_a_scripts_subclass_is_copied_without_gradlab(overridden):
    def method(self, argument):
        return getattr(torch.amp.GradScaler, overridden)(self, argument)

    kind = type("Scaler", (torch.amp.GradScaler,), {overridden: method, "__module__": "__main__"})
    with gradlab.watch():
        copy = cloudpickle.loads(cloudpickle.dumps(kind("cpu", init_scale=4.0)))
    assert copy.scale(torch.ones(())).item() == 4


@pytest.mark.parametrize("how", ["edited", "assigned"])
def test_a_changed_default_holds_during_the_watch_and_after(how, monkeypatch):
    init = DataLoader.__init__
    monkeypatch.setattr(init, "__defaults__", init.__defaults__)
    monkeypatch.setattr(init, "__kwdefaults__", {**init.__kwdefaults__})
    with gradlab.watch():
        if how == "edited":
            DataLoader.__init__.__kwdefaults__["in_order"] = False
        else:
            DataLoader.__init__.__defaults__ = (5, *init.__defaults__[1:])
        during = DataLoader([0])
    for loader in (during, DataLoader([0])):
        assert (loader.batch_size, loader.in_order) == ((1, False), (5, True))[how == "assigned"]


@pytest.mark.parametrize("options", [{}, {"tracing_mode": "fake"}, {"pre_dispatch": True}], ids=str)
@pytest.mark.parametrize("differentiates", [False, True])
def test_make_fx_records_the_same_graph(options, differentiates):
    def function(weight, x):
        loss = nn.functional.mse_loss((x @ weight).relu(), x)
        return torch.autograd.grad(loss, weight) if differentiates else loss

    def code():
        return make_fx(function, **options)(torch.eye(2, requires_grad=True), torch.ones(3, 2)).code

    with gradlab.watch() as trace:
        watched = code()
        fit(*fresh())
    assert watched == code()
    assert (trace._record.stop_cause, trace.steps, trace.findings()) == (None, 3, [])


def test_export_records_the_same_graph():
    def code():
        return torch.export.export(fresh()[0], (torch.ones(3, 2),)).graph_module.code

    with gradlab.watch() as trace:
        watched = code()
    assert watched == code() and trace._record.stop_cause is None


@pytest.mark.slow
@pytest.mark.parametrize("attribute", [False, True])
def test_compiled_autograd_compiles_the_same_graphs(attribute):
    def run(context):
        graphs = []

        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return graph

        def backward(loss):
            compiler = torch.compile(backend=backend, fullgraph=True)
            with torch._dynamo.compiled_autograd._enable(compiler):
                loss.backward()

        torch.compiler.reset()
        torch._dynamo.compiled_autograd.reset()
        with context as trace:
            return fit(*fresh(), backward), graphs, trace

    *watched, trace = run(gradlab.watch(attribute=attribute))
    assert watched == [*run(contextlib.nullcontext())[:2]] and watched[1]
    assert trace.steps == 3 and not trace.findings()
    assert "a compiled backward pass" in trace._record.unseen


class ClearsItself(torch.optim.SGD):
    def step(self):
        super().step()
        self.zero_grad()


@pytest.mark.parametrize("where", ["after", "inside", "before"])
def test_a_step_that_clears_gradients_is_a_fault_only_before_the_update(where):
    model = nn.Linear(2, 1)
    optimizer = (ClearsItself if where == "inside" else torch.optim.SGD)(model.parameters(), 0.1)
    if where != "inside":
        hooks = {"after": "register_step_post_hook", "before": "register_step_pre_hook"}
        getattr(optimizer, hooks[where])(lambda *_: model.zero_grad())
    with gradlab.watch() as trace:
        for _ in range(25):
            loss_of(model, torch.randn(4, 2)).backward()
            optimizer.step()
    assert [f.rule for f in trace.findings()] == ["gradient-discarded"] * (where == "before")
