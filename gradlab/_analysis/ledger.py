"""Follows what each backward pass added to each `.grad`, until it is applied or cleared."""

from collections import defaultdict
from dataclasses import dataclass, field

from gradlab._trace.events import Backward, Clip, Edit, Event, Gap, Read, Step, Unscale, ZeroGrad
from gradlab._trace.model import Grads, ParamId
from gradlab._trace.record import Record


@dataclass
class Contribution:
    """One part of what a `.grad` holds, and the step that has applied it, if any."""

    backward: Backward | None  # None for a gradient that the user assigned
    applied_by: Step | None = None
    noted: tuple[int, ...] = ()  # the `id` of each of the ledger's sets that already has its pass


@dataclass
class Application:
    """What one step found in one `.grad`."""

    step: Step
    param: ParamId
    fresh: list[Backward | None]
    repeated: Contribution | None  # the newest part that a step had already applied
    finite: bool
    zero: bool
    last_cleared: ZeroGrad | None


@dataclass
class Discard:
    """Parameters whose gradient from one backward pass was cleared before any step applied it."""

    clear: Event
    backward: Backward
    params: list[ParamId] = field(default_factory=list)


class Ledger:
    """Which step applied each pass's gradient, and which gradients were cleared or read."""

    def __init__(self, record: Record) -> None:
        self.applications: list[Application] = []
        self.discards: list[Discard] = []
        self.applied_by: dict[int, list[Step]] = defaultdict(list)  # by backward id
        self.fed: set[int] = set()  # steps that found some gradient
        self.consumed: set[int] = set()  # passes whose gradient the user's own code took over
        self.measured: set[int] = set()  # passes whose gradient the user's own code summarized
        self.clipped: set[int] = set()
        self.fresh_at_clip: dict[int, set[ParamId]] = {}
        self.unscaled_in_error: list[Backward] = []  # divided by a scale that they never had
        self.held: dict[ParamId, list[Contribution]] = defaultdict(list)
        self._grads: Grads = {}
        self._cleared: dict[ParamId, ZeroGrad] = {}
        self._last_backward: Backward | None = None
        for event in record.events:
            self._replay(event)
            self._grads.update(event.grads)

    def _replay(self, event: Event) -> None:
        match event:
            case Backward(accumulates=True):
                self._last_backward = event
                if event.in_closure:
                    self.consumed.add(event.id)  # the optimizer asked for it
                for param in event.reached:
                    self.held[param].append(Contribution(event))
            case ZeroGrad(effective=True):
                self._clear(event, event.params)
                self._cleared.update(dict.fromkeys(event.params, event))
            case Step(effective=True):
                self._apply(event)
            case Step(skipped="overflow"):
                self._note(event.params, self.consumed)
            case Unscale():
                fresh = (part.backward for param in event.params for part in self._fresh(param))
                plain = {b.id: b for b in fresh if b and not b.scale}
                self.unscaled_in_error += plain.values()
            case Gap():
                for param, stats in event.grads.items():
                    self.held[param] = [] if stats is None or stats.zero else [Contribution(None)]
            case Read():
                passes = self.consumed if event.whole else self.measured
                self._note(event.params, passes)
                if not event.params and self._last_backward is not None:
                    passes.add(self._last_backward.id)
            case Clip():
                self._note(event.params, self.clipped)
                self.fresh_at_clip[event.id] = set(filter(self._has_fresh, event.params))
            case Edit():
                for param in event.grads:
                    # Reworking an applied gradient shows that it is kept on purpose.
                    if event.replaced or not self._has_fresh(param):
                        self._note((param,), self.consumed)
                        self.held[param] = [Contribution(None)]

    def _fresh(self, param: ParamId) -> list[Contribution]:
        return [part for part in self.held.get(param, ()) if part.applied_by is None]

    def _has_fresh(self, param: ParamId) -> bool:
        parts = self.held.get(param, [])
        return bool(parts) and parts[-1].applied_by is None

    def _note(self, params: tuple[ParamId, ...], passes: set[int]) -> None:
        """Add to `passes` those whose gradient these parameters hold, and no step has applied.

        It stops at the first that an earlier call added, so that many calls in a step stay cheap.
        """
        for param in params:
            for part in reversed(self.held.get(param, ())):
                if part.applied_by is not None or id(passes) in part.noted:
                    break
                part.noted += (id(passes),)
                if part.backward is not None:
                    passes.add(part.backward.id)

    def _clear(self, event: Event, params: tuple[ParamId, ...]) -> None:
        discards: dict[int, Discard] = {}
        for param in params:
            for part in self.held.pop(param, ()):
                if part.applied_by is None and part.backward is not None:
                    key = part.backward.id
                    discards.setdefault(key, Discard(event, part.backward)).params.append(param)
        self.discards += discards.values()

    def _apply(self, step: Step) -> None:
        passes: set[int] = set()
        for param in step.params:
            parts, stats = self.held.get(param), self._grads.get(param)
            if not parts or stats is None:
                continue
            self.fed.add(step.id)
            fresh = self._fresh(param)
            old = [part for part in parts if part.applied_by is not None]
            self.applications.append(
                Application(
                    step,
                    param,
                    [part.backward for part in fresh],
                    old[-1] if old else None,
                    stats.finite,
                    stats.zero,
                    self._cleared.get(param),
                )
            )
            passes.update(part.backward.id for part in fresh if part.backward)
            self.held[param] = [Contribution(parts[-1].backward, step)]
            after = step.grads.get(param, stats)
            if after is None or after.zero:  # some optimizers clear what they apply
                del self.held[param]
        for key in passes:
            self.applied_by[key].append(step)
