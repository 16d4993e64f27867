"""The files that `gradlab copy` and `gradlab lessons` write, by their path in the copy."""

from modulefinder import ModuleFinder
from pathlib import Path

import gradlab._notebooks as notebooks
from gradlab._teaching.catalogue import FOLDER

_NOT_COPIED = ("__pycache__", "gradlab-out", "bugs")


def case_files(script: Path, target: Path) -> dict[Path, bytes]:
    """The script, every module of cases/ that it imports at any remove, and their data."""
    finder = ModuleFinder([str(script.parent), str(FOLDER)])
    finder.run_script(str(script))  # which only reads it
    paths = [Path(file) for module in finder.modules.values() if (file := vars(module)["__file__"])]
    files = {target / path.name: path.read_bytes() for path in paths}
    if "fashion_mnist" in finder.modules:
        files |= _tree(FOLDER / "data", target / "data")
    return files


def course_files(target: Path) -> dict[Path, bytes]:
    """The lessons, their helpers, and the cases that they run."""
    return _tree(Path(notebooks.__file__).parent, target) | _tree(FOLDER, target / "cases")


def _tree(source: Path, target: Path) -> dict[Path, bytes]:
    names = (path.relative_to(source) for path in sorted(source.rglob("*")) if path.is_file())
    return {
        target / name: (source / name).read_bytes()
        for name in names
        if name != Path("__init__.py")
        and not any(part in _NOT_COPIED or part.startswith(".") for part in name.parts)
    }
