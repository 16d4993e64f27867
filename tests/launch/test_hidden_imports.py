"""`lint-imports` sees only import statements. No import by a module's name may hide a circle."""

import ast
from pathlib import Path

import grimp
import pytest

import gradlab

PACKAGE = Path(gradlab.__file__).parent
IMPORTERS = {"import_module", "_import_module", "__import__", "import_plugin"}


def package_of(module):
    return ".".join(module.split(".")[:2])


def imported_by_name(graph, module, source):
    """The modules of gradlab that the calls in this source may import.

    Where the name is computed, those are all that start as it does (or else that are in the same
    package) and that no import statement reaches, since something must load them.
    """
    for call in ast.walk(ast.parse(source)):
        if not isinstance(call, ast.Call):
            continue
        if ast.unparse(call.func).rpartition(".")[2] not in IMPORTERS:
            continue
        match call.args[0]:
            case ast.Constant(name):
                yield from graph.modules & {name}
                continue
            case ast.JoinedStr([ast.Constant(start), *_]):
                pass
            case _:
                start = f"{package_of(module)}."
        for name in graph.modules:
            if name.startswith(start) and not graph.find_modules_that_directly_import(name):
                yield name


def hidden_circles(sources):
    """Each import by name that leads back to its own module, or to its own package."""
    graph = grimp.build_graph("gradlab", cache_dir=None)
    hidden = {
        (module, name)
        for module, source in sources.items()
        for name in imported_by_name(graph, module, source)
        if name != module
    }
    for module, name in hidden:
        graph.add_import(importer=module, imported=name)
    circles = set()
    for module, name in hidden:
        ours, theirs = package_of(module), package_of(name)
        apart = ours not in (theirs, "gradlab")
        if graph.chain_exists(name, module) or (apart and graph.chain_exists(theirs, ours, True)):
            circles.add((module, name))
    return circles


def test_no_import_by_name_hides_a_circle():
    sources = {}
    for file in PACKAGE.rglob("*.py"):
        if (file.parent / "__init__.py").exists():
            module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
            sources[module.removesuffix(".__init__")] = file.read_bytes()
    assert hidden_circles(sources) == set()


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("gradlab._launch.inheritance", "import_module('gradlab._launch.follower')"),
        ("gradlab._launch.task", "importlib.import_module(f'gradlab._launch.{name}')"),
        ("gradlab._launch.task", "import_module(name)"),
        ("gradlab._launch.rank", "__import__('gradlab._check.request')"),
    ],
)
def test_a_hidden_circle_is_found(module, call):
    assert hidden_circles({module: call})
