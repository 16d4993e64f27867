"""What the models and the losses are given, in training and in evaluations."""

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass, ModelCall, Output
from gradlab._capture.measure.batches import named_tensors
from gradlab._capture.measure.losses import BY_LABEL
from gradlab._capture.measure.profiles import Profiler, thinned
from gradlab._capture.measure.tensors import has_values
from gradlab._capture.source.attributes import is_training
from gradlab._capture.source.module_calls import called_in
from gradlab._capture.state.calls import LOSSES, Call
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.stages import FIRST_LOOK, ModelUse, Targets

_MOST, _MOST_INPUTS, _MOST_IDS, _NORMED_ROWS = 64, 8, 2048, 8
_TRAINING_BATCHES, _TARGET_BATCHES, _OTHER_BATCHES = 1, 4, 8  # from one line in one step
_FILLS = "ones zeros full ones_like zeros_like full_like new_ones new_zeros new_full fill_ zero_"


@dataclass
class _Calls:
    """A `ModelUse`, and what it takes to add to it."""

    use: ModelUse
    module: "weakref.ref[nn.Module]"
    profilers: dict[str, Profiler] = field(default_factory=dict)
    in_step: int = 0
    norms: int = 0  # that have run in the present call


class Inputs(Evidence):
    """Stores the stages' `uses`, from traced steps and glances."""

    name = "data"
    calls = frozenset({"embedding", "batch_norm"})
    may_be_skipped = True

    def install(self, module: Any) -> None:
        self._numbers: dict[int, int] = {}  # by form
        self._known: dict[Hashable, _Calls] = {}
        self._with_grad: dict[Hashable, _Calls] = {}  # since the last backward pass
        self._current: _Calls | None = None
        self._trained_norms: set[tuple[int, int]] = set()  # by model, and place in its forward
        self._first_rows: WeakTable[Tensor] = WeakTable()  # two columns of each embedding
        self.context.registry.other_tables.set(self._first_rows, True)

    def on_model_call(self, call: ModelCall) -> None:
        step, self._current = self.context.thread.loop.counter.steps, None
        key = call.form, call.site, is_training(call.module), torch.is_grad_enabled()
        if (calls := self._known.get(key)) is None:
            if len(self._known) >= _MOST:
                return
            number = self._numbers.setdefault(call.form, len(self._numbers))
            use = ModelUse(number, type(call.module).__name__, call.site, key[2], step)
            calls = self._known[key] = _Calls(use, weakref.ref(call.module))
            self.context.record.stages.uses.append(use)
        use, calls.module = calls.use, weakref.ref(call.module)
        if step != use.step:
            use.every_step |= step == use.step + 1
            use.step, use.norms, use.untrained, calls.in_step = step, [], {}, 0
            if not use.trains:
                use.inputs, calls.profilers = {}, {}
        if torch.is_grad_enabled():
            self._with_grad[key] = calls
        calls.in_step += 1
        is_routine = use.every_step or (use.training and torch.is_grad_enabled())
        if calls.in_step <= (_TRAINING_BATCHES if is_routine else _OTHER_BATCHES):
            self._current, calls.norms = calls, 0
            self._profile(calls, called_in(call.frame)[1])

    def _profile(self, calls: _Calls, arguments: dict[str, Any]) -> None:
        # An input may need a gradient, as a PINN's does.
        given = {
            k: v.detach() if type(v) is Tensor and v.is_leaf else v for k, v in arguments.items()
        }
        found = (pair for name, value in given.items() for pair in named_tensors(value, name))
        for name, tensor in [*found][:_MOST_INPUTS]:
            marks = self.context.registry.marks.get(arguments.get(name, tensor))
            calls.use.fed_back |= bool(marks and marks.cuts)
            if name not in calls.profilers and has_values(tensor):
                calls.profilers[name] = Profiler(self.context.readings, tensor)
                calls.use.inputs[name] = calls.profilers[name].profile
            if name in calls.profilers:
                calls.profilers[name].add(tensor)

    def after_call(self, call: Call) -> None:
        if (calls := self._current) is None:
            return
        if call.name == "embedding":
            self._look_up(calls.use, call.argument(0, "input"), call.argument(1, "weight"))
            return
        layer, calls.norms = (calls.use.model, calls.norms), calls.norms + 1
        given, mean, variance = map(
            call.argument, range(3), ("input", "running_mean", "running_var")
        )
        if call.argument(5, "training") or mean is None:
            self._trained_norms.add(layer)
        elif layer in self._trained_norms and calls.use.step >= FIRST_LOOK and has_values(given):
            rows = thinned(given.detach(), 0, _NORMED_ROWS)
            centred = rows.float() - mean.view(-1, *[1] * (rows.dim() - 2))
            size = centred.square_().mean() / (variance + 1e-5).mean()
            norms, site = calls.use.norms, self.context.sites.here()
            self.context.readings.later(size, lambda v: norms.append((layer[1], site, v[0] ** 0.5)))

    on_glance = after_call

    def _look_up(self, use: ModelUse, ids: Tensor, weight: Tensor) -> None:
        """Weight decay only shortens a row, and a gradient turns it."""
        registry = self.context.registry
        if not (has_values(ids) and has_values(weight) and weight.dim() == 2 <= weight.shape[1]):
            return
        if (first := self._first_rows.get(weight)) is None:
            marks = registry.marks.get(weight)
            if marks is not None and marks.random and weight.requires_grad and not use.step:
                self._first_rows.set(weight, weight.detach()[:, :2].clone())
        elif (
            use.step >= FIRST_LOOK
            and len(first) == len(weight)
            and (tracked := registry.find(weight))
        ):
            first = first.to(weight.device)
            ids = thinned(ids.flatten(), 0, _MOST_IDS)
            old, new = first[ids].float(), weight.detach()[ids, :2].float()
            turned = (old[:, 0] * new[:, 1] - old[:, 1] * new[:, 0]).abs()
            share = (turned < 1e-5 * (old * new).sum(1)).float().mean()
            store = partial(use.untrained.setdefault, tracked.info.name)
            self.context.readings.later(share, lambda values: store(values[0]))

    def on_backward(self, backward: BackwardPass) -> None:
        self._current = None
        if self._with_grad and backward.event.accumulates:
            for calls in self._with_grad.values():  # a validation's mode has ended by now
                module = calls.module()
                calls.use.trains |= module is None or is_training(module) == calls.use.training
            self._with_grad.clear()


class LossTargets(Evidence):
    """Stores the stages' `targets`, and writes a tensor's mark `filled`."""

    name = "targets"
    calls = LOSSES

    def install(self, module: Any) -> None:
        self._known: dict[Hashable, tuple[Targets, Profiler]] = {}
        self._in_step: Counter[Hashable] = Counter()
        self._fills = frozenset(_FILLS.split())

    def on_output(self, output: Output) -> None:
        name, marks = output.call.name, [marks for _, marks in output.operands]
        is_copy = len(marks) == 1 and name != "__setitem__" and bool(marks[0] and marks[0].filled)
        is_number = not marks and output.tensor.dim() == 0
        output.marks.filled = name in self._fills or is_copy or is_number

    def after_call(self, call: Call) -> None:
        if not (isinstance(call.result, Tensor) and call.result.requires_grad):
            return
        context, (given, target) = self.context, call.loss_arguments()
        if not (has_values(given) and has_values(target)) or target.requires_grad:
            return
        marks, classes = context.registry.marks.get(target), None
        if call.name in (*BY_LABEL, "ctc_loss"):
            axis = 1 if call.name in BY_LABEL and given.dim() > 1 else -1
            classes = given.shape[axis]
            target = target.argmax(axis) if target.is_floating_point() else target
        from_data = marks is None or not (marks.filled or marks.cuts or marks.frozen)
        found = Targets(context.sites.here(), call.name, classes, from_data and context.traced)
        blank = call.kwargs.get("blank", 0)
        if not (marks and marks.filled and found.site in self._known):
            self.on_target(
                target, found, blank if call.name == "ctc_loss" else call.kwargs.get("ignore_index")
            )

    on_glance = after_call

    def on_target(self, target: Tensor, found: Targets, ignored: object = None) -> None:
        loop, site = self.context.thread.loop, found.site
        if site not in self._known:
            if len(self._known) >= _MOST:
                return
            profiler = Profiler(self.context.readings, target, are_labels=True)
            found.profile, self._known[site] = profiler.profile, (found, profiler)
            self.context.record.stages.targets.append(found)
            loop.sampling.wants_looks |= found.from_data
        if self._known[site][0].classes != found.classes:  # the line also scores another head
            return
        found, profiler = self._known[site]
        self._in_step[site] = 1 + self._in_step[site] * (found.last_step == loop.counter.steps)
        found.last_step = loop.counter.steps
        if self._in_step[site] <= _TARGET_BATCHES:
            profiler.add(target, ignored)
