"""Chooses the passes to record and replay, and runs the experiments on them."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlab._analysis.graph import params_among, upstream
from gradlab._capture.context import Evidence
from gradlab._capture.guard import is_the_trainings
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.patches import Around
from gradlab._capture.state.calls import Call
from gradlab._capture.torch_internals import REPLAY, next_sequence_number
from gradlab._experiments.replay import inputs, padding, samples, slopes, targets, yardsticks
from gradlab._experiments.replay.bench import Bench, on_host
from gradlab._experiments.replay.calls import why_not_again
from gradlab._experiments.replay.player import Player, Values
from gradlab._experiments.replay.recording import Recording
from gradlab._experiments.replay.tape import CannotReplay, Op, Value, behind
from gradlab._experiments.replay.wiring import Wiring
from gradlab._trace.events import Backward
from gradlab._trace.model import ParamId
from gradlab._trace.replays import REPLAY_EVIDENCE, Replay, Slope
from gradlab._trace.stages import Yardsticks

_MOST_TRIES = 4  # for one kind of pass
_MOST_MODELS = 4  # that take turns on one line
_MOST_KINDS = 16


class Replayer(Evidence):
    """Stores the record's `replays`: one for each kind of pass, and more while that leaves doubt.

    A pass is replayed just after its backward, when its activations are freed and the weights are
    still those that it used. Calls are recorded only while some kind is waiting for its turn, and
    in a look. It also stores the stages' `yardsticks`, from the first replay and from each look.
    """

    name = REPLAY_EVIDENCE
    feature = REPLAY
    may_be_skipped = True  # the step log takes no call while the mode is on

    def install(self, module: Any) -> None:
        self._local = threading.local()
        self._recordings: list[Recording] = []
        self._latest: dict[Hashable, Replay] = {}  # by kind of pass
        self._tries: Counter[Hashable] = Counter()
        self._waiting: set[Hashable] = set()
        self.context.mode.around_call = self._record

    def _record(self, function: Any, call: Call) -> Callable[[Any], object] | None:
        context = self.context
        if self._obstacle() or not context.attending():
            return None
        open_step = context.thread.loop.open_step
        if open_step is not None and open_step.caller() is not None:
            return None  # the optimizer's own work
        return self._safely(self._recording().before, function, call)

    def _safely(self, record: Callable[..., Any], *args: Any) -> Callable[[Any], object] | None:
        """A call that cannot be recorded costs this pass its replay, and not the watch its end."""
        try:
            after = record(*args)
        except Exception as error:
            self._recording().give_up(_reason(error))
            return None
        return partial(self._safely, after) if after else None

    def _recording(self) -> Recording:
        if not hasattr(self._local, "recording"):
            self._local.recording = Recording(self.context)
            self._recordings.append(self._local.recording)
        recording: Recording = self._local.recording
        return recording

    def before_stop(self) -> None:
        self.context.mode.around_look = None
        self._stop_recording()

    def _stop_recording(self) -> None:
        self.context.mode.around_call = None
        for recording in self._recordings:
            recording.clear()
        self._local, self._recordings = threading.local(), []

    def on_backward(self, backward: BackwardPass) -> Around | None:
        event, context = backward.event, self.context
        looks = context.thread.loop.sampling.looking > 0 and context.mode.around_look is not None
        is_inside_a_forward = not event.accumulates and event.retain_graph
        wanted = (event.roots or looks) and not is_inside_a_forward
        return self._around_pass(backward, looks) if wanted else None

    def _around_pass(self, backward: BackwardPass, looks: bool) -> Around:
        context, event, recording = self.context, backward.event, self._recording()
        was_recorded = looks or context.mode.around_call is not None
        losses = [root for root in backward.roots if isinstance(root, Tensor)]
        roots = {recording.value_of(loss): loss.detach() for loss in losses if was_recorded}
        ops = behind(recording.ops, roots)
        with ExitStack() as stack:
            witnesses = slopes.witnesses(context, ops) if event.roots else []
            if witnesses and context.can_hook_nodes(self.name):
                for witness in witnesses:
                    slopes.listen(context, witness, stack)
            # Afterwards, an optimizer that steps inside the pass has changed the weights.
            if comes_first := context.thread.loop.steps_in_passes and not witnesses:
                self._experiment(event, looks, was_recorded, ops, roots, witnesses)
            yield
        if not comes_first:
            self._experiment(event, looks, was_recorded, ops, roots, witnesses)

    def _experiment(
        self,
        event: Backward,
        looks: bool,
        was_recorded: bool,
        ops: list[Op],
        roots: Values,
        witnesses: list[slopes.Witness],
    ) -> None:
        context, recording = self.context, self._recording()
        if looks and ops and not (event.error or recording.problem):
            self._look(event, recording, ops, roots)
        kind = self._kind(event) if event.roots and not event.error else None
        is_due = kind is not None and (kind in self._waiting or kind not in self._latest)
        if is_due:
            replay = Replay(event.step, event.site, problem=Replay.NOT_RECORDED)
            if was_recorded:
                self._tries[kind] += 1
                self._replay(replay, kind, recording, ops, roots, witnesses)
                if self._obstacle() or any(map(why_not_again, ops)):
                    self._tries[kind] = _MOST_TRIES  # the next one would be no different
            self._store(kind, replay)
        looks_on = context.thread.loop.sampling.looking > 1
        if not (is_due or self._waiting or event.error or looks_on):
            self._stop_recording()
        elif not event.retain_graph:  # a generator's graph outlives its critic's pass
            used = behind(ops, roots, past_detach=False)
            recording.keep_graphs(but={value for op in used for value in op.outputs})
            recording.problem, recording.provenance.draws = "", []
        if self._waiting:
            context.mode.around_call = self._record
            uses = (use for kind in self._waiting for use in self._latest[kind].inputs)
            recording.follows_arguments = any(not (u.connected or u.receiver) for u in uses)

    def on_step(self, update: Update) -> None:
        """A loop with one optimizer has shown its kinds of pass by now. A later one can wait."""
        context = self.context
        is_done = context.mode.around_call and self._latest and not self._waiting
        if is_done and len(context.record.optimizers) == 1 and not self._recording().ops:
            self._stop_recording()

    def _look(self, event: Backward, recording: Recording, ops: list[Op], roots: Values) -> None:
        """A pass that cannot be replayed has said so at its first try."""
        nodes = next_sequence_number()
        try:
            player, wiring = self._prepared(recording, ops, roots)
            if terms := yardsticks.terms(wiring):
                with player.isolated():
                    plain = player.run({*roots, *yardsticks.needs(terms)}, {})
                    first = (r for r in self.context.record.replays if r.site == event.site)
                    samples = next((replay.samples for replay in first), [])
                    found = Replay(event.step, event.site, samples=samples)
                    self._measure(found, wiring, player, terms, plain, roots)
        except Exception as error:  # an experiment's fault must not end the watch
            _reason(error)
        finally:
            self.context.thread.loop.node_count += next_sequence_number() - nodes

    def _measure(
        self,
        replay: Replay,
        wiring: Wiring,
        player: Player,
        terms: list[list[yardsticks.Term]],
        plain: Values,
        roots: Values,
    ) -> None:
        """The results are stored by the next fetch, if the replay gave the real pass's loss."""
        if not terms:
            return
        context, readings = self.context, self.context.readings
        if any(yardsticks.may_vary(wiring, repeats[0].prediction) for repeats in terms):
            context.mode.around_look, context.thread.loop.sampling.wants_looks = self._record, True
        losses: list[float] = []
        root, loss = next(iter(roots.items()))
        readings.later(torch.stack([loss.sum(), plain[root].sum()]), losses.extend)

        def store(found: Yardsticks) -> None:
            if math.isclose(*losses, rel_tol=0.02, abs_tol=1e-6):
                found.loss = losses[0]
                self.context.record.stages.yardsticks.append(found)

        batch = next(iter(replay.samples), None)
        for repeats in terms:
            prediction = repeats[0].prediction
            if prediction.target and (own := yardsticks.own_targets(wiring, prediction)):
                for hook in context.hooks.on_target:
                    hook(plain[prediction.target], own)
            found = Yardsticks(replay.step, replay.site, prediction.reader.site)
            yardsticks.measure(wiring, player, plain, repeats, batch, found, readings, store)

    def _prepared(
        self, recording: Recording, ops: list[Op], roots: Values
    ) -> tuple[Player, Wiring]:
        if problem := self._obstacle() or recording.problem:
            raise CannotReplay(problem)
        for root in roots:
            if root.is_leaf:
                raise CannotReplay(root.problem or "its loss was not computed from a weight")
        weights = {value: tensor for tensor, value in recording.values.items() if value}
        return Player(ops, weights), Wiring(ops, [*roots], weights)

    def _obstacle(self) -> str:
        """What keeps every pass of this run from being replayed, if anything."""
        if self.context.registry.any_replicated:
            return "`nn.DataParallel` runs its model on several devices"
        return "its weights are sharded" if self.context.registry.any_sharded else ""

    def _kind(self, event: Backward) -> Hashable | None:
        """Its line, the form of its loss, and the models that it trains. None past the limits."""
        record, line = self.context.record, (event.site, event.outline)
        reached: Iterable[ParamId] = event.reached
        if self.context.thread.loop.steps_in_passes:  # the pass may be yet to run
            reached = params_among(record, upstream(record, event.roots))
        modules = {record.params[param].module for param in reached}
        kind = line, frozenset(record.lineage(module, built=True)[:1] for module in modules)
        if kind in self._latest:
            return kind
        on_line = sum(other[0] == line for other in self._latest)  # type: ignore[index]
        return kind if on_line < _MOST_MODELS and len(self._latest) < _MOST_KINDS else None

    def _store(self, kind: Hashable, replay: Replay) -> None:
        """A failure is kept only until a later pass of its kind succeeds."""
        replays, earlier = self.context.record.replays, self._latest.get(kind)
        if earlier is not None and earlier.problem:
            replays.remove(earlier)
        if not (replay.problem and earlier and not earlier.problem):
            replays.append(replay)
            self._latest[kind] = replay
        self._waiting.discard(kind)
        tries = _MOST_TRIES // 2 if replay.problem else _MOST_TRIES
        if (replay.problem or _leaves_doubt(replay)) and self._tries[kind] < tries:
            self._waiting.add(kind)

    def _replay(
        self,
        replay: Replay,
        kind: Hashable,
        recording: Recording,
        ops: list[Op],
        roots: Values,
        witnesses: list[slopes.Witness],
    ) -> None:
        context, nodes = self.context, next_sequence_number()
        replay.functions = tuple(witness.call.owner.__name__ for witness in witnesses)
        try:
            (player, wiring), earlier = (
                self._prepared(recording, ops, roots),
                self._latest.get(kind),
            )
            is_first = earlier is None or bool(earlier.problem)
            terms = yardsticks.terms(wiring) if is_first else []
            with player.isolated():
                kept = [value for w in witnesses for value in slopes.operands(ops, w)]
                bench = Bench(
                    wiring,
                    player,
                    roots,
                    [*kept, *roots, *yardsticks.needs(terms)],
                    context.readings,
                )
                versions = player.versions()
                found = Replay(replay.step, replay.site, functions=replay.functions)
                found.rounding, found.woken = bench.rounding, bench.woken
                found.held = bench.kinds_held()
                proven = self._who_sees_whom(found, bench, recording) if is_first else set()
                self._measure(found, wiring, player, terms, bench.exact, roots)
                found.inputs = [*inputs.measure(bench, recording.ops, proven)]
                found.unnamed_unused = inputs.any_unnamed_is_unused(bench)
                for witness in witnesses:
                    found.slopes += slopes.measure(context, bench, witness)
                if player.versions() != versions:
                    raise CannotReplay("a call wrote into its operand without saying so")
            for field in found.__struct_fields__:
                setattr(replay, field, getattr(found, field))
        except CannotReplay as error:
            replay.problem = str(error)
        except Exception as error:  # an experiment's fault must not end the watch
            replay.problem = _reason(error)
        finally:
            context.thread.loop.node_count += next_sequence_number() - nodes

    def _who_sees_whom(self, replay: Replay, bench: Bench, recording: Recording) -> set[Value]:
        """Gives the inputs that were seen to change a prediction."""
        copies, regions = targets.copies(bench), padding.regions(bench)
        axes = {region.entry: region.axis for region in regions}
        shifted = (copy for copy in copies if copy.shift and copy.cells.shape[1] > 1)
        axes |= {copy.source: copy.axis for copy in shifted if copy.axis is not None}
        own = set(bench.wiring.ops)
        elsewhere = {value for op in recording.ops if op not in own for value in op.reads}
        hints = samples.Hints(axes, self._batch_sizes(recording), elsewhere)
        replay.samples = [*samples.measure(bench, hints)]
        independent = all(0 <= s.mixing <= bench.rounding for s in replay.samples)
        for copy in copies:
            is_known = copy.shift or copy.axis in (None, *(s.axis for s in replay.samples))
            is_autoencoder = not (copy.shift or copy.tokens) and copy.cells.shape[1] > 1
            if is_autoencoder or not is_known:
                continue
            if found := targets.measure(bench, copy, copies, independent):
                replay.positions.append(found)
        replay.padding = [*filter(None, (padding.measure(bench, region) for region in regions))]
        content = bench.wiring.upstream(bench.wiring.entries).intersection(bench.wiring.inputs)
        return content if len(content) == 1 and any(s.first for s in replay.samples) else set()

    def _batch_sizes(self, recording: Recording) -> set[int]:
        """Rows that a loader gave together, or that were drawn in no order, are samples."""
        counts = set()
        for fetched in self.context.feeds.given:
            with suppress(TypeError):
                counts.add(len(fetched.indices))
        for index in map(on_host, recording.provenance.draws):
            if index.dtype.kind == "i" and (index[1:] < index[:-1]).sum() > 1:
                counts.add(len(index))
        return counts


def _reason(error: Exception) -> str:
    if is_the_trainings(error):
        raise error
    is_memory = isinstance(error, MemoryError) or "memory" in str(error)
    fault = f"{Replay.OWN_FAULT} ({type(error).__name__})"
    return "there is too little memory" if is_memory else fault


def _leaves_doubt(replay: Replay) -> bool:
    """An input may be dropped on purpose in some steps, and a gradient may be zero at first."""
    unused = any(use.used is False for use in replay.inputs)
    return unused or any(slope.problem == Slope.NO_GRADIENT for slope in replay.slopes)
