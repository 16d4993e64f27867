"""Runs one of case-a to case-d, here or on several ranks, then draws, writes and shows it."""

import argparse
import io
from pathlib import Path
from typing import Any

import graphviz
import msgspec

import gradlab._cases.options as options
from gradlab._analysis.replay import CHECKS
from gradlab._api.report import judged
from gradlab._rules.catalogue import RULES
from gradlab._support import outputs
from gradlab._teaching import wiring_view
from gradlab._teaching.catalogue import WiringCase
from gradlab._teaching.experiment import Experiment, OptionResult, Plan
from gradlab._teaching.script import measure
from gradlab._trace.model import Stats
from gradlab._trace.record import Job, Record
from gradlab._views import terminal
from gradlab._views.graph import draw_step
from gradlab._views.plots import checks_figure
from gradlab._views.render import render
from gradlab._views.report.lesson import Lesson
from gradlab._views.report.page import report_html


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
    printed = terminal.captured(lambda to: wiring_view.show_experiment(to, experiment, shown))
    lesson = Lesson(case.summary, setting, case.wiring, case.lesson, str(case.script), printed)
    files[page] = report_html(f"{case.name} --backward {shown}", summary, findings, lesson)
    if args.json:
        files[args.json] = outputs.results_json(_document(case, args, experiment))
    outputs.write(files)

    console = terminal.console()
    title = f"{case.name}, {case.summary}"
    wiring_view.show_wiring(console, title, _setting(args, experiment), case.wiring)
    wiring_view.show_experiment(console, experiment, shown)
    terminal.section(console, "What to see", case.lesson)
    terminal.show_files(
        console,
        {
            "report": [page],
            "graph": graphs,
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
    files: dict[Path, str | bytes] = {
        path: drawing.source if path.suffix == ".dot" else render(drawing, path.suffix[1:])
        for path in graphs
    }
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
