"""One optimizer's part of a step, where several take turns with passes of their own."""

from msgspec.structs import replace

from gradlab._comparison.runs import TapKey
from gradlab._trace.events import Backward, Clip, Step
from gradlab._trace.record import Record
from gradlab._trace.sketches import Tap


def events_of_turn(
    record: Record, step: int, turn: int | None
) -> tuple[list[Backward], list[Clip]]:
    """Without a `turn`, those of the whole step."""
    passes: list[list[Backward]] = [[]]
    clips: list[list[Clip]] = [[]]
    has_stepped = False
    for event in (event for event in record.events if event.step == step):
        if isinstance(event, Backward) and event.accumulates:
            if has_stepped and turn is not None:
                passes, clips = [*passes, []], [*clips, []]
            passes[-1].append(event)
            has_stepped = False
        elif isinstance(event, Clip):
            clips[-1].append(event)
        has_stepped |= isinstance(event, Step)
    place = min(turn or 0, len(passes) - 1)
    return passes[place], clips[place]


def taps_up_to(turn: int, taps: dict[TapKey, Tap]) -> dict[TapKey, Tap]:
    return {
        key: tap if tap.grad_turn <= turn else replace(tap, grad=None, arrival=0)
        for key, tap in taps.items()
        if tap.turn <= turn
    }


def loss_of(passes: list[Backward]) -> float | None:
    values = [event.value for event in passes if event.value is not None]
    return sum(values) if values else None
