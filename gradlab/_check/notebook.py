"""`%%gradlab`: `gradlab check` for one cell of a notebook."""

import argparse
import ast
import builtins
import keyword
import re
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from IPython.core import error as ipython_error
from IPython.display import display
from rich.text import Text

from gradlab._api.trace import Trace
from gradlab._capture.source.ipython import cache_cell, cell_name
from gradlab._capture.state.steps import StepLimitReached
from gradlab._check.report import report
from gradlab._check.request import Request, add_options, require_outputs
from gradlab._check.watch import checking
from gradlab._diagnosis import selection
from gradlab._launch.backups import Backups
from gradlab._launch.messages import AT_LIMIT, Ending, Notice
from gradlab._launch.tracebacks import remove_own_frames
from gradlab._launch.writes import WriteWatcher
from gradlab._support.commands import Parser, UsageError
from gradlab._support.outputs import require_working_folder
from gradlab._support.progress import EXIT_CODE
from gradlab._trace.record import CELL_MAGIC
from gradlab._views.terminal import rendered


def register(shell: Any) -> None:
    def gradlab(line: str, cell: str) -> object:
        __tracebackhide__ = True
        return _check_cell(shell, line, cell)

    gradlab.__doc__ = _parser().format_help()
    shell.register_magic_function(gradlab, "cell")


def _parser() -> Parser:
    parser = Parser(
        prog=CELL_MAGIC,
        description="Run the cell, and name the lines that harm its gradients.",
    )
    parser.add_argument(
        "variable",
        nargs="?",
        type=_variable,
        metavar="NAME",
        help="keep the trace in this variable",
    )
    add_options(parser)
    return parser


def _variable(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise argparse.ArgumentTypeError(f"{name!r} cannot name a variable")
    return name


def _check_cell(shell: Any, line: str, cell: str) -> object:
    __tracebackhide__ = True
    try:
        args = _parser().parse_args(_words(line))
        require_working_folder()
        rules = selection.choose(Path.cwd(), args.select, args.ignore)
        require_outputs(args)
        _require_free(shell, args.variable)
        name, run = _compile(shell, cell)
    except (UsageError, selection.SelectionError) as mistake:
        raise ipython_error.UsageError(str(mistake)) from None
    except SystemExit:  # --help has printed
        return None
    request = replace(Request.of(args, rules, name, CELL_MAGIC), arguments=tuple(sys.argv[1:]))
    hooks, trace, value, error = ExitStack(), None, None, None
    writes = WriteWatcher(Backups.new(), request.outputs, settles=True)
    watch = checking(request, _announce, _display, resumable=True, at_limit=writes.script_stopped)
    try:
        with _uninterrupted():
            if request.steps is not None:
                writes.start()
            trace = hooks.enter_context(watch)
        value = run()
    except BaseException as raised:
        error = raised
    finally:
        with _uninterrupted(), closing(writes):
            hooks.close()
            files = writes.settle()
    if trace is not None:
        trace._data.stopped_early = error is not None
        trace._data.note_error(error)
        if args.variable:
            _keep(shell, args.variable, trace)
        if error is not None:
            remove_own_frames(error)
        status = report(request, trace._data, _ending(error), files, _show, error)
        if status == EXIT_CODE and not isinstance(error, KeyboardInterrupt):
            raise KeyboardInterrupt  # it came while judging, and must stop the cells that follow
    if error is None or isinstance(error, StepLimitReached):
        return value
    raise error


def _words(line: str) -> list[str]:
    words = shlex.shlex(line, posix=True)
    words.whitespace_split, words.escape = True, ""  # a Windows path keeps its backslashes
    try:
        return list(words)
    except ValueError as error:
        raise UsageError(f"cannot read the options: {str(error).lower()}") from None


def _require_free(shell: Any, variable: str | None) -> None:
    """Refuse a name for the trace that is in use. `%%gradlab train` must not replace `train`."""
    if variable and (held := _other_than_a_trace(shell, variable)):
        raise UsageError(
            f"the trace would replace `{variable}`, which holds {held}. Choose another name, or"
            " none: models and optimizers are found without being named"
        )


def _keep(shell: Any, variable: str, trace: Trace) -> None:
    """Store the trace in the variable, or under a longer name if the cell has set that one."""
    name = variable
    while _other_than_a_trace(shell, name):
        name += "_trace"
    shell.user_ns[name] = trace
    if name != variable:
        _display(f"gradlab: the cell set `{variable}` itself, so the trace is in `{name}`")


def _other_than_a_trace(shell: Any, variable: str) -> str | None:
    """What the name stands for, in words, unless it is free or holds a trace."""
    for scope in (shell.user_ns, vars(builtins)):
        if variable in scope:
            kind = type(scope[variable])
            return None if issubclass(kind, Trace) else f"an object of type {kind.__name__}"
    return None


def _compile(shell: Any, cell: str) -> tuple[str, Callable[[], object]]:
    """The cell's name, and a function that runs it and returns its last expression's value."""
    callers = (cell_name(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    number = re.search(r"\d+", next(filter(None, callers), ""))
    count = int(number[0]) if number else shell.execution_count
    # Line numbers must count the magic's line and the blank ones after it, which IPython drops.
    dropped = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = f"# {CELL_MAGIC}\n" + "\n" * dropped + shell.transform_cell(cell)
    name = f"In[{count}]"
    selection.require_valid_comments(source, name)

    file = cache_cell(shell, source, count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    body = shell.compile(tree, file, "exec")
    result = last and shell.compile(ast.Expression(last.value), file, "eval")
    shown = not re.search(r";\s*(#.*)?$", cell.rstrip())

    def run() -> object:
        exec(body, shell.user_global_ns, shell.user_ns)
        value = result and eval(result, shell.user_global_ns, shell.user_ns)
        return value if shown else None

    return name, run


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back an interrupt, which would leave hooks half placed or half removed."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            previous(signal.SIGINT, sys._getframe())


def _ending(error: BaseException | None) -> Ending:
    if error is None:
        return Ending()
    if isinstance(error, StepLimitReached):
        return AT_LIMIT
    if isinstance(error, KeyboardInterrupt):
        return Ending("signal", "by an interrupt", 128 + signal.SIGINT)
    return Ending("failed", f"the cell raised {type(error).__name__}")


def _announce(notices: Iterable[Notice]) -> None:
    for notice in notices:
        _display(notice.text)


def _show(blocks: list[Text], gist: str) -> None:
    _display(rendered(Text("\n\n").join(blocks), colour=True))


def _display(text: str) -> None:
    """Show text as a display: stdout is the cell's own, and Jupyter paints stderr red."""
    display({"text/plain": text}, raw=True)
