"""Takes a loss scale out of what is recorded of a backward pass."""

from gradlab._trace.events import Backward


def set_scale(event: Backward, scale: float | None) -> None:
    """Call it once the event's `value` has arrived."""
    event.scale = scale
    if event.value and scale:
        event.value /= scale
