from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from gradlab._analysis.coverage import how_to_trace, traced_steps
from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import (
    describe,
    first_inputs,
    graph_inputs,
    graph_of,
    ops,
    params_among,
    upstream,
)
from gradlab._analysis.graph.linear_form import LinearForm
from gradlab._analysis.memo import once
from gradlab._analysis.terms import given_name
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._support.wording import quoted
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import READ, LossInputs, NodeId, SiteId

_IN_A_ROW = 3
_VIEWS = ops.PICKS | ops.RESHAPES


@dataclass
class _Unused:
    """A number that was computed with a graph, and that nothing was computed from."""

    key: NodeId
    step: Step  # the next update


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    record = run.record
    traced = {backward.site for backward in run.backwards if backward.roots}
    unseen = next((b for b in run.backwards if b.accumulates and b.site not in traced), None)
    ends = [key for b in run.backwards for key in (*b.roots, *b.targets)]
    used = upstream(record, ends, across_cuts=True)
    for series in _unused_numbers(run, used).values():
        steps = {unused.step.step for unused in series}
        first = next(
            (s for s in series if steps >= {*range(s.step.step, s.step.step + _IN_A_ROW)}), None
        )
        if first is not None and (finding := _judge(run, first, series, used)):
            if unseen is not None:
                reason = f"a pass in step {unseen.step} may use a loss that no traced one does"
                yield NotChecked(RULE.name, f"{reason}; {how_to_trace(unseen.step)}")
                return
            yield finding


def _unused_numbers(run: DescribedRun, used: set[NodeId]) -> dict[SiteId, list[_Unused]]:
    """Those of fully traced steps, by site. A site of which a pass uses any result has none."""
    nodes, sites = run.record.nodes, run.record.sites
    taken = {key for node in nodes.values() if node.kind == "op" for key in node.inputs}
    used_at = {nodes[key].site for key in used if nodes[key].shape == ()}
    whole = {backward.step for backward in run.backwards if backward.roots}
    whole -= {backward.step for backward in run.backwards if not backward.roots}
    found = defaultdict(list)
    for key, node in nodes.items():
        if node.kind != "op" or node.shape != () or key in taken or key in used:
            continue
        if node.site is None or node.site in used_at or sites[node.site].library:
            continue
        if (step := run.next_update(key)) is not None and step.step in whole:
            found[node.site].append(_Unused(key, step))
    return found


def _judge(
    run: DescribedRun, first: _Unused, series: list[_Unused], used: set[NodeId]
) -> Finding | None:
    record, nodes = run.record, run.record.nodes
    graph = upstream(record, [first.key])
    own = [key for key in sorted(graph - used) if nodes[key].kind == "op"]
    params = params_among(record, graph) & run.stepped
    if not params or run.in_eval(params) or any(_is_validation_loss(run, key) for key in own):
        return None
    is_read = 2 * sum(READ in nodes[unused.key].evidence for unused in series) > len(series)
    slopes = {
        run.line(nodes[key].site): nodes[key].site for key in own if nodes[key].call == "grad"
    }
    if slopes:
        for key in _trained(run):
            slopes.pop(run.line(nodes[key].site), None)
    has_layers = any(ops.kind(nodes[key]) in ops.PRODUCTS for key in own)
    site, total = nodes[first.key].site, None
    if slopes:
        seen = "its gradient was taken with `create_graph=True`, which only a backward pass needs"
    elif has_layers and not _is_a_mean_output(run, first):
        seen = "it has a forward pass of its own, with a graph, that no backward pass goes through"
    elif dropped := _terms_left_out(run, first.key, used):
        seen = f"it adds {quoted(dropped)} to a loss that is backpropagated without that"
    elif _has_outputs_of_its_own(run, own, used):
        seen = "it scores a part of the model's output that no backpropagated loss takes"
    elif (total := _total_without(run, first.key, own)) is not None:
        seen = "one call returns it beside a term that is backpropagated"
    elif not run.thinned and not _ever_read(run, series):
        if _is_only_arithmetic(run, own):
            return None
        seen = "nothing reads its value either"
        if (traced := traced_steps(record)) is not None:
            seen += f", in the {traced} steps that were traced"
    else:
        return None
    # A run that was cut short may not have reached the step from which the term counts.
    proven = slopes and not is_read and not record.stopped_early
    name, following = _named(run, first.key), _next_pass(run, first.key)
    return Finding(
        severity="warning" if proven else "note",
        message=f"`{name}` is built with a graph, but never backpropagated",
        help="add it to the loss; if it is only a metric, compute it "
        + ("without `create_graph`" if slopes else "under `torch.no_grad()`"),
        site=site if total is None else total,
        label="trains nothing" if total is None else f"takes the other term, and not `{name}`",
        related=related(
            (None if total is None else site, "trains nothing"),
            (next(iter(slopes.values()), None), "keeps a graph for it"),
            (following.site if following and following.site != total else None, "leaves it out"),
        ),
        params=tuple(sorted(params)),
        hinges_on=tuple(sorted(params)),
        evidence=(seen, f"it depends on {run.counted(params)}"),
        step=first.step.step,
    )


@wording
def _named(run: DescribedRun, key: NodeId) -> str:
    return given_name(run.record, key) or describe(run.record, key)


def _terms_left_out(run: DescribedRun, total: NodeId, used: set[NodeId]) -> list[str]:
    """The other terms of a sum that has a trained loss among them."""
    tree = LinearForm(run.record, [total]).tree(ends=used)
    terms = [key for key, parts in tree.items() if not parts and run.record.nodes[key].kind == "op"]
    has_trained = any(key in _trained(run) for key in terms)
    return [_named(run, key) for key in terms if key not in used] if has_trained else []


def _total_without(run: DescribedRun, key: NodeId, own: list[NodeId]) -> SiteId | None:
    """Where the loss is made of another result of the call that returned this one."""
    record, sites = run.record, run.record.sites

    def returning_call(node: NodeId) -> SiteId | None:
        if (site := record.nodes[node].site) is None or record.nodes[node].shape != ():
            return None
        return None if sites[site].returned_at is None else sites[site].caller

    backward = _next_pass(run, key)
    if (call := returning_call(key)) is None or backward is None or not backward.roots:
        return None
    if _is_only_arithmetic(run, own) or call not in map(returning_call, graph_of(record, backward)):
        return None
    total = record.nodes[backward.roots[0]].site
    return backward.site if total is None or call in record.stack(total) else total


def _has_outputs_of_its_own(run: DescribedRun, own: list[NodeId], used: set[NodeId]) -> bool:
    """Whether one of torch's losses takes a slice of a head, and those that train take others."""
    nodes = run.record.nodes

    def head(loss: LossInputs) -> NodeId | None:
        if loss.source is None or loss.start is None:
            return None
        return first_inputs(run.record, loss.source, lambda node: ops.kind(node) in _VIEWS)[-1]

    for loss in filter(None, (nodes[key].loss for key in own)):
        if (shared := head(loss)) in used:
            others = [other for key in used if (other := nodes[key].loss) and head(other) == shared]
            if others and all(other.start != loss.start for other in others):
                return True
    return False


def _is_only_arithmetic(run: DescribedRun, own: list[NodeId]) -> bool:
    """Whether these only combine numbers that the loss has already, such as a solver's time."""
    nodes = run.record.nodes
    inputs = (nodes[source] for key in own for source in nodes[key].inputs)
    return all(node.shape == () and node.kind != "leaf" for node in inputs)


def _next_pass(run: DescribedRun, key: NodeId) -> Backward | None:
    return next((b for b in run.backwards if b.id > key and b.accumulates), None)


def _ever_read(run: DescribedRun, series: list[_Unused]) -> bool:
    nodes, keys = run.record.nodes, {unused.key for unused in series}
    cut = (key for node in nodes.values() if node.kind == "cut" for key in node.inputs)
    return any(READ in nodes[key].evidence for key in keys) or not keys.isdisjoint(cut)


def _is_a_mean_output(run: DescribedRun, unused: _Unused) -> bool:
    """Whether it is a statistic of a module's output, such as a critic's logged average score."""
    nodes = run.record.nodes
    node = nodes[unused.key]
    is_statistic = ops.kind(node) in ops.STATISTICS
    return is_statistic and node.module is None and nodes[node.inputs[0]].module is not None


@once
def _trained(run: DescribedRun) -> set[NodeId]:
    return upstream(run.record, (key for b in run.backwards if b.accumulates for key in b.roots))


def _is_validation_loss(run: DescribedRun, key: NodeId) -> bool:
    """Whether a loss of its form trains the same parameters: it is then a validation loss."""
    return run.record.nodes[key].shape == () and _form(run, key) in _trained_forms(run)


@once
def _trained_forms(run: DescribedRun) -> set[Hashable]:
    nodes = run.record.nodes
    alike = {(nodes[k].op, nodes[k].site): k for k in _trained(run) if nodes[k].shape == ()}
    return {_form(run, key) for key in alike.values()}


def _form(run: DescribedRun, key: NodeId) -> Hashable:
    """Its operation, those of its inputs, and the parameters behind it."""
    keys = (key, *graph_inputs(run.record, key))
    return *(run.record.nodes[k].op for k in keys), run.sources.reached(key)


RULE = Rule(
    name="loss-unused",
    summary="a loss is built, and never backpropagated",
    severity="warning",
    cause="""\
A loss trains only through the `backward` that it is part of. A penalty that is computed and left \
out of the total is still printed, and may even fall, while it changes no weight. If the same \
parameters get a gradient from another loss, nothing else shows.

It is a warning for a penalty whose gradient was taken with `create_graph=True`, and which is not \
logged either. It is a note for a number that has a forward pass of its own, or that nothing \
reads; for a sum of which only one term is backpropagated; for a number that a call returns beside \
a term that is; and for a loss on a slice of the output that no other takes.""",
    wrong_fixes=(
        "Raising its weight. A weight on a term that is left out changes nothing.",
        "Adding `penalty.item()` to the loss. The total looks right, and has no graph for it.",
    ),
    quiet_on="Other metrics that come from the training pass's own outputs and are logged: a term "
    "that was forgotten looks the same. Validation losses, losses that are used on some steps, and "
    "those that a library computes. Where some parameter gets no gradient at all, `no-gradient` "
    "or `graph-cut` reports it instead.",
    check=check,
    needs=("order", "calls", "losses"),
    consequence_of=("no-gradient", "graph-cut", "not-optimized", "ddp-unused-parameter"),
)
