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
_ADVICE = "No switches below, or an error? They need a running kernel: run this cell again."
# Switches that have lost their kernel would still move, above a view that no longer follows.
_STYLE = "<style>.switches.jupyter-widgets-disconnected { display: none }</style>"
_FIRST_COLOUR, _SECOND_COLOUR = "#89CBF0", "#F2C14E"  # in gradlab's graphs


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
    rows = [
        widgets.HBox([widgets.Label(label, layout={"width": "7em"}), switch])
        for label, switch in zip(labels, switches, strict=True)
    ]
    # The view is a widget too. A reloaded page reconnects widgets, but no ordinary output.
    screen = widgets.Output(outputs=_outputs(first))
    panel = widgets.VBox([widgets.HTML(_STYLE), widgets.VBox(rows).add_class("switches"), screen])
    display(Output(_ADVICE, f'<p style="opacity:0.7">{_ADVICE}</p>'))
    # An editor without widgets, and an exported page, show the first view in their place.
    display(panel._repr_mimebundle_() | _outputs(first)[0]["data"], raw=True)

    def redraw(change: object) -> None:
        screen.outputs = _outputs(view(*(switch.value for switch in switches)))

    for switch in switches:
        switch.observe(redraw, "value")


def _outputs(output: Output) -> tuple[dict[str, Any]]:
    data = {"text/plain": output.text, "text/html": output.html}
    return ({"output_type": "display_data", "data": data, "metadata": {}},)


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
    graph = trace.graph()
    if backward == "loss2":  # now the graph's first loss, which must not look like `loss1`
        graph.body = [line.replace(_FIRST_COLOUR, _SECOND_COLOUR) for line in graph.body]
    return side_by_side((checks(trace), *said, Output(listing)), graph)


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
