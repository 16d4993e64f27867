"""Chooses, among the variables that lead to one object, the name that a person would type."""

import ast
import functools
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator

import executing
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlab._capture.source.namespace import Variable, is_a, parameter_names, variables
from gradlab._capture.source.running import RunningSource, syntax_nodes
from gradlab._capture.source.sites import Sites
from gradlab._capture.source.wrappers import unwrapped
from gradlab._capture.torch_internals import CHILDREN, children_of, parameters_of

_SEARCH_DEPTH = 3
_INSIDE_ACCELERATE = re.compile(r"\._(models|optimizers)\[")
_KEY = re.compile(r"\[.*?\]")


class Names:
    """The variables on this thread's stack, each with a name to offer for what it holds."""

    def __init__(self, sites: Sites) -> None:
        frames = sites.user_frames()
        self._in_library = sites.in_library
        # Apart, so that what a library reaches first still gets its path from the user's variable.
        own = [frame for frame in frames if not sites.in_library(frame)]
        foreign = [frame for frame in frames if sites.in_library(frame)]
        found = (*variables(own, _SEARCH_DEPTH), *variables(foreign, _SEARCH_DEPTH))
        self._found = [v for v in found if not _INSIDE_ACCELERATE.search(v.path)]

    def of_models(self, in_use: Callable[[Tensor], bool]) -> Iterator[tuple[nn.Module, str]]:
        """The modules with a parameter in use that are no mere children, best name first."""
        modules = [v for v in self._found if is_a(v.value, nn.Module) and CHILDREN in vars(v.value)]
        at_path = {variable.path: variable.value for variable in modules}
        children = {f"{v.path}.{name}" for v in modules for name in _children(v.value)}
        called = {id(v.value) for v in modules if v.path not in children and _is_called(v)}
        ranked = []
        for variable in modules:
            module, foreign = variable.value, self._in_library(variable.frame)
            if variable.path in children or (foreign and _is_passed_around(variable)):
                continue
            params = list(nn.Module.parameters(module))
            if any(map(in_use, params)):
                # A bare container only bundles models that may have better names of their own.
                bundle = is_a(module, nn.ModuleList | nn.ModuleDict)
                bundle = bundle or _parts_have_shortcuts(variable, at_path)
                bundle = bundle or _holds_a_peer(module, called)
                vague = variable.path == "self" or unwrapped(module) is not module
                rank = (_is_private(variable), foreign, _is_loop_variable(variable), bundle)
                length = (variable.depth, "[" in variable.path, vague)
                ranked.append(((*rank, -len(params), *length), variable))
        kinds = Counter({id(v.value): _kind(v.value) for _, v in ranked}.values())
        for _, variable in sorted(ranked, key=lambda pair: pair[0]):
            kind = _kind(variable.value)
            by_class = _is_private(variable) and kinds[kind] == 1
            yield variable.value, kind if by_class else _short(variable)

    def of_tensors(self) -> Iterator[tuple[Tensor, str]]:
        """Best name first. The user's path says whose tensor it is, and a library's does not."""
        found = [variable for variable in self._found if is_a(variable.value, Tensor)]
        found.sort(key=lambda v: (_is_private(v), self._in_library(v.frame), _is_alias(v)))
        return ((variable.value, _short(variable)) for variable in found)

    def of_optimizers(self) -> Iterator[tuple[Optimizer, str]]:
        """Best name first."""

        def rank(variable: Variable) -> tuple[int, ...]:
            name, foreign = _short(variable), self._in_library(variable.frame)
            vague = _is_alias(variable) or variable.path == "self" or (foreign and "[" in name)
            return _is_private(variable), vague, name.count(".") + name.count("["), foreign

        found = [variable for variable in self._found if is_a(variable.value, Optimizer)]
        return ((variable.value, _short(variable)) for variable in sorted(found, key=rank))


def loss_variables(sites: Sites, only: Container[str] | None = None) -> Iterator[Variable]:
    """The variables that could name a loss. The fields of a library's own records name none.

    Those that a finished loop left behind, as one that logs the losses does, come last.
    """
    for variable in sorted(variables(sites.user_frames(), 1, only), key=_is_left_by_a_loop):
        name = variable.path.removeprefix("self.")
        if "." not in _KEY.sub("", name) or not sites.in_library(variable.frame):
            yield variable if name is variable.path else variable._replace(path=name)


def _children(module: nn.Module) -> list[str]:
    return [*children_of(module).keys()]


def _kind(module: nn.Module) -> str:
    return type(unwrapped(module)).__name__


def _parts_have_shortcuts(variable: Variable, at_path: dict[str, nn.Module]) -> bool:
    """Whether `agent.policy.actor` is also `agent.actor`, and so for all that the policy trains."""
    holder, module = variable.path.rpartition(".")[0], variable.value
    return not parameters_of(module) and all(
        at_path.get(f"{holder}.{name}") is child
        for name, child in children_of(module).items()
        if child is not None and next(nn.Module.parameters(child), None) is not None
    )


def _holds_a_peer(module: nn.Module, called: set[int]) -> bool:
    """Whether the code calls both it and a model in it, as in `objective(model(x), y)`."""
    parts = (part for part in nn.Module.modules(unwrapped(module)) if id(part) in called)
    return id(module) in called and any(part is not unwrapped(module) for part in parts)


def _is_called(variable: Variable) -> bool:
    calls = _called_names(RunningSource.for_frame(variable.frame))
    return variable.path in calls and not _is_loop_variable(variable)


@functools.lru_cache(maxsize=64)
def _called_names(source: executing.Source) -> set[str]:
    functions = (node.func for node in syntax_nodes(source) if isinstance(node, ast.Call))
    return {ast.unparse(f) for f in functions if isinstance(getattr(f, "value", f), ast.Name)}


def _is_private(variable: Variable) -> bool:
    """Whether it leads through an object's insides, as `trainer._connector.model` does."""
    _, *attributes = _KEY.sub("", variable.path).split(".")
    return len(attributes) > 1 and any(name.startswith("_") for name in attributes)


def _is_passed_around(variable: Variable) -> bool:
    """A library's word for any model, which says less than the model's class."""
    return variable.path != "self" and not variable.path.startswith("self.")


def _is_alias(variable: Variable) -> bool:
    """A loop variable or a helper's argument says less than the name that it stands in for."""
    return variable.path in parameter_names(variable.frame) or _is_loop_variable(variable)


def _is_loop_variable(variable: Variable) -> bool:
    """Or is reached through one, and so is something else in the loop's next round."""
    root = _KEY.sub("", variable.path).partition(".")[0]
    return root in _loop_variables(RunningSource.for_frame(variable.frame))


def _is_left_by_a_loop(variable: Variable) -> bool:
    if variable.depth or not is_a(variable.value, Tensor):
        return False
    loops = _loop_variables(RunningSource.for_frame(variable.frame)).get(variable.path, ())
    return bool(loops) and not any(variable.frame.f_lineno in lines for lines in loops)


@functools.lru_cache(maxsize=64)
def _loop_variables(source: executing.Source) -> dict[str, list[range]]:
    """Each with the lines of its loops."""
    found: dict[str, list[range]] = {}
    for node in syntax_nodes(source):
        if isinstance(node, ast.For):
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            for name in ast.walk(node.target):
                if isinstance(name, ast.Name):
                    found.setdefault(name.id, []).append(lines)
    return found


def _short(variable: Variable) -> str:
    if variable.path == "self":
        return type(variable.value).__name__
    return variable.path.removeprefix("self.")
