"""Runs one of case-a to case-d, here or on several ranks, then draws, writes and shows it."""

import argparse
import io
from pathlib import Path
from typing import Any

import graphviz
import msgspec
from rich.console import Console
from rich.text import Text

import gradlab._cases.options as options
from gradlab._analysis.replay import CHECKS
from gradlab._api.report import judged
from gradlab._rules.catalogue import RULES
from gradlab._support import outputs
from gradlab._support.stderr import say
from gradlab._teaching.catalogue import WiringCase
from gradlab._teaching.experiment import Additivity, Experiment, OptionResult, Plan
from gradlab._teaching.script import measure
from gradlab._trace.model import Stats
from gradlab._trace.record import Job, Record
from gradlab._views import terminal
from gradlab._views.graph import draw_step
from gradlab._views.plots import checks_figure
from gradlab._views.render import NoGraphviz, render
from gradlab._views.report.page import Lesson, report_html

_CALLS = {
    "loss1": "loss1.backward()",
    "loss2": "loss2.backward()",
    "sum": "(loss1 + loss2).backward()",
    "twice": "loss1.backward()\nloss2.backward()",
    "retain": "loss1.backward(retain_graph=True)\nloss2.backward()",
}


def run_wiring(case: WiringCase, args: argparse.Namespace, script_args: list[str]) -> int:
    shown = args.backward or "sum"
    torchviz = args.graph == "torchviz"
    stem = f"{case.name}-{shown}" + ("-torchviz" if torchviz else "")
    graphs = [args.out / f"{stem}.{suffix}" for suffix in ("svg", "png", "dot")]
    figure = args.out / f"{case.name}-{shown}-checks.png"
    page = args.out / "report.html"
    for path in (*graphs, figure):
        outputs.require_file(path)
    outputs.require_output(page, outputs.REPORT)

    chosen = [args.backward] if args.backward else [*options.BACKWARD]
    plan = Plan(case.script, script_args, chosen, args.steps, shown if torchviz else None)
    experiment = _observe(plan, args.processes)

    record = experiment.runs[shown].record
    files = _draw(record, experiment.torchviz, graphs, figure)
    # Every rule, whatever a pyproject.toml above the installed case says.
    summary, findings = judged(Job.of(record), RULES, base=case.script.parent)
    setting = _setting(args, experiment)
    if args.steps > 1:
        setting += f". The graph and the checks are of the first of {args.steps:,} steps"
    printed = terminal.captured(lambda to: _show_experiment(to, experiment, shown))
    lesson = Lesson(case.summary, setting, case.wiring, case.lesson, str(case.script), printed)
    files[page] = report_html(f"{case.name} --backward {shown}", summary, findings, lesson)
    if args.json:
        files[args.json] = outputs.results_json(_document(case, args, experiment))
    outputs.write(files)

    console = terminal.console()
    title = f"{case.name}, {case.summary}"
    _show_wiring(console, title, _setting(args, experiment), case.wiring)
    _show_experiment(console, experiment, shown)
    terminal.section(console, "What to see", case.lesson)
    terminal.show_files(
        console,
        {
            "report": [page],
            "graph": [path for path in graphs if path in files],
            "gradient sizes": [figure],
            "results": [args.json] if args.json else [],
        },
    )
    return 0


def _setting(args: argparse.Namespace, experiment: Experiment) -> str:
    ranks = f"{experiment.world_size} DDP ranks" if experiment.world_size > 1 else "1 process"
    return (
        f"{args.backend}, {ranks}, {experiment.device}, {args.dtype}, {args.init} weights,"
        f" batch of {args.batch_size}"
    )


def _observe(plan: Plan, processes: int) -> Experiment:
    first, *others = measure("gradlab._teaching.observe:observe", plan, processes, Experiment)
    first.ranks_agree = all(_whole_gradients(other) == _whole_gradients(first) for other in others)
    for option, run in first.runs.items():
        shares = [run.losses, *(other.runs[option].losses for other in others)]
        run.losses = [sum(step) / processes for step in zip(*shares, strict=True)]
    return first


def _whole_gradients(experiment: Experiment) -> list[object]:
    return [grad and grad.raw for run in experiment.runs.values() for grad in run.grads(3).values()]


def _draw(
    record: Record, torchviz: str | None, graphs: list[Path], figure: Path
) -> dict[Path, str | bytes]:
    drawing: Any = graphviz.Source(torchviz) if torchviz else draw_step(record)
    files: dict[Path, str | bytes] = {p: drawing.source for p in graphs if p.suffix == ".dot"}
    try:
        files |= {path: render(drawing, path.suffix[1:]) for path in graphs if path not in files}
    except NoGraphviz as missing:
        say(f"gradlab: {missing}")
    image = io.BytesIO()
    checks_figure(record).savefig(image, format="png")
    return files | {figure: image.getvalue()}


def _document(case: WiringCase, args: argparse.Namespace, experiment: Experiment) -> dict[str, Any]:
    additivity = experiment.additivity
    return {
        "case": case.name,
        "backend": args.backend,
        "world_size": experiment.world_size,
        "ranks_agree": experiment.ranks_agree,
        "device": experiment.device,
        "wrappers": experiment.wrappers,
        **{key: getattr(args, key) for key in ("batch_size", "steps", "init", "dtype")},
        "additivity": additivity and msgspec.to_builtins(additivity) | {"holds": additivity.holds},
        "runs": {option: _run_entry(run) for option, run in experiment.runs.items()},
    }


def _run_entry(run: OptionResult) -> dict[str, Any]:
    checks = {
        str(check): {name: grad and _grad_entry(grad) for name, grad in run.grads(check).items()}
        for check in CHECKS
    }
    return {"error": run.error, "checks": checks, "moved": run.moved(), "losses": run.losses}


def _grad_entry(grad: Stats) -> dict[str, Any]:
    return {key: getattr(grad, key) for key in ("sum", "norm", "absmax", "head", "zero", "finite")}


def _show_wiring(console: Console, title: str, setting: str, wiring: str) -> None:
    console.print(Text(title, "bold"))
    console.print(Text(setting, "dim"))
    console.print()
    for line in wiring.splitlines():
        console.print(Text(f"  {line}".rstrip()))


def _show_experiment(console: Console, experiment: Experiment, shown: str) -> None:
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
