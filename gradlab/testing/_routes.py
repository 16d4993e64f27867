"""`assert_reaches` and `assert_isolated`.

Live objects, or names in a trace, become a question about a recorded graph. Each answer to it is
the text of a failure, or None.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from gradlab._analysis.graph import graph_inputs, walk
from gradlab._analysis.graph.ops import CHECKPOINT
from gradlab._analysis.reach import HIDDEN, OPAQUE, Reach, Route
from gradlab._analysis.routes import Routes
from gradlab._api.trace import Trace
from gradlab._capture.distributed.dtensors import is_dtensor
from gradlab._capture.live import record_loss
from gradlab._support.files import working_folder
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.model import NodeId, ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.places import short_path
from gradlab.testing._shared import checked_trace

Target = nn.Module | Tensor | str | Iterable[nn.Module | Tensor | str]
_WATCH = "For source lines, run the forward pass in gradlab.watch() or with gradlab_trace."
_ENDS = 8  # steps shown at each end of a long path
_LISTED = 5


@dataclass(frozen=True)
class _RouteQuestion:
    """Whether one loss reaches some parameters, with the recorded graph that answers it."""

    record: Record
    loss: str
    reach: Reach
    target: str
    params: list[tuple[str, ParamId | None]]  # trainable; None for one that the record lacks
    watched: bool = True

    def route(self, param: ParamId | None) -> Route:
        if param is not None:
            return self.reach.route(param)
        hidden = HIDDEN[CHECKPOINT] in self.reach.hidden.values()
        return Route("cannot tell", reason=HIDDEN[CHECKPOINT]) if hidden else Route("unused")


def assert_reaches(loss: Tensor | str, target: Target, *, trace: Trace | None = None) -> None:
    """Assert that the loss sends gradient to every trainable parameter of the target.

    Pass a tensor and a module, a parameter or several; or pass their names, and a `trace`.
    In a trace, a parameter counts as reached if any recorded backward pass reached it.

    It reads the graph and runs no backward pass, so a path that carries zeros still counts. It
    fails, and says so, where a compiled region or a reentrant checkpoint hides the answer.
    """
    __tracebackhide__ = True
    if failure := _unreached(_question(loss, target, trace)):
        raise AssertionError(failure)


def assert_isolated(loss: Tensor | str, target: Target, *, trace: Trace | None = None) -> None:
    """Assert that the loss sends gradient to no parameter of the target.

    The arguments and limits are those of `assert_reaches`. A failure shows the path.
    A frozen target, or a loss with no graph, would pass whatever the code did: ValueError.
    """
    __tracebackhide__ = True
    if failure := _leak(_question(loss, target, trace)):
        raise AssertionError(failure)


def _question(loss: object, target: object, trace: object) -> _RouteQuestion:
    several = isinstance(target, Iterable) and not isinstance(target, str | Tensor | nn.Module)
    targets: list[object] = list(target) if several else [target]  # type: ignore[call-overload]
    if not targets:
        raise ValueError("target is empty, so nothing would be checked")
    asked = _live(loss, targets) if trace is None else _recorded(loss, targets, trace)
    if not asked.params:
        raise ValueError(
            f"{asked.target} has no trainable parameters, so nothing would be checked;"
            " to test that it is frozen, assert on requires_grad"
        )
    return asked


def _live(loss: object, targets: list[object]) -> _RouteQuestion:
    if isinstance(loss, str) or any(isinstance(target, str) for target in targets):
        raise TypeError("names need a trace to look them up in: pass trace=...")
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, without .item(), not {type(loss).__name__}")
    owners: dict[Tensor, tuple[object, str]] = {}
    for target in targets:
        if isinstance(target, nn.Module):
            owners |= {param: (target, f".{name}") for name, param in target.named_parameters()}
        elif not isinstance(target, Tensor):
            raise TypeError(f"target must hold modules or parameters, not {type(target).__name__}")
        elif not target.is_leaf:
            raise ValueError("target is a computed tensor: pass a module or its parameters")
        else:
            owners[target] = (target, "")
    params = [param for param in owners if param.requires_grad]
    live = record_loss(loss, params, [loss, *targets])
    if not live.watched and any(map(is_dtensor, params)):
        raise ValueError("sharded parameters are not in the graph: use gradlab.watch() and names")

    def called(value: object) -> str:
        return live.names.get(id(value), type(value).__name__)

    named = [
        (called(owners[param][0]) + owners[param][1], key)
        if key is None or live.record.params[key].name.startswith("tensor#")
        else (live.record.params[key].name, key)
        for param, key in zip(params, live.params, strict=True)
    ]
    label = f"`{live.names[id(loss)]}`" if id(loss) in live.names else "the loss"
    whole = _listed(map(called, targets)) if all(id(t) in live.names for t in targets) else ""
    reach = Routes(live.record).of_node(live.root)
    return _RouteQuestion(live.record, label, reach, whole or "the target", named, live.watched)


def _recorded(loss: object, targets: list[object], trace: object) -> _RouteQuestion:
    record = checked_trace(trace)._record
    names = [target for target in targets if isinstance(target, str)]
    if not isinstance(loss, str) or len(names) < len(targets):
        raise TypeError('with a trace, pass names such as "kl" and "vae.encoder"; or drop trace=')
    reach = Routes(record).called(loss)
    keys = dict.fromkeys(key for name in names for key in record.params_called(name))
    params = [(record.params[key].name, key) for key in keys if record.params[key].trainable]
    return _RouteQuestion(record, f"`{loss}`", reach, _listed(names), list(params))


def _listed(names: Iterable[str], limit: int = 3) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:limit]) + (
        f" and {len(quoted) - limit} more" if quoted[limit:] else ""
    )


def _unreached(asked: _RouteQuestion) -> str | None:
    routes = [(name, asked.route(key)) for name, key in asked.params]
    lost = [pair for pair in routes if pair[1].status not in ("reached", "cannot tell")]
    if not lost:
        return _unknown(asked)
    by_cause: dict[tuple[str, ...], list[str]] = {}
    for name, route in lost:
        by_cause.setdefault(tuple(_cause(asked, route)), []).append(name)
    lines = [f"{asked.loss} does not reach {_share(asked, len(lost))}"]
    for cause, names in by_cause.items():
        lines += ["", f"  {listing(names, _LISTED)}", *cause]
    return _joined(asked, lines)


def _cause(asked: _RouteQuestion, route: Route) -> list[str]:
    if route.cut is not None:
        cut = asked.record.nodes[route.cut]
        at = " at" if cut.site is not None else ""
        return [f"  cut off by {cut.op}{at}", *_source(asked.record, cut.site)]
    if route.status == "frozen":
        return ["  frozen: `requires_grad` was False when the loss used them"]
    if route.reason:
        return [f"  {route.reason}"]
    if asked.watched:
        return ["  no path leads there, and no cut was seen"]
    return ["  no path leads there: unused, frozen at the time, or behind a cut"]


def _leak(asked: _RouteQuestion) -> str | None:
    record, roots = asked.record, sorted(asked.reach.nodes)
    if all(record.nodes[root].kind == "value" for root in roots):
        raise ValueError(
            f"{asked.loss} has no graph and trains nothing at all, so nothing would be checked"
        )
    reached: dict[ParamId | None, str] = {
        key: name for name, key in asked.params if asked.route(key).status == "reached"
    }
    if not reached:
        return _unknown(asked)
    lines = [f"{asked.loss} reaches {_share(asked, len(reached))}"]
    lines += ["", f"  {listing(list(reached.values()), _LISTED)}"]
    for through_opaque in (False, True):
        came_from = _walk(record, roots, through_opaque)
        leaves = (n for n in came_from if (p := record.nodes[n].param) is not None and p in reached)
        path = list(itertools.islice(leaves, 1))
        if path:
            while (previous := came_from[path[-1]]) is not None:
                path.append(previous)
            end = reached[record.nodes[path[0]].param]
            lines += ["", f"  the shortest path, from {asked.loss} back to {end}:"]
            lines += _steps(record, path[:0:-1])
            break
    return _joined(asked, lines)


def _walk(record: Record, roots: list[NodeId], through_opaque: bool) -> dict[NodeId, NodeId | None]:
    """Each node that gradient reaches, nearest first, and the node that it comes from."""

    def inputs(key: NodeId) -> list[NodeId]:
        is_opaque = record.nodes[key].op in OPAQUE
        return graph_inputs(record, key) if through_opaque or not is_opaque else []

    return walk(roots, through=inputs)


def _steps(record: Record, path: list[NodeId]) -> list[str]:
    """Operations on one source line make one step."""

    def line_of(key: NodeId) -> object:
        site = record.nodes[key].site
        return key if site is None else (record.sites[site].file, record.sites[site].line)

    steps = []
    for _, group in itertools.groupby(path, line_of):
        nodes = [record.nodes[key] for key in group]
        ops = dict.fromkeys(node.call or node.op.partition("Backward")[0] for node in nodes)
        steps.append(_source(record, nodes[0].site, ", ".join(ops)))
    if len(steps) > 2 * _ENDS + 1:
        steps[_ENDS:-_ENDS] = [[f"    ... {len(steps) - 2 * _ENDS} more steps"]]
    return [line for step in steps for line in step]


def _source(record: Record, key: SiteId | None, ops: str = "") -> list[str]:
    if key is None:
        return [f"    {ops}"] if ops else []
    site = record.sites[key]
    text = record.sources.get(site.file, {}).get(site.line, "").strip()
    place = f"    {short_path(site.file, working_folder())}:{site.line}"
    if ops:
        place += f" ({ops})"
    return [place, f"      {text}"] if text else [place]


def _unknown(asked: _RouteQuestion) -> str | None:
    routes = [(name, asked.route(key)) for name, key in asked.params]
    doubts = [(name, route.reason) for name, route in routes if route.status == "cannot tell"]
    if not doubts:
        return None
    lines = [f"cannot tell whether {asked.loss} reaches {_share(asked, len(doubts))}"]
    lines += ["", f"  {listing([name for name, _ in doubts], _LISTED)}", ""]
    lines += dict.fromkeys(f"  {reason}" for _, reason in doubts)
    return "\n".join(map(printable, lines))


def _share(asked: _RouteQuestion, count: int) -> str:
    return f"{count} of {counted(len(asked.params), 'trainable parameter')} of {asked.target}"


def _joined(asked: _RouteQuestion, lines: list[str]) -> str:
    return "\n".join(map(printable, lines if asked.watched else [*lines, "", f"  {_WATCH}"]))
