"""Finds the stage, the module and the line at which two runs' gradients come to differ."""

from gradlab._comparison import culprits, turns
from gradlab._comparison.align import Alignment
from gradlab._comparison.divisors import name_divisor
from gradlab._comparison.result import Parting, share
from gradlab._comparison.runs import Frame, Pair, TapKey
from gradlab._comparison.tolerance import flow_gap, ratio, value_gap
from gradlab._support.wording import counted, listing
from gradlab._trace.events import Clip
from gradlab._trace.model import ModuleId, NodeId, SiteId
from gradlab._trace.sketches import Tap

_MASKED = 1e4  # a typical value beyond this is a mask's, and drowns the others


def _clipping(clips: list[Clip]) -> str:
    ways = (f"clips by {c.by} at {c.limit:g}" + ", before unscaling" * c.scaled for c in clips)
    return listing([*dict.fromkeys(ways)]) or "does not clip"


class Locator:
    """Completes a parting from the first tap that differs, and the operation that is next to it.

    A tap is the sketch of one tensor of the forward pass, and of the gradient there. Only what was
    compared is said to agree.
    """

    def __init__(
        self,
        pair: Pair,
        alignment: Alignment,
        parting: Parting,
        a: Frame,
        b: Frame,
        limit: float,
        turn: int | None,
    ) -> None:
        """If optimizers took turns, only the passes up to this `turn` are looked at."""
        self._pair, self._parting, self._limit = pair, parting, limit
        self._step_of_b = parting.step - pair.first_step
        rank = parting.rank if len(pair.a.records) == len(pair.b.records) else None
        self._a, self._b = pair.a.of_rank(rank or 0), pair.b.of_rank(parting.rank or 0)
        self._ours = alignment.taps_of_a(parting.step, rank)
        self._theirs = pair.b.taps(self._step_of_b, parting.rank)
        self._losses, self._backward = (a.loss, b.loss), b.backward
        if parting.rank and (own := self._b.sketches.get(self._step_of_b)):
            self._losses = self._a.sketches[parting.step].loss, own.loss
            self._backward = own.backward
        self._passes, self._clips = turns.events_of_turn(self._b, self._step_of_b, turn)
        self._clips_of_a = turns.events_of_turn(self._a, parting.step, turn)[1]
        if turn is not None:
            self._ours, self._theirs = (
                turns.taps_up_to(turn, self._ours),
                turns.taps_up_to(turn, self._theirs),
            )
            self._losses = (
                turns.loss_of(turns.events_of_turn(self._a, parting.step, turn)[0]),
                turns.loss_of(self._passes),
            )
            self._backward = self._passes[-1].site if self._passes else None
        self._pairs = {
            key: (self._ours[key], tap)
            for key, tap in self._theirs.items()
            if key in self._ours and tap.side != "op"
        }
        gaps = {key: value_gap(*taps) for key, taps in self._pairs.items()}
        self._gaps = {key: gap for key, gap in gaps.items() if gap is not None}

    def locate(self, other_data: bool) -> None:
        """`other_data` says that the inputs' checksums differ, for the first time."""
        parting, limit, gaps = self._parting, self._limit, self._gaps
        inputs = [key for key, tap in self._theirs.items() if tap.is_data and tap.caller is None]
        # A model that returns its loss is looked into, so single numbers are left out.
        inner = [key for key in gaps if not self._theirs[key].is_data and self._is_many(key)]
        data = [key for key in inputs if key in self._pairs and self._is_other_data(key)]
        forward = [key for key in inner if gaps[key] > limit]
        last = [key for key in inner if key[2] == "out"][-1:]
        outputs_agree = bool(last) and gaps[last[0]] <= limit
        if inputs and all(key in gaps for key in inputs) and not data:
            parting.agrees.append("the data")
        first_output = next((key for key in inner if key[2] == "out"), None)
        if data and not outputs_agree and (not forward or first_output in forward):
            self._in_data(data[0])
        elif forward and (not outputs_agree or self._goes_wrong_in(forward, inner)):
            self._in_forward(forward[0])
            parting.seen += [f"{self._describe(key)} differs too" for key in data[:2]]
        elif inner:
            parting.agrees += ["the model's outputs"] * outputs_agree
            self._after_forward(inner, data)
        else:
            self._by_loss(other_data)

    def _is_many(self, key: TapKey) -> bool:
        return all(tap.value.count > tap.calls for tap in self._pairs[key])

    def _is_other_data(self, key: TapKey) -> bool:
        if key in self._gaps:
            return self._gaps[key] > self._limit
        a, b = self._pairs[key]  # other sizes, which padding would not give to the live rows
        return a.live.count != b.live.count if a.live and b.live else a.value.count != b.value.count

    def _describe(self, key: TapKey) -> str:
        side = "output" if key[2] == "out" else "input"
        return f"the {side} of `{key[0]}`" if key[3].isdigit() else f"`{key[3]}` of `{key[0]}`"

    def _in_data(self, key: TapKey) -> None:
        parting, (a, b) = self._parting, self._pairs[key]
        parting.stage, parting.factor, parting.module = "data", None, key[0]
        parting.site, parting.label = b.site, "gets other data than in A"
        parting.message = f"`{key[0]}` is given other data"
        if key in self._gaps:
            parting.seen.append(f"{self._describe(key)} has other values")
        else:
            parting.seen.append(
                f"over all micro-batches and ranks, {self._describe(key)} has"
                f" {a.value.count:,} elements in A and {b.value.count:,} in B"
            )
        parting.help = "compare the batch size, the sampler, its seed and the preprocessing"

    def _in_forward(self, key: TapKey) -> None:
        parting, (ours, tap) = self._parting, self._pairs[key]
        module = tap.module if tap.side == "out" else tap.caller
        parting.stage, parting.module = "forward", self._name(module)
        where = f" in `{parting.module}`" if parting.module else ""
        parting.message, parting.first_gap = f"the forward passes part{where}", self._gaps[key]
        site, is_first = self._first_stray(key)
        parting.site = tap.site if site is None else site
        parting.label = "first differs here" if is_first else "differs by here"
        parting.seen.append(f"{self._describe(key)} is off by {share(self._gaps[key])}")
        keys = [*self._gaps]
        if before := [k for k in keys[: keys.index(key)] if k[2] == "out"]:
            parting.agrees.append(
                f"every output that was compared, up to that of `{before[-1][0]}`"
            )
        node = self._b.nodes.get(NodeId(tap.node or 0))
        is_batch_norm = node is not None and "batch_norm" in (node.call or "")
        if is_batch_norm and tap.calls != ours.calls:
            parting.message = f"batch norm takes its statistics from other samples{where}"
            parting.seen.append(
                f"it normalizes the batch in {counted(ours.calls, 'part')} in A, and in"
                f" {tap.calls} in B"
            )
            parting.help = (
                "such runs do differ. To compare the rest, put batch norm in eval mode in both."
                " Across ranks, SyncBatchNorm uses the whole batch"
            )

    def _first_stray(self, key: TapKey) -> tuple[SiteId | None, bool]:
        """The line of a result in the module that A has none like, and whether it is the first."""
        end = self._pairs[key][1]
        name = self._name(end.module if end.side == "out" else end.caller)
        ours = [tap for own, tap in self._ours.items() if own[0] == name]
        keys = [*self._theirs]
        strays: list[Tap] = []
        unknown: list[Tap] = []
        agreeing = {self._pairs[k][1].node for k, gap in self._gaps.items() if gap <= self._limit}
        is_padded = self._pairs[key][0].value.count != end.value.count
        for tap in (self._theirs[k] for k in keys[: keys.index(key)] if k[0::2] == (name, "op")):
            gaps = [gap for other in ours if (gap := value_gap(other, tap)) is not None]
            if min(gaps, default=1.0) > self._limit:
                (strays if gaps or not is_padded else unknown).append(tap)
            elif tap.value.squares < _MASKED**2 * tap.value.count:
                agreeing.add(tap.node)
        site = culprits.first_stray(self._b, end, strays, agreeing - {None})
        earliest = culprits.first_stray(self._b, end, unknown + strays, agreeing - {None})
        return site, site is not None and site == earliest

    def _arrival(self, key: TapKey) -> int:
        a, b = self._pairs[key]
        return a.arrival or b.arrival

    def _gradients_in_order(self, inner: list[TapKey]) -> tuple[list[TapKey], list[TapKey]]:
        """The taps that get a gradient, as it comes to them, and those at which it differs."""
        ordered = sorted(filter(self._arrival, inner), key=self._arrival)
        return ordered, [key for key in ordered if self._grad_gap(key) > self._limit]

    def _goes_wrong_in(self, forward: list[TapKey], inner: list[TapKey]) -> bool:
        """Whether the gradient is right until it reaches these taps, whose values differ.

        They may be a branch that hardly counts in the output, or else a harmless rewrite.
        """
        _, wrong = self._gradients_in_order(inner)
        before = [key for key in inner[: inner.index(forward[0])] if key[2] == "out"]
        first = inner.index(before[-1]) if before else 0
        return not wrong or first <= inner.index(wrong[0]) <= inner.index(forward[-1])

    def _after_forward(self, inner: list[TapKey], data: list[TapKey]) -> None:
        parting = self._parting
        parting.stage = "backward"
        ordered, wrong = self._gradients_in_order(inner)
        at_the_loss = not ordered or wrong[:1] == ordered[:1] or self._loss_differs()
        if at_the_loss and name_divisor(parting, self._pair, self._limit):
            return
        if self._loss_differs() and (not ordered or wrong):
            self._in_loss()
            parting.seen += [f"{self._describe(key)} differs" for key in data[:2]]
        elif wrong:
            self._in_backward(
                [key for key in wrong if self._arrival(key) == self._arrival(wrong[0])]
            )
            first = self._arrival(wrong[0])
            right = [k for k in ordered if self._arrival(k) < first and k[2] == "out"]
            if right:
                parting.agrees.append(f"the gradient back to the output of `{right[-1][0]}`")
        else:
            parting.agrees += ["the gradient at each module's output"] * bool(ordered)
            self._in_parameters()

    def _grad_gap(self, key: TapKey) -> float:
        a, b = self._pairs[key]
        return flow_gap(a.grad, b.grad) if a.width and a.width == b.width else 0.0

    def _in_backward(self, keys: list[TapKey]) -> None:
        """`keys` are the taps of the first tensor whose gradient differs."""
        parting, key = self._parting, max(reversed(keys), key=lambda key: key[2] == "in")
        b = self._pairs[key][1]
        ours, theirs = (
            culprits.downstream_of(
                record,
                [self._pairs[key][side].node for key in keys],
                {taps[side].node for taps in self._pairs.values()},
            )
            for side, record in enumerate((self._a, self._b))
        )
        node, parting.site_in_a = (
            culprits.least_alike(ours, theirs),
            culprits.cut_only_in(ours, theirs),
        )
        parting.module = self._name(b.module if b.side == "in" else b.caller)
        parting.site, parting.label = b.site, "its gradient differs"
        if node is not None:
            parting.site, parting.module = culprits.site_of(self._b, node), self._name(node.module)
            parting.label = "sends another gradient back"
        where = f" in `{parting.module}`" if parting.module else ""
        parting.message = f"the backward passes part{where}"
        if node is not None and node.kind == "cut":
            parting.message, parting.label = f"only B cuts the graph{where}", "A has no such cut"
        elif parting.site_in_a is not None:
            parting.message, parting.label = "only A cuts the graph", "B's gradient goes on here"
        a, b = self._pairs[keys[0]]
        what = self._describe(keys[0])
        if a.grad is None or b.grad is None:
            parting.seen.append(f"{what} gets a gradient only in {'B' if b.grad else 'A'}")
        else:
            parting.seen.append(
                f"the gradient at {what} is off by {share(self._grad_gap(keys[0]))}"
            )

    def _in_parameters(self) -> None:
        parting, nodes = self._parting, self._b.nodes
        name = parting.parameters[0] if parting.parameters else ""
        parting.message, parting.site = "the gradients differ only in `.grad`", self._backward
        if (ours := _clipping(self._clips_of_a)) != (theirs := _clipping(self._clips)):
            parting.message, parting.cause = "the runs clip differently", True
            parting.seen.append(f"A {ours}, and B {theirs}")
            parting.help = "clip in the same way, and after a scaler's `unscale_`"
            if self._clips:
                parting.site, parting.label = self._clips[0].site, "B clips here"
            return
        if parting.factor is not None:
            return
        tied = [sum(len(p.aliases) for p in run.params.values()) for run in self._pair[:2]]
        if tied[0] != tied[1]:
            parting.seen.append(
                f"A ties {counted(tied[0], 'parameter')} to others, and B {tied[1]}"
            )
        params = {key for key, info in self._b.params.items() if info.name == name}
        leaves = {key for key, node in nodes.items() if node.param in params}
        user = next((n for n in nodes.values() if leaves.intersection(n.inputs)), None)
        if len(parting.parameters) < sum(info.trainable for info in self._pair.a.params.values()):
            parting.module = name.rpartition(".")[0] or None
            if user is not None:
                parting.site, parting.label = culprits.site_of(self._b, user), "uses this parameter"
        parting.help = (
            "something after the modules' gradients differs. It may be a frozen parameter, a"
            " missing `zero_grad`, clipping, a hook, a custom backward or ranks that do not average"
        )

    def _by_loss(self, other_data: bool) -> None:
        """No taps could be compared, so only a loss that agrees says anything of the stage."""
        parting = self._parting
        parting.message, parting.site = "the gradients differ", self._backward
        parting.wants_a_look = not self._theirs
        if self._pair.a.is_compiled or self._pair.b.is_compiled:
            parting.help = "to see inside the compiled model, begin both runs with `--eager`"
        if other_data:
            parting.stage, parting.message = "data", "a model is given other data"
            parting.factor, parting.beyond_doubt = None, True
        elif self._loss_differs():
            parting.seen.append(self._both_losses())
        elif None not in self._losses:
            parting.stage = "backward"
            parting.agrees.append("the loss")

    def _in_loss(self) -> None:
        parting = self._parting
        root = next((self._b.nodes[root] for event in self._passes for root in event.roots), None)
        parting.stage, parting.message = "forward", "the losses differ"
        if "the model's outputs" in parting.agrees:
            parting.message = "the same outputs give another loss"
        parting.site, parting.label = self._backward if root is None else root.site, "B's loss"
        parting.seen.append(self._both_losses())
        parting.help = "compare the targets, the terms, and the weight of each"

    def _both_losses(self) -> str:
        return f"the loss is {self._losses[0]:.7g} in A and {self._losses[1]:.7g} in B"

    def _loss_differs(self) -> bool:
        """A loss is a long sum, whose rounding mostly cancels."""
        ours, theirs = self._losses
        if ours is None or theirs is None:
            return False
        return not ratio(abs(ours - theirs), abs(ours)) <= self._limit / 3

    def _name(self, module: ModuleId | None) -> str | None:
        return None if module is None else self._b.modules[module].name
