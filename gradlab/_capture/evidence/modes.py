"""The mode that each model trains and evaluates in, seen from the calls that depend on it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import quick_sum
from gradlab._capture.patches import PatchedCall
from gradlab._capture.source.attributes import is_training
from gradlab._capture.source.sites import calling_modules
from gradlab._capture.source.wrappers import unwrapped
from gradlab._capture.state.calls import Call, tensors_in
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.model import ModuleId, SiteId
from gradlab._trace.observations import Evaluation, ModeUse

_DROPOUTS = "dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ATTENTION, _HEADS = "scaled_dot_product_attention", "multi_head_attention_forward"
_DEPENDENT = frozenset({*_DROPOUTS.split(), *_RECURRENT, _ATTENTION, _HEADS, "batch_norm"})
_MOST_ENTRIES = 256


@dataclass
class _Entry:
    """An evaluation in the record, with what its latest step gave to the call."""

    evaluation: Evaluation
    step: int
    sums: set[float | None] = field(default_factory=set)


class Modes(Evidence):
    """Stores the record's `evaluations`, a traced pass's `modes`, and every pass's `in_eval`.

    That is part of a step's structure, so a change has the next steps traced.
    """

    name = "modes"
    may_be_skipped = True

    def install(self, module: Any) -> None:
        self._models: WeakTable[ModuleId] = WeakTable()  # those that built a graph with such a call
        self._switched: WeakTable[SiteId | None] = WeakTable()
        self._uses: dict[tuple[int, ModuleId, bool], ModeUse] = {}  # since each loop's last pass
        self._training_sites: set[SiteId | None] = set()
        self._entries: dict[Hashable, _Entry] = {}
        self._unscored: list[Evaluation] = []
        self.context.patches.around(nn.Module, "eval", self._eval, keeps_log=True)

    def _eval(self, call: PatchedCall) -> None:
        self._switched.set(unwrapped(call.args[0]), self.context.sites.here())

    def after_call(self, call: Call) -> None:
        if call.name in _DEPENDENT:
            self._note(call)
        elif self._unscored:
            self._look_for_score(call)

    on_glance = after_call

    def _note(self, call: Call) -> None:
        context, known = self.context, self.context.registry.modules
        rate, active = _setting(call)
        running = [m for m in calling_modules() if known.get(m) is not None] if rate else []
        if not running or (key := known.get(model := unwrapped(running[-1]))) is None:
            return
        training = is_training(model)
        switched = None if training else self._switched.get(model)
        if not training:  # the next score is this pass's
            self._unscored[:] = [earlier for earlier in self._unscored if earlier.use.model != key]
        use = ModeUse(key, call.name, context.sites.here(), training, switched)
        graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in([call.result]))
        if graph and active == training:
            self._models.set(model, key)
            self._uses[context.thread.loop.number, key, training] = use
        if graph and training:
            self._training_sites.add(use.site)
        elif not (graph and use.site in self._training_sites):
            # A dropout layer that was set to train in a model that was not is there to sample.
            drops = active and call.name != "batch_norm" and is_training(running[0]) == training
            if not training or (drops and not torch.is_grad_enabled()):
                self._evaluated(call, use, graph, rate if drops else 0.0)

    def _evaluated(self, call: Call, use: ModeUse, graph: bool, rate: float) -> None:
        step = self.context.thread.loop.counter.steps
        # The calls that behave are many and alike, so one stands for all of a forward pass.
        key = (use.model, use.training, use.switched, graph, use.site if rate else None)
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= _MOST_ENTRIES:
                return
            entry = self._entries[key] = _Entry(Evaluation(use, step, graph, rate), step)
            self.context.record.observations.evaluations.append(entry.evaluation)
        evaluation = entry.evaluation
        if step != entry.step:
            evaluation.every_step |= step == entry.step + 1
            entry.step, entry.sums = step, set()
        if rate and not evaluation.repeated:
            total = quick_sum(call.inputs()[0])
            evaluation.repeated = bool(total) and total in entry.sums
            entry.sums.add(total)
        if rate and use.training and not evaluation.scored and not self._unscored:
            self._unscored.append(evaluation)

    def _look_for_score(self, call: Call) -> None:
        if torch.is_grad_enabled():
            if isinstance(call.result, Tensor) and call.result.requires_grad:
                self._unscored.clear()
            return
        known, loop = self.context.registry.modules, self.context.thread.loop
        scores = call.is_loss or _compares_labels(call)
        if scores and all(known.get(module) is None for module in calling_modules()):
            self._unscored.pop().scored = True
            loop.sampling.follow_up(loop.counter.steps)  # to see whether every step does this

    def before_logged_pass(self, top: Any) -> tuple[ModuleId, ...]:
        """The models that are in eval mode."""
        if not self._models:
            return ()
        return tuple([key for model, key in self._models.items() if not is_training(model)])

    def on_backward(self, backward: BackwardPass) -> None:
        self._unscored.clear()
        if not self._models:
            return
        event, loop = backward.event, self.context.thread.loop.number
        event.in_eval = self.before_logged_pass(None)
        uses = [self._uses.pop(key) for key in [*self._uses] if key[0] == loop]
        if event.roots:  # a validation may have built graphs too, in the mode that has since ended
            event.modes = tuple(use for use in uses if use.training != (use.model in event.in_eval))


def _setting(call: Call) -> tuple[float, bool]:
    """The call's dropout rate, or 1 if it has running statistics; and whether it trains."""
    if call.name == "batch_norm":
        has_statistics = call.argument(1, "running_mean") is not None
        return float(has_statistics), bool(call.argument(5, "training", False))
    if call.name == _ATTENTION:
        return float(call.argument(4, "dropout_p", 0)), True
    if call.name == _HEADS:
        return float(call.argument(10, "dropout_p", 0)), bool(call.argument(13, "training", True))
    if call.name in _RECURRENT:
        start = 4 if isinstance(call.argument(3, "has_biases"), bool) else 5  # 5 if it is packed
        layers, rate = call.argument(start, "num_layers"), call.argument(start + 1, "dropout")
        return float(rate) if layers > 1 else 0.0, bool(call.argument(start + 2, "train"))
    training = call.argument(2, "training", call.kwargs.get("train", True))
    return float(call.argument(1, "p", 0.5)), bool(training)


def _compares_labels(call: Call) -> bool:
    tensors = tensors_in(call.args) if call.name in ("eq", "__eq__") else []
    return len({*map(id, tensors)}) == 2 and not all(t.is_floating_point() for t in tensors)
