"""`gradlab.why`: puts into words what live tensors, and a watch if there is one, show."""

from collections.abc import Iterator
from functools import cached_property

from torch import Tensor, nn

from gradlab._analysis.graph import behind, upstream
from gradlab._analysis.reach import Route
from gradlab._analysis.routes import Routes
from gradlab._capture.context import Context
from gradlab._capture.inspection import (
    Scope,
    Subject,
    recorded_params,
    running_watch,
    subject,
    was_differentiated,
)
from gradlab._capture.live import record_loss
from gradlab._capture.state.registry import Registry
from gradlab._capture.torch_internals import no_function_modes
from gradlab._diagnosis.why import Answer, Explainer, cut_off, grad_state, place, route_sentence
from gradlab._support.name_patterns import fold_names
from gradlab._support.wording import quoted
from gradlab._trace.model import UNREAD, ParamId
from gradlab._trace.record import Record

_WATCH = (
    "Under gradlab.watch() or `gradlab check --pdb`, this names lines, and sees what was cleared."
)


def why(target: nn.Module | Tensor, /, *, loss: Tensor | None = None) -> str:
    """Say why the `.grad` of a parameter, a module or any tensor is None, zero or stale just now.

    It reads the graph of `loss`, or else of the losses among your variables, and changes nothing.
    It needs no watch. Under one, or under `gradlab check`, it uses the trace and names lines.
    """
    if not isinstance(target, nn.Module | Tensor):
        problem = f"why takes a module or a tensor, not a {type(target).__name__}"
        if isinstance(target, str):
            problem += ": for a name, use trace.why"
        elif target is None:
            problem += ": pass the tensor itself, not its .grad"
        raise TypeError(problem)
    if not isinstance(loss, Tensor | None):
        raise TypeError(f"loss must be a tensor, without .item(), not a {type(loss).__name__}")
    with no_function_modes():  # or a watch would take this for the training's own use of `.grad`
        scope, watch = Scope(), running_watch()
        name = scope.name(target) or type(target).__name__
        named = [(name, target)] if isinstance(target, Tensor) else [*target.named_parameters(name)]
        if not named:
            return Answer.of([[f"`{name}` has no parameters: ask about a tensor that it returns"]])
        if lazy := [label for label, tensor in named if nn.parameter.is_lazy(tensor)]:
            return Answer.of([[f"`{lazy[0]}` is lazy, and has not been in a forward pass yet"]])
        subjects = [subject(tensor, label, watch) for label, tensor in named]
        return _Question(subjects, loss, scope, watch).answer(name)


def params_in(record: Record, registry: Registry | None, target: object) -> list[ParamId]:
    """A live object's parameters in a trace. If the trace never saw it, its variable names it."""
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


class _LiveLoss:
    """One live loss, and its route to each of the tensors that were asked about."""

    def __init__(self, loss: Tensor, scope: Scope, subjects: list[Subject]) -> None:
        name = scope.name(loss)
        self.tensor, self.name = loss, f"`{name}`" if name else "the loss"
        live = record_loss(loss, [item.tensor for item in subjects], ())
        self.record, self.watched = live.record, live.watched
        reach = Routes(self.record).of_node(live.root)
        self.routes = [Route("unused") if key is None else reach.route(key) for key in live.params]
        if (node := live.nodes[0]) is not None:  # a computed tensor is asked about alone
            sources = upstream(self.record, [live.root], across_cuts=True)
            cuts = sorted((n for n in sources if self.record.nodes[n].kind == "cut"), reverse=True)
            cut = next((cut for cut in cuts if node in behind(self.record, cut)), None)
            if node in upstream(self.record, [live.root]):
                self.routes = [Route("reached")]
            elif cut is not None:
                self.routes = [Route("cut", cut)]
        missed = [
            s.tensor for s, r in zip(subjects, self.routes, strict=True) if r.status == "unused"
        ]
        shapes = {tensor.shape for tensor in missed if isinstance(tensor, nn.Parameter)}
        asked = {id(item.tensor) for item in subjects}
        strays = scope.strays(loss) if shapes else []
        self.is_outdated = any(t.shape in shapes and id(t) not in asked for t in strays)

    @cached_property
    def ran(self) -> bool | None:
        return was_differentiated(self.tensor)

    def sentence(self, index: int) -> str:
        if self.routes[index].status == "unused":
            if not self.tensor.requires_grad:
                return f"{self.name} has no graph at all, so it reaches nothing"
            if self.is_outdated:
                return (
                    f"{self.name} seems to come from an earlier model: it reaches parameters of the"
                    " same shape that none of your models holds. Compute it again"
                )
            if not self.watched or "calls" in self.record.missed:
                causes = "it is unused, behind a cut, or was frozen then"
                return f"{self.name} has no path to it: {causes}"
        return route_sentence(self.record, self.name, self.routes[index])


class _Question:
    """One call of `why`: what the live tensors show, joined with a running watch's explanation."""

    def __init__(
        self, subjects: list[Subject], loss: Tensor | None, scope: Scope, watch: Context | None
    ) -> None:
        self._subjects, self._given, self._scope = subjects, loss, scope
        self._run = watch and Explainer(watch.record)

    def answer(self, name: str) -> Answer:
        """Tensors with the same kind of gradient and the same lines are told of together."""
        groups: dict[tuple[str, ...], list[Subject]] = {}
        for index, item in enumerate(self._subjects):
            kind = _grad_state([item]).rstrip("0123456789.e+-")
            groups.setdefault((kind, *self._lines(index, item)), []).append(item)
        blocks = []
        for (_, *lines), group in groups.items():
            names = fold_names((item.name for item in group), (s.name for s in self._subjects))
            heading = quoted(names if len(groups) > 1 else [name])
            heading += f": `.grad` {_grad_state(group)}"
            if any(item.sharded and not item.opaque for item in group):
                heading += " on this rank"
            blocks.append([heading, *lines])
        if self._run is None and any(item.tensor.requires_grad for item in self._subjects):
            blocks.append([_WATCH])
        return Answer.of(blocks)

    def _lines(self, index: int, item: Subject) -> Iterator[str]:
        tensor, run, param, grad = item.tensor, self._run, item.param, item.grad
        if not tensor.requires_grad:
            yield from self._without_grad(item)
            return
        if not tensor.is_leaf and not tensor.retains_grad:
            made = f"by `{type(tensor.grad_fn).__name__.partition('Backward')[0]}`"
            if run and item.marks.site is not None:
                made = f"at {place(run.record, item.marks.site)}"
            yield f"it is not a leaf: it was computed {made}"
            yield "backward keeps only a leaf's gradient; call `.retain_grad()` on it first"
        if run and tensor.is_leaf:
            yield run.origin(param, grad)
        recorded = run.latest_routes(param) if run and param is not None else []
        if item.sharded and not recorded:
            yield "it is sharded, so only a watched backward pass shows what reaches it"
        elif recorded and (self._given is None or item.sharded):
            yield from recorded
        else:
            yield from self._live_routes(index, item, recorded)
            if (tensor.is_leaf and not run) or (not tensor.is_leaf and tensor.retains_grad):
                yield self._timing(index, item)
        if run and param is not None and grad and (grad.zero or not grad.finite):
            yield from run.findings(param, "zero-gradient" if grad.zero else "non-finite")

    def _without_grad(self, item: Subject) -> Iterator[str]:
        record = self._run.record if self._run else None
        cuts = [cut for cut in item.marks.cuts if record and cut in record.nodes]
        if isinstance(item.tensor, nn.Parameter):
            site = item.marks.frozen_by[0] if item.marks.frozen_by else None
            since = f", since {place(record, site)}" if record and site is not None else ""
            yield f"it is frozen: `requires_grad` is False{since}"
            if item.grad and not item.grad.zero:
                yield "its `.grad` is stale, and an optimizer that holds it would still apply that"
        elif record and cuts:
            yield f"it has no graph: it is {cut_off(record, max(cuts))}"
        elif item.tensor.is_inference():
            yield "it has no graph: it was made under `torch.inference_mode()`"
        else:
            yield "it has no graph: it is an input, was detached, or was computed without grad"

    def _live_routes(self, index: int, item: Subject, recorded: list[str]) -> Iterator[str]:
        yield from (loss.sentence(index) for loss in self._losses)
        if any(loss.watched or loss.routes[index].status != "unused" for loss in self._losses):
            return
        yield from (f"when last traced, {line}" for line in recorded)
        if self._losses and (found := self._dead_ends.get(id(item.tensor))):
            end, detached = found
            twin = f"; `{detached}` is the same tensor without its graph" if detached else ""
            yield f"`{end}` does depend on it, so look at what uses `{end}`{twin}"

    def _timing(self, index: int, item: Subject) -> str:
        """With no watch, a freed graph is the only sign that a backward pass has run."""
        empty = item.grad is None and not item.opaque
        zero = item.grad is not None and item.grad.zero
        routes = [(loss.routes[index].status, loss) for loss in self._losses]
        reaching = [loss for status, loss in routes if status == "reached"]
        if not reaching and (not routes or any(s == "cannot tell" for s, _ in routes)):
            doubt = "it may be from the last backward pass, or an older one"
            if empty:
                doubt = "no backward pass has reached it, or it was cleared since"
            return doubt if routes else f"{doubt}; pass `loss=` to learn more"
        if not reaching:
            return "so backward leaves it None" if empty else "so this is stale, or another loss's"
        loss = max(reaching, key=lambda loss: bool(loss.ran))
        if loss.ran is None:
            return f"cannot tell whether {loss.name} has been through backward"
        if not loss.ran:
            waiting = f"no backward pass yet: the graph of {loss.name} is still whole"
            old = "" if empty else f", so this is {'left over' if zero else 'stale'}"
            return f"{waiting}{old} (unless a pass kept it, by `retain_graph=True`)"
        ran = f"{loss.name} has been through backward"
        if empty:
            ran += ", so it was cleared since, or that pass left it out, as `autograd.grad` does"
        elif zero:
            ran += ": the path carried only zeros, or `.grad` was zeroed since"
        return ran

    @cached_property
    def _losses(self) -> list[_LiveLoss]:
        tensors = self._scope.losses() if self._given is None else [self._given]
        return [_LiveLoss(tensor, self._scope, self._subjects) for tensor in tensors]

    @cached_property
    def _dead_ends(self) -> dict[int, tuple[str, str | None]]:
        return self._scope.dead_ends([loss.tensor for loss in self._losses])


def _grad_state(subjects: list[Subject]) -> str:
    grads = (UNREAD if item.opaque else item.grad for item in subjects)
    return grad_state([grad for grad in grads if grad])
