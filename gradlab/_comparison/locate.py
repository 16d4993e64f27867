"""Finds the stage, the module and the line at which two runs' gradients come to differ."""

from collections import Counter, defaultdict

from gradlab._analysis.graph import is_reshape, ops, walk
from gradlab._comparison.result import Parting, share
from gradlab._comparison.runs import Frame, Run, TapKey
from gradlab._comparison.tolerance import MARGIN, Tolerance, flow_gap, ratio
from gradlab._trace.events import Backward
from gradlab._trace.model import ModuleId, Node, NodeId, SiteId
from gradlab._trace.record import Record
from gradlab._trace.sketches import Tap

_MOST_NODES = 400


class Locator:
    """Finds the first tap of a step that differs, and then the operation that is next to it.

    A tap is the sketch of one module's input or output, and of the gradient there.
    """

    def __init__(self, a: Run, b: Run, ours: Frame, theirs: Frame, allowed: Tolerance) -> None:
        self._a, self._b, self._ours, self._theirs = a.record, b.record, ours, theirs
        self._allowed = allowed
        self._pairs = {
            key: (ours.taps[key], tap)
            for key, tap in theirs.taps.items()
            if key in ours.taps and ours.taps[key].width == tap.width
        }

    def data(self) -> TapKey | None:
        """The first input of the model that differs."""
        keys = (key for key, (a, b) in self._pairs.items() if a.is_data and b.is_data)
        limit = self._allowed.rounding.unit * MARGIN
        return next((key for key in keys if self._gap(key, "value") > limit), None)

    def outputs_differ(self) -> bool:
        """True also where no outputs could be compared."""
        keys = [k for k, (_, b) in self._pairs.items() if b.side == "out" and b.caller is None]
        keys = keys or [key for key, (_, b) in self._pairs.items() if b.side == "out"][-1:]
        return not keys or any(self._differs(key, "value") for key in keys)

    def parting(self, step: int, differing: list[str], factor: float | None) -> Parting:
        parting = Parting(step, None, factor=factor, parameters=differing)
        inner = [key for key, (_, b) in self._pairs.items() if not b.is_data]
        forward = [key for key in inner if self._differs(key, "value")]
        data = self.data()
        if inner and not data and any(b.is_data for _, b in self._pairs.values()):
            parting.agrees.append("the data")
        if data and self.outputs_differ():
            self._in_data(parting, data)
        elif forward and self.outputs_differ():
            self._in_forward(parting, forward[0])
        elif inner:
            self._after_forward(parting, inner)
        else:
            self._by_loss(parting)
        return parting

    def _gap(self, key: TapKey, field: str, pair: tuple[Tap, Tap] | None = None) -> float:
        a, b = pair or self._pairs[key]
        return flow_gap(getattr(a, field), getattr(b, field), per_element=field == "value")

    def _differs(self, key: TapKey, field: str) -> bool:
        a, b = self._pairs[key]
        if a.value.count != b.value.count and not self.data():
            return False  # one run calls the module more often, or on other pieces
        probed = [
            self._gap(key, field, (probe.plain.taps[key], probe.perturbed.taps[key]))
            for probe in self._allowed.probes
            if key in probe.plain.taps and key in probe.perturbed.taps
        ]
        limit = self._allowed.relative
        if field == "value":  # it does not jump at a kink, as a gradient does
            limit = self._allowed.rounding.value + min(self._allowed.drift, 0.01)
        return self._gap(key, field) > limit + MARGIN * max(probed, default=0.0)

    def _in_data(self, parting: Parting, key: TapKey) -> None:
        a, b = self._pairs[key]
        parting.stage, parting.factor, parting.module = "data", None, key[0]
        parting.site, parting.label = b.site, "gets other data than in A"
        parting.message = f"`{key[0]}` is given other data"
        if a.value.count != b.value.count:
            parting.seen.append(
                f"over all micro-batches and ranks, its input {b.position + 1} has"
                f" {a.value.count:,} elements in A and {b.value.count:,} in B"
            )
        parting.help = "compare the batch size, the sampler, its seed and the preprocessing"

    def _in_forward(self, parting: Parting, key: TapKey) -> None:
        tap = self._pairs[key][1]
        parting.stage = "forward"
        parting.module = self._name(tap.module if tap.side == "out" else tap.caller)
        node = self._culprit(parting, [key], downstream=False)
        parting.site = tap.site if node is None else self._site(node)
        what = f"the {'output' if tap.side == 'out' else 'input'} of `{key[0]}`"
        where = f" in `{parting.module}`" if parting.module else ""
        parting.message, parting.label = f"the forward passes part{where}", "first differs here"
        parting.seen.append(f"{what} is off by {share(self._gap(key, 'value'))}")
        before = [k for k in [*self._pairs][: [*self._pairs].index(key)] if k[2] == "out"]
        if before:
            parting.agrees.append(f"every output up to that of `{before[-1][0]}`")
        call = "" if node is None else node.call or ""
        if "dropout" in call or "Dropout" in self._b.modules[tap.module].type:
            parting.help = (
                "dropout draws other masks when a batch is split or the seed differs: compare with"
                " it turned off in both runs"
            )
        elif "batch_norm" in call:
            parting.help = "BatchNorm takes its statistics from each micro-batch and rank alone"

    def _after_forward(self, parting: Parting, inner: list[TapKey]) -> None:
        parting.stage = "backward"
        parting.agrees.append("the model's outputs")

        def arrival(key: TapKey) -> float:
            a, b = self._pairs[key]
            return a.arrival or b.arrival

        ordered = sorted((key for key in inner if arrival(key)), key=arrival)
        wrong = [key for key in ordered if self._differs(key, "grad")]
        if self._loss_differs() and (not ordered or wrong):
            self._in_loss(parting)
        elif wrong:
            self._in_backward(parting, [key for key in wrong if arrival(key) == arrival(wrong[0])])
            right = [k for k in ordered if arrival(k) < arrival(wrong[0]) and k[2] == "out"]
            if right:
                parting.agrees.append(f"the gradient back to the output of `{right[-1][0]}`")
        else:
            self._in_parameters(parting)

    def _in_backward(self, parting: Parting, keys: list[TapKey]) -> None:
        """`keys` are the taps of the first tensor whose gradient differs."""
        key = max(reversed(keys), key=lambda key: key[2] == "in")
        b = self._pairs[key][1]
        node = self._culprit(parting, keys, downstream=True)
        parting.module = self._name(b.module if b.side == "in" else b.caller)
        parting.site, parting.label = b.site, "its gradient differs"
        if node is not None:
            parting.site, parting.module = self._site(node), self._name(node.module)
            parting.label = "sends another gradient back"
        where = f" in `{parting.module}`" if parting.module else ""
        parting.message = f"the backward passes part{where}"
        if node is not None and node.kind == "cut":
            parting.message, parting.label = f"only B cuts the graph{where}", "A has no such cut"
        elif parting.site_in_a is not None:
            parting.message, parting.label = "only A cuts the graph", "B's gradient goes on here"
        key = keys[0]
        a, b = self._pairs[key]
        what = f"the {'output' if b.side == 'out' else 'input'} of `{key[0]}`"
        if a.grad is None or b.grad is None:
            parting.seen.append(f"{what} gets a gradient only in {'B' if b.grad else 'A'}")
        else:
            parting.seen.append(f"the gradient at {what} is off by {share(self._gap(key, 'grad'))}")

    def _in_parameters(self, parting: Parting) -> None:
        name = parting.parameters[0] if parting.parameters else ""
        parting.agrees.append("the gradient at each module's output")
        parting.message = "the gradients differ only in `.grad`"
        parting.site = self._theirs.backward
        if parting.factor is not None:
            return
        params = {key for key, info in self._b.params.items() if info.name == name}
        leaves = {key for key, node in self._b.nodes.items() if node.param in params}
        user = next((n for n in self._b.nodes.values() if leaves.intersection(n.inputs)), None)
        if len(parting.parameters) < len(self._theirs.grads):
            parting.module = name.rpartition(".")[0] or None
            if user is not None:
                parting.site, parting.label = self._site(user), f"uses `{name}`"
        parting.help = (
            "look for a frozen parameter, a missing `zero_grad`, clipping, a hook, a custom"
            " backward or ranks that do not average"
        )

    def _by_loss(self, parting: Parting) -> None:
        """There are no taps, so only a loss that agrees says anything of the stage."""
        parting.message, parting.site = "the gradients differ", self._theirs.backward
        if self._loss_differs():
            parting.seen.append(self._losses())
        elif None not in (self._ours.loss, self._theirs.loss):
            parting.stage, parting.agrees = "backward", ["the loss"]

    def _in_loss(self, parting: Parting) -> None:
        parting.stage, parting.message = "forward", "the same outputs give another loss"
        passes = (e for e in self._b.events if isinstance(e, Backward) and e.step == parting.step)
        root = next((self._b.nodes[root] for event in passes for root in event.roots), None)
        parting.site = self._theirs.backward if root is None else root.site
        parting.label = "B's loss"
        parting.seen.append(self._losses())
        parting.help = (
            "compare the targets, the terms and what each is divided by. A mean of the means of"
            " unequal micro-batches or ranks is not the batch's mean"
        )

    def _losses(self) -> str:
        return f"the loss is {self._ours.loss:.6g} in A and {self._theirs.loss:.6g} in B"

    def _loss_differs(self) -> bool:
        """A loss is a long sum, whose rounding mostly cancels."""
        ours, theirs = self._ours.loss, self._theirs.loss
        if ours is None or theirs is None:
            return False
        limit = self._allowed.rounding.value / 10 + min(self._allowed.drift, 0.01)
        return not ratio(abs(ours - theirs), abs(ours)) <= limit

    def _name(self, module: ModuleId | None) -> str | None:
        return None if module is None else self._b.modules[module].name

    def _site(self, node: Node) -> SiteId | None:
        """A custom Function's node has the last line of its `forward`, and is shown at its call."""
        stack = [self._b.sites[site] for site in self._b.stack(node.site)]
        if node.call is None and ops.kind(node) == ops.CUSTOM:
            calls = (site.caller for site in stack if site.function == "forward")
            return next(calls, None) or node.site
        return node.site

    def _culprit(self, parting: Parting, keys: list[TapKey], downstream: bool) -> Node | None:
        """Of B's nodes between these taps and the next, the one that is least like A's."""
        nodes = []
        for side, record in enumerate((self._a, self._b)):
            taps = {key: pair[side].node for key, pair in self._pairs.items()}
            starts = [taps[key] for key in keys]
            nodes.append(_between(record, starts, set(taps.values()), downstream))
        ours, theirs = nodes
        surplus = Counter(n.op for n in theirs) - Counter(n.op for n in ours)
        lacking = Counter(n.op for n in ours) - Counter(n.op for n in theirs)
        if downstream:
            cuts = (node.site for node in ours if node.kind == "cut" and lacking[node.op])
            parting.site_in_a = next(cuts, None)
            if cut := next((n for n in theirs if n.kind == "cut" and surplus[n.op]), None):
                return cut
        # A custom Function is the likeliest, and then an operation that A has fewer of.
        operations = (node for node in theirs if node.kind == "op" and not is_reshape(node))
        return max(
            operations, key=lambda n: (ops.kind(n) == ops.CUSTOM, n.op in surplus), default=None
        )


def _between(
    record: Record, starts: list[int | None], taps: set[int | None], downstream: bool
) -> list[Node]:
    """The nodes from some taps to the next ones, nearest first. A node makes its tap's tensor."""
    nodes = record.nodes
    roots = [NodeId(key) for key in starts if key is not None and key in nodes]
    consumers = defaultdict(list)
    for key, node in nodes.items():
        for source in node.inputs:
            consumers[source].append(key)

    def onward(key: NodeId) -> list[NodeId]:
        if key not in roots and (key in taps or nodes[key].kind != "op"):
            return []
        return consumers[key] if downstream else [s for s in nodes[key].inputs if s not in taps]

    def counts(key: NodeId) -> bool:
        if nodes[key].kind != "cut":
            return not (downstream and key in roots)
        # A Function's forward runs without grad, and leaves what looks like a cut.
        is_used = any(nodes[consumer].kind != "cut" for consumer in consumers[key])
        return is_used and nodes[key].op != "checkpoint"

    # A tap without a graph follows a cut.
    cuts = [cut for key in roots if nodes[key].kind == "value" for cut in nodes[key].inputs]
    found = dict.fromkeys([*cuts, *walk(roots, through=onward)])
    return [nodes[key] for key in found if counts(key)][:_MOST_NODES]
