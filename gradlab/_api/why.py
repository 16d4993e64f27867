"""`gradlab.why`."""

from torch import Tensor, nn

from gradlab._api.answer import Answer
from gradlab._api.inquiry import Inquiry
from gradlab._capture.inspection import (
    Scope,
    recorded_params,
    running_watch,
    subject,
)
from gradlab._capture.state.registry import Registry
from gradlab._capture.torch_internals import no_function_modes
from gradlab._support.wording import printable
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record


def why(target: nn.Module | Tensor, /, *, loss: Tensor | None = None) -> str:
    """Say why the `.grad` of a parameter, a module or any tensor is None, zero or stale just now.

    It reads the graph of `loss`, or else of the losses among your variables, and changes nothing.
    It needs no watch. Under one, or under `gradlab check`, it uses the trace and names lines.
    """
    if not isinstance(target, nn.Module | Tensor):
        hint = ": for a name, use trace.why" * isinstance(target, str)
        hint += ": pass the tensor itself, not its .grad" * (target is None)
        raise TypeError(f"why takes a module or a tensor, not a {type(target).__name__}{hint}")
    if not isinstance(loss, Tensor | None):
        raise TypeError(f"loss must be a tensor, without .item(), not a {type(loss).__name__}")
    with no_function_modes():  # or a watch would take this for the training's own use of `.grad`
        scope, watch = Scope(), running_watch()
        name = scope.name(target) or type(target).__name__
        named = [(name, target)] if isinstance(target, Tensor) else [*target.named_parameters(name)]
        if not named:
            return Answer(
                printable(f"`{name}` has no parameters: ask about a tensor that it returns")
            )
        lazy = [label for label, tensor in named if nn.parameter.is_lazy(tensor)]
        if lazy:
            return Answer(printable(f"`{lazy[0]}` is lazy, and has not been in a forward pass yet"))
        subjects = [subject(tensor, label, watch) for label, tensor in named]
        return Answer(Inquiry(name, subjects, loss, scope, watch).text())


def params_in(record: Record, registry: Registry | None, target: object) -> list[ParamId]:
    """A live object's parameters in a trace. Where that cannot know it, it goes by its variable."""
    if not isinstance(target, nn.Module | Tensor):
        kind = type(target).__name__
        raise TypeError(f'why takes a name such as "model.fc", a module or a tensor, not a {kind}')
    with no_function_modes():
        if isinstance(target, Tensor) and not target.is_leaf:
            raise LookupError("a trace knows only leaves: for a computed tensor, use gradlab.why")
        if registry is not None and (found := recorded_params(registry, target)):
            return found
        name = Scope().name(target) if registry is None or isinstance(target, Tensor) else None
    keys = record.params_called(name) if name else []
    # A watch knows a module's parameters, so that of a namesake is not the one asked about.
    if keys := [key for key in keys if registry is None or record.params[key].module is None]:
        return keys
    raise LookupError(f"the trace has no parameter of this {type(target).__name__}")
