"""The terminal view of case-a to case-d."""

from rich.console import Console
from rich.text import Text

from gradlab._teaching.experiment import Additivity, Experiment, OptionResult
from gradlab._trace.model import Stats
from gradlab._views import terminal

_CALLS = {
    "loss1": "loss1.backward()",
    "loss2": "loss2.backward()",
    "sum": "(loss1 + loss2).backward()",
    "twice": "loss1.backward()\nloss2.backward()",
    "retain": "loss1.backward(retain_graph=True)\nloss2.backward()",
}


def show_wiring(console: Console, title: str, setting: str, wiring: str) -> None:
    console.print(Text(title, "bold"))
    console.print(Text(setting, "dim"))
    console.print()
    for line in wiring.splitlines():
        console.print(Text(f"  {line}".rstrip()))


def show_experiment(console: Console, experiment: Experiment, shown: str) -> None:
    """The four checks of option `shown`, then whatever else was measured."""
    runs = experiment.runs
    _show_checks(console, shown, runs[shown])
    if experiment.world_size > 1:
        verdict = "the same" if experiment.ranks_agree else "DIFFERENT"
        console.print(f"At Check3 the {experiment.world_size} ranks hold {verdict} gradients.")
    if len(runs) > 1:
        _show_options(console, runs, _samples(runs[shown]))
    for option, run in runs.items():
        if run.error:
            terminal.section(console, f"`{option}` fails; `gradlab run retain-graph` has the cures")
            terminal.quote(console, run.error)
    if experiment.additivity:
        _show_additivity(console, runs, experiment.additivity)
    if any(run.losses for run in runs.values()):
        _show_training(console, runs)


def _show_checks(console: Console, option: str, run: OptionResult) -> None:
    call = _CALLS[option].replace("\n", "; ")
    terminal.section(console, f"The sum of each .grad through one step, with {call}")
    checks = [run.grads(check) for check in (1, 2, 3, 4)]
    moved = run.moved()
    rows = []
    for name in checks[2]:
        cells = [_sum(grads[name]) if name in grads else Text("-", "dim") for grads in checks]
        rows.append([Text(name), *cells, Text("yes") if name in moved else Text("no", "dim")])
    columns = ["Check1\nzero_grad", "Check2\nforward", "Check3\nbackward", "Check4\nstep"]
    terminal.table(console, ["parameter", *columns, "weights\nmoved"], rows)

    console.print("\nFirst values at Check3:")
    samples = _samples(run)
    for name in samples:
        grad = checks[2][name]
        values = " ".join(f"{value:.4e}" for value in grad.head) if grad else "None"
        console.print(Text(f"{name:{max(map(len, samples))}}  {values}"))

    grads = {name: grad for name, grad in checks[2].items() if grad}
    if not all(grad.finite for grad in grads.values()):
        console.print("\nSome gradients overflowed this dtype. Try --init xavier or a wider dtype.")
    elif checks[3] and any(not grad.zero and name not in moved for name, grad in grads.items()):
        console.print(
            "\nSome weights have a gradient and did not move: in this dtype, Adam's squared"
            " gradient overflowed or its update was rounded away."
        )


def _show_options(console: Console, runs: dict[str, OptionResult], samples: list[str]) -> None:
    terminal.section(console, "Five ways to call backward: the first value of .grad at Check3")
    rows = []
    for option, run in runs.items():
        grads = run.grads(3)
        label = Text.assemble((f"{option:7}", "bold"), _CALLS[option].replace("\n", "\n" + " " * 7))
        cells = [Text("error", "red") if run.error else _first(grads[name]) for name in samples]
        rows.append([label, *cells])
    terminal.table(console, ["--backward", *samples], rows)


def _show_additivity(console: Console, runs: dict[str, OptionResult], result: Additivity) -> None:
    terminal.section(console, "Gradients add: grad(sum) = grad(loss1) + grad(loss2)")
    samples = _samples(runs["sum"])
    for name in samples:
        total, *parts = (_first(runs[key].grads(3)[name]) for key in ("sum", "loss1", "loss2"))
        label = f"{name:{max(map(len, samples))}}  "
        sign = " = " if result.holds else " vs "
        console.print(Text.assemble(label, total, sign, Text(" + ").join(parts)))
    console.print(
        Text.assemble(
            ("Holds", "green") if result.holds else ("Does not hold", "bold red"),
            f" over all {result.values:,} values: worst relative gap {result.gap:.2g},"
            f" tolerance {result.tolerance:.2g}.",
        )
    )


def _show_training(console: Console, runs: dict[str, OptionResult]) -> None:
    curves = {option: run.losses for option, run in runs.items() if run.losses}
    last = max(map(len, curves.values())) - 1
    steps = sorted({last * quarter // 4 for quarter in range(5)})
    terminal.section(console, "Training on: the loss that each option minimises, on each batch")
    terminal.table(
        console,
        ["--backward", *(f"step {step + 1}" for step in steps)],
        ([option, *(f"{curve[step]:.4e}" for step in steps)] for option, curve in curves.items()),
    )


def _samples(run: OptionResult) -> list[str]:
    """The first parameter of each model, to stand for the rest."""
    first: dict[str, str] = {}
    for name in run.grads(3):
        first.setdefault(name.partition(".")[0], name)
    return list(first.values())


def _sum(grad: Stats | None) -> Text:
    if grad is None:
        return Text("None", "dim")
    if grad.zero:
        return Text("all zero", "yellow")
    return Text(f"{grad.sum:.4e}", "" if grad.finite else "red")


def _first(grad: Stats | None) -> Text:
    return Text("None", "dim") if grad is None else Text(f"{grad.head[0]:.4e}")
