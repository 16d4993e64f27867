from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import describe, downstream, graph_of, params_behind
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, SiteId


def check(run: DescribedRun) -> Iterator[Finding]:
    for failed in run.failures("graph a second time"):
        yield _explain(run, failed) or Finding(
            severity="error",
            message=f"{run.loss(failed)} goes through a graph that an earlier backward freed",
            help="detach whatever this loss shares with an earlier one, or compute it again; "
            + run.rerun_advice(failed.step),
            site=failed.site,
            label="raises here",
            evidence=("the backward pass that freed it was not recorded",),
            step=failed.step,
        )


@wording
def _explain(run: DescribedRun, failed: Backward) -> Finding | None:
    record = run.record
    needed = graph_of(record, failed)
    for first in reversed(run.backwards):
        if first.id < failed.id and not first.retain_graph and not first.error:
            used = graph_of(record, first)
            shared = _meeting_point(run, failed, needed, used)
            if shared is not None:
                break
    else:
        return None

    carried = {node for node in needed if node < first.id}
    name = f"`{describe(record, _named_repeat(run, shared, carried))}`"
    made = record.nodes[shared].site
    site, label, advice = _advice(run, first, failed, shared, used, needed, name)
    message = f"{run.loss(failed)} needs the graph behind {name}, which an earlier backward freed"
    if name == run.loss(failed):
        message = f"{name} still includes the previous iteration's {name}, whose graph was freed"
    if shared in failed.roots:
        message = f"{name} is backpropagated a second time, after its graph was freed"
    passes = [(failed.site, "frees its graph, and raises the next time round")]
    if first.site != failed.site:
        passes = [
            (run.distinguishing_site(first.site, failed.site), "frees its graph"),
            (run.distinguishing_site(failed.site, first.site), "needs it again, and raises"),
        ]
    return Finding(
        severity="error",
        message=message,
        help=advice,
        site=site,
        label=label,
        related=related((made if made != site else None, f"{name} is made here"), *passes),
        params=tuple(sorted(params_behind(record, [shared]))),
        evidence=(f"{name} is part of {run.loss(first)}, backpropagated in step {first.step}",),
        step=failed.step,
    )


def _named_repeat(run: DescribedRun, key: NodeId, carried: set[NodeId]) -> NodeId:
    """The node or, if a loop's variable has moved on from it, the next iteration's named one."""
    nodes, node = run.record.nodes, run.record.nodes[key]
    if node.name:
        return key
    # One call, such as an LSTM's, has several outputs: only those carried over count.
    kinds = {
        (nodes[k].op, nodes[k].shape) for k in carried if k >= key and nodes[k].site == node.site
    }
    twins = (
        k for k, n in nodes.items() if n.site == node.site and n.name and (n.op, n.shape) in kinds
    )
    return next(twins, key)


def _meeting_point(
    run: DescribedRun, failed: Backward, needed: set[NodeId], used: set[NodeId]
) -> NodeId | None:
    """The tensor through which the failed pass enters the part that the other one freed."""
    nodes = run.record.nodes
    if needed.isdisjoint(used):
        return None
    # A recurrent state can be a side output that the first loss never used.
    entries = {i for node in needed - used for i in nodes[node].inputs} | set(failed.roots)
    common = used & needed
    spoiled = entries & downstream(run.record, common, (key for key in common if nodes[key].saves))
    return max(spoiled, key=lambda node: (nodes[node].name is not None, node), default=None)


def _advice(
    run: DescribedRun,
    first: Backward,
    failed: Backward,
    shared: NodeId,
    used: set[NodeId],
    needed: set[NodeId],
    name: str,
) -> tuple[SiteId | None, str, str]:
    """The line to change, what to say under it, and the change."""
    nodes = run.record.nodes
    made = nodes[shared].site

    def use_in(graph: set[NodeId]) -> SiteId | None:
        consumers = [node for node in graph if shared in nodes[node].inputs]
        return run.distinguishing_site(nodes[min(consumers)].site, made) if consumers else made

    if shared in failed.roots:
        return failed.site, "raises here", "compute the loss again, or call backward on it once"
    if first.site == failed.site and max(failed.roots) > first.id:
        if not any(nodes[node].site == made for node in needed if node > first.id):
            return (
                made,
                "computed once, but used by every backward",
                f"compute {name} again for each backward; if nothing behind it should learn from"
                " this loss, detach it here",
            )
        if nodes[shared].weights is not None and nodes[shared].shape in ((), (1,)):
            return (
                made,
                "still holds the last iteration's loss",
                f"reset {name} after each backward, or backpropagate this iteration's loss alone",
            )
        return (
            made,
            "carried into the next iteration with its graph",
            f"detach {name} before the next iteration uses it: keep the value, drop the history",
        )
    behind = params_behind(run.record, [shared])
    steps = [step for step in run.updates if first.id < step.id < failed.id]
    if steps and not any(behind.intersection(step.params) for step in steps):
        return (
            use_in(used),
            f"lets {run.loss(first)} flow back through {name}",
            f"detach {name} here: {run.updater(steps[0])} does not update {run.names(behind)},"
            " so this loss has no need of that graph",
        )
    if steps:
        return (
            use_in(needed - used),
            f"reuses {name} after the weights behind it changed",
            f"compute {name} again after the step; or detach it here, if {run.loss(failed)} should"
            f" not train {run.names(behind)}",
        )
    if not first.accumulates:
        return (
            first.site,
            "frees the graph",
            "pass `create_graph=True` here if the result is part of the loss, or else"
            " `retain_graph=True`",
        )
    return (
        run.distinguishing_site(first.site, failed.site),
        "frees the graph that both losses share",
        f"add {run.loss(first)} and {run.loss(failed)} and call backward once; or detach {name}"
        f" in the loss that should not train {run.names(behind)}",
    )


RULE = Rule(
    name="graph-freed",
    summary="a second backward goes through a graph that the first one freed",
    severity="error",
    cause="""\
The forward pass saves tensors for the backward pass, and backward frees them as it goes. If a \
later loss is built on any tensor of that graph, its backward finds them gone, and PyTorch raises \
"Trying to backward through the graph a second time".

The shared tensor decides the cure. Detach a recurrent state between iterations, and a \
generator's output in the critic's loss. Add two losses that train the same model, and call \
backward once. Move into the loop what was computed before it.""",
    wrong_fixes=(
        "`retain_graph=True` everywhere. The gradient then flows where it was never meant to, "
        "memory grows with each step, and the next optimizer step turns this error into an "
        "in-place one.",
        "Detaching the loss itself. The error goes, and so does all learning.",
    ),
    quiet_on="Several backward passes over separate graphs, or over one that was retained.",
    check=check,
    needs=("order",),
)
