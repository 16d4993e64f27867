"""Finds the user's script or module, and runs it as this process's `__main__`."""

import builtins
import os
import runpy
import sys
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from gradlab._support.commands import UsageError
from gradlab._support.secrets import note_arguments

# The script's globals last until the interpreter exits, and so must those of gradlab's launcher.
_main_modules: list[ModuleType] = []


@dataclass(frozen=True)
class Program:
    """A script or a module that was found, with its arguments."""

    argv: tuple[str, ...]
    file: Path
    folder: Path  # first on sys.path
    roots: tuple[Path, ...]  # the user's own code, even if it is installed among libraries
    module: str | None = None

    @property
    def name(self) -> tuple[str, ...]:
        """What stands for it on a command line, without its arguments."""
        return ("-m", self.module) if self.module else self.argv[:1]

    def source(self) -> str:
        """Its text, or "" if that cannot be read. Running it then gives Python's own message."""
        try:
            with tokenize.open(self.file) as file:
                return file.read()
        except (OSError, SyntaxError, UnicodeError):
            return ""

    def run(self) -> None:
        """Run it as `__main__`. Nothing is put back: its threads and exit handlers come later."""
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        _main_modules.extend((sys.modules["__main__"], main))
        sys.modules["__main__"] = main
        if "__mp_main__" in sys.modules:  # multiprocessing's alias, for what workers send back
            sys.modules["__mp_main__"] = main
        sys.argv = list(self.argv)
        note_arguments(self.argv[1:])
        _lead_path(self.folder)
        _yield_to_siblings(self.folder)
        if self.module is not None:
            runpy._run_module_as_main(self.module)  # type: ignore[attr-defined]
            return
        file = str(self.file.absolute())
        loader = SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        exec(compile(self.file.read_bytes(), file, "exec", dont_inherit=True), vars(main))


def find(arguments: Sequence[str]) -> Program:
    """Read `SCRIPT ARGS` or `-m MODULE ARGS`, without running any of the user's code."""
    first, *rest = arguments or [""]
    if first == "-m" and rest:
        return _find_module(rest[0], rest[1:])
    if first.startswith("-m") and first != "-m":
        return _find_module(first[2:], rest)
    if first == "--" and rest:
        first, *rest = rest
    if first in ("", "-", "--", "-m"):
        raise UsageError("name a script or a module, as in `gradlab check train.py`")
    return _find_script(first, rest)


def _find_script(name: str, args: list[str]) -> Program:
    file = Path(name)
    if os.path.isdir(file) and os.path.isfile(file / "__main__.py"):
        file /= "__main__.py"
    if file.suffix == ".ipynb":
        raise UsageError(
            f"{name} is a notebook: there, run `%load_ext gradlab`, then put `%%gradlab` on a cell"
        )
    try:
        if os.path.exists(file) and not file.is_file():
            raise UsageError(f"{name} is not a script file; for a package, use -m")
        file.open("rb").close()
    except OSError as error:
        hint = "; leave out `python`" if file.name.startswith("python") else ""
        if name in ("srun", "mpirun", "mpiexec"):
            hint = f"; put it first, as in `{name} -n 2 gradlab check train.py`"
        raise UsageError(f"cannot read {name}: {error.strerror}{hint}") from None
    return Program((name, *args), file, file.resolve().parent, (Path(os.path.abspath(file)),))


def _find_module(name: str, args: list[str]) -> Program:
    folder = Path.cwd()
    _lead_path(folder)
    top, *parts = name.split(".")
    spec = package = find_spec(top) if top and top != "__main__" else None
    for part in parts:
        spec = _child(spec, part)
    if spec is None or package is None:
        hint = "; for a file, leave out -m" if name.endswith(".py") else ""
        raise UsageError(f"there is no module {name!r}{hint}")
    if spec.submodule_search_locations is not None:
        spec = _child(spec, "__main__")
    if spec is None or spec.origin is None:
        raise UsageError(f"the package {name!r} has no __main__.py: name a module in it")
    roots = package.submodule_search_locations or [spec.origin]
    return Program(("-m", *args), Path(spec.origin), folder, tuple(map(Path, roots)), name)


def _child(parent: ModuleSpec | None, name: str) -> ModuleSpec | None:
    """Find a submodule. Unlike `find_spec`, this does not import the parent, and so torch."""
    if parent is None or parent.submodule_search_locations is None:
        return None
    folders = list(parent.submodule_search_locations)
    spec = PathFinder.find_spec(name, folders)
    if spec is not None and spec.origin is None:  # a namespace package looks itself up again
        spec.submodule_search_locations = [os.path.join(folder, name) for folder in folders]
    return spec


def _lead_path(folder: Path) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)


def _yield_to_siblings(folder: Path) -> None:
    """Forget each imported module that a file in the folder shadows, such as `secrets.py`."""
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        spec = getattr(module, "__spec__", None)
        if top in ("gradlab", "__main__") or spec is None or not spec.has_location:
            continue
        if any(map(os.path.isfile, (folder / f"{top}.py", folder / top / "__init__.py"))):
            del sys.modules[name]
