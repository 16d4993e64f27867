"""Remembers which keys a training loop has shown, and so which of its steps are worth keeping."""

from collections.abc import Hashable

from gradlab._capture.hooks import Detail, HookTable, Individual, Peak
from gradlab._trace.events import Event

SIGHTINGS = 5  # of each key are kept: no rule asks for more before it believes in a pattern
_PEAKS = 64


class NewBehaviourDetector:
    """Counts the keys that the kinds of evidence give to events. It knows nothing of their meaning.

    A step with no fresh key can be dropped, and a rule that asks whether something happened, or
    happened a few times, still gets the right answer.
    """

    def __init__(self, hooks: HookTable) -> None:
        self._keys_of = hooks.keys
        self._sightings: dict[Hashable, int] = {}
        self._highest: dict[Hashable, float] = {}
        self.peak_steps: dict[Hashable, list[int]] = {}
        self.rare_steps: set[int] = set()  # those with a rare key that is no `Individual`

    def rarity(self, events: list[Event]) -> tuple[bool, bool]:
        """Whether the events show a key for the first time, and whether one that is still rare."""
        new, rare, sightings = False, False, self._sightings
        for event in events:
            for keys in self._keys_of.get(type(event), ()):
                for key in keys(event):
                    if type(key) is Peak:
                        if key.value > self._highest.get(key.key, 0.0):
                            self._note_peak(key, event.step)
                    elif (count := sightings.get(key, 0)) < SIGHTINGS:
                        sightings[key], rare = count + 1, True
                        new = new or not (count or type(key) is Detail)
                        if not _is_individual(key):
                            self.rare_steps.add(event.step)
        return new, rare

    def forget_individuals(self) -> None:
        """Most of them are gone. The keys of the others will count as new once more."""
        self._sightings = {k: n for k, n in self._sightings.items() if not _is_individual(k)}

    def _note_peak(self, peak: Peak, step: int) -> None:
        """A value that keeps climbing is remembered ever more coarsely, but always at its top."""
        self._highest[peak.key] = peak.value
        steps = self.peak_steps.setdefault(peak.key, [])
        steps[:] = [*(steps[::2] if len(steps) >= _PEAKS else steps), step]


def _is_individual(key: Hashable) -> bool:
    return type(key.key if type(key) is Detail else key) is Individual
