"""Switches for the two-loss step, and a view of what they do to its gradients."""

import linecache
import textwrap
from importlib.util import find_spec
from typing import Any

import torch
from IPython.display import display

import gradlab
from course.models import TARGET, X, tiny_models
from course.output import Output
from course.tables import checks, side_by_side

BACKWARD = {
    "loss1": "{0}.backward()",
    "loss2": "{1}.backward()",
    "sum": "({2} + {3}).backward()",
    "twice": "{0}.backward()\n{1}.backward()",
    "retain": "{0}.backward(retain_graph=True)\n{1}.backward()",
}
OPTIMIZERS = {
    "one for both": {"optimizer": "[model.weight, model2.weight]"},
    "one each": {"optimizer": "[model.weight]", "optimizer2": "[model2.weight]"},
    "only model's": {"optimizer": "[model.weight]"},
}


def playground(
    detach: bool = False,
    backward: str = "sum",
    optimizers: str = "one for both",
    weight1: float = 1.0,
    weight2: float = 1.0,
) -> None:
    """Show the switches, set as given, above the step that they describe."""
    first = view(detach, backward, optimizers, weight1, weight2)
    if find_spec("ipywidgets") is None:
        display(Output("For switches: pip install ipywidgets. Arguments work too."), first)
        return
    import ipywidgets as widgets

    slider = {"min": min(0, weight1, weight2), "max": max(2, weight1, weight2), "step": 0.1}
    slider |= {"continuous_update": False, "readout_format": ".1f"}
    buttons = {"style": {"button_width": "auto"}, "layout": {"flex_flow": "row"}}
    switches = [
        widgets.ToggleButtons(options={"off": False, "on": True}, value=detach, **buttons),
        widgets.ToggleButtons(options=list(BACKWARD), value=backward, **buttons),
        widgets.ToggleButtons(options=list(OPTIMIZERS), value=optimizers, **buttons),
        widgets.FloatSlider(weight1, **slider),
        widgets.FloatSlider(weight2, **slider),
    ]
    labels = ("detach", "backward", "optimizers", "loss1 weight", "loss2 weight")
    panel = widgets.VBox(
        [
            widgets.HBox([widgets.Label(label, layout={"width": "7em"}), switch])
            for label, switch in zip(labels, switches, strict=True)
        ]
    )
    no_widgets = "The switches need a running kernel. This is the view that they last gave:"
    display(panel._repr_mimebundle_() | {"text/plain": no_widgets}, raw=True)
    # An ordinary output, not a widget, so it is saved and shows where widgets do not.
    screen = display(first, display_id=True)

    def redraw(change: object) -> None:
        screen.update(view(*(switch.value for switch in switches)))

    for switch in switches:
        switch.observe(redraw, "value")


def view(detach: bool, backward: str, optimizers: str, weight1: float, weight2: float) -> Output:
    """Write the step as code, run that very code under watch, and lay out what happened."""
    for value, choices in ((backward, BACKWARD), (optimizers, OPTIMIZERS)):
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {list(choices)}")
    code = _code(detach, backward, OPTIMIZERS[optimizers], weight1, weight2)
    file = "<step>"
    linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
    model, model2 = tiny_models()
    scope: dict[str, Any] = {
        "SGD": torch.optim.SGD,
        "mse_loss": torch.nn.functional.mse_loss,
        "x": X,
        "target": TARGET,
        "model": model,
        "model2": model2,
    }
    notes = []
    with gradlab.watch(model=model, model2=model2) as trace:
        try:
            exec(compile(code, file, "exec"), scope)
        except RuntimeError as error:
            notes.append(f"RuntimeError: {str(error).partition(' (')[0]}")
    notes += [f"{f.severity}[{f.rule}]: {f.message}" for f in trace.findings()]
    listing = "\n".join(f"{n:2}  {line}" for n, line in enumerate(code.splitlines(), 1))
    said = [Output(textwrap.fill(note, 62, subsequent_indent="  ")) for note in notes]
    return side_by_side((checks(trace), *said, Output(listing)), trace.graph())


def _code(
    detach: bool, backward: str, optimizers: dict[str, str], weight1: float, weight2: float
) -> str:
    terms = [
        name if weight == 1 else f"{weight:g} * {name}"
        for name, weight in (("loss1", weight1), ("loss2", weight2))
    ]
    alone = [term if term.isidentifier() else f"({term})" for term in terms]
    return "\n".join(
        [
            *(f"{name} = SGD({params}, lr=0.01)" for name, params in optimizers.items()),
            *(f"{name}.zero_grad()" for name in optimizers),
            "output = model(x)",
            f"output2 = model2(output{'.detach()' if detach else ''})",
            "loss1 = mse_loss(output, target)",
            "loss2 = mse_loss(output2, target)",
            BACKWARD[backward].format(*alone, *terms),
            *(f"{name}.step()" for name in optimizers),
        ]
    )
