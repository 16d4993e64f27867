"""Puts into words what live tensors, and a watch if there is one, show of their gradients."""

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
    was_differentiated,
)
from gradlab._capture.live import record_loss
from gradlab._diagnosis.so_far import RunSoFar
from gradlab._diagnosis.why import cut_off, grad_state, place
from gradlab._support.name_patterns import fold_names
from gradlab._support.wording import listing, printable

_WATCH = (
    "Under gradlab.watch() or `gradlab check --pdb`, this names lines, and sees what was cleared."
)


class _Loss:
    """One live loss, and its route to each subject."""

    def __init__(self, loss: Tensor, name: str | None, subjects: list[Subject]) -> None:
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

    @cached_property
    def ran(self) -> bool | None:
        return was_differentiated(self.tensor)

    def sentence(self, index: int) -> str:
        status, cut, reason = self.routes[index]
        if status == "reached":
            return f"{self.name} reaches it"
        if status == "cannot tell":
            return f"cannot tell whether {self.name} reaches it: {reason}"
        if cut is not None:
            known = self.record.nodes[cut].site is not None
            return f"{self.name} is {cut_off(self.record, cut) if known else 'cut off by a detach'}"
        if status == "frozen":
            return f"it was frozen when {self.name} was computed"
        if not self.tensor.requires_grad:
            return f"{self.name} has no graph at all, so it reaches nothing"
        if self.watched and "calls" not in self.record.missed:
            return f"{self.name} does not depend on it"
        return f"{self.name} has no path to it: it is unused, behind a cut, or was frozen then"


class Inquiry:
    """One call of `why`. Subjects with the same story are told of together."""

    def __init__(
        self,
        name: str,
        subjects: list[Subject],
        loss: Tensor | None,
        scope: Scope,
        watch: Context | None,
    ) -> None:
        self._name, self._subjects, self._given, self._scope = name, subjects, loss, scope
        self._run = watch and RunSoFar(watch.record)

    def text(self) -> str:
        stories: dict[tuple[str, ...], list[Subject]] = {}
        for index, item in enumerate(self._subjects):
            kind = grad_state([item.grad] if item.grad else []).rstrip("0123456789.e+-")
            stories.setdefault((kind, *self._story(index, item)), []).append(item)
        blocks = [[self._headline(group), *story] for (_, *story), group in stories.items()]
        if self._run is None and any(item.tensor.requires_grad for item in self._subjects):
            blocks.append([_WATCH])
        return "\n\n".join("\n  ".join(map(printable, block)) for block in blocks)

    def _headline(self, group: list[Subject]) -> str:
        patterns = fold_names((item.name for item in group), (s.name for s in self._subjects))
        whole = len(group) == len(self._subjects)
        names = listing([f"`{pattern}`" for pattern in ([self._name] if whole else patterns)])
        if any(item.opaque for item in group):
            return f"{names}: `.grad` is set, but its values cannot be read"
        state = grad_state([item.grad for item in group if item.grad])
        return f"{names}: `.grad` {state}" + " on this rank" * any(s.sharded for s in group)

    def _story(self, index: int, item: Subject) -> Iterator[str]:
        tensor, run = item.tensor, self._run
        if not tensor.requires_grad:
            yield from self._without_grad(item)
            return
        if not tensor.is_leaf and not tensor.retains_grad:
            made = f"by `{type(tensor.grad_fn).__name__.partition('Backward')[0]}`"
            if run and item.marks.site is not None:
                made = f"at {place(run.record, item.marks.site)}"
            yield f"it is not a leaf: it was computed {made}"
            yield "backward keeps only a leaf's gradient; call `.retain_grad()` on it first"
        watched = run is not None and tensor.is_leaf
        if run and watched:
            yield from run.origin(item.param, item.grad)
        recorded = run.routes(item.param) if run and item.param is not None else []
        if item.sharded and not recorded:
            yield "it is sharded, so only a watched backward pass shows what reaches it"
        elif recorded and (self._given is None or item.sharded):
            yield from recorded
        else:
            yield from self._live_routes(index, item, recorded)
            if not watched and (tensor.is_leaf or tensor.retains_grad):
                yield self._timing(index, item)
        if (
            run
            and item.param is not None
            and (grad := item.grad)
            and (grad.zero or not grad.finite)
        ):
            yield from run.findings(item.param, "zero-gradient" if grad.zero else "non-finite")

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
            return doubt + "; pass `loss=` to learn more" * (not routes)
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
            return (
                f"{ran}, so it was cleared since, or that pass left it out, as `autograd.grad` does"
            )
        if zero:
            return f"{ran}: the path carried only zeros, or `.grad` was zeroed since"
        return ran

    @cached_property
    def _losses(self) -> list[_Loss]:
        tensors = self._scope.losses() if self._given is None else [self._given]
        return [_Loss(tensor, self._scope.name(tensor), self._subjects) for tensor in tensors]

    @cached_property
    def _dead_ends(self) -> dict[int, tuple[str, str | None]]:
        return self._scope.dead_ends([loss.tensor for loss in self._losses])
