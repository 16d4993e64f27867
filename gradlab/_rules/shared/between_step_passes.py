"""Finds backward passes that run between training steps, and slip into the next one."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gradlab._rules.run import Run
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import SiteId


@dataclass
class Stray:
    backward: Backward
    own: Backward  # the pass that the step is for
    step: Step


def strays(run: Run) -> dict[SiteId | None, list[Stray]]:
    """By call: its passes only ever come first in a step, on top of what most steps consist of."""
    windows: dict[int, list[Backward]] = defaultdict(list)
    steps: dict[int, Step] = {}
    for backward in run.backwards:
        for step in run.ledger.applied_by[backward.id][:1]:
            steps[step.id] = step
            windows[step.id].append(backward)
    usual = Counter(tuple(b.site for b in window) for window in windows.values())
    found: dict[SiteId | None, list[Stray]] = defaultdict(list)
    regular: set[SiteId | None] = set()
    for key, window in windows.items():
        sites = tuple(backward.site for backward in window)
        rest = sites[sites.count(sites[0]) :]
        if rest and sites[0] not in rest and usual[rest] > usual[sites]:
            found[sites[0]].append(Stray(window[0], window[-1], steps[key]))
            regular.update(rest)
        else:
            regular.update(sites)
    return {site: group for site, group in found.items() if site not in regular}


def same_kind(first: Backward, second: Backward) -> bool:
    """Whether two passes look like one loss on different batches."""
    return first.outline == second.outline and first.reached == second.reached


def is_evaluation(run: Run, backward: Backward, own: Backward) -> bool:
    """A penalty has a step after it every time, and a run can end on a validation with none."""
    last = run.backwards[-1]
    if last.site != backward.site or run.next_update(last.id) is not None:
        return False
    # In each of the last steps, it is a micro-batch of a window that has grown.
    steps = {other.step for other in run.backwards if other.site == last.site}
    finished = not run.record.stopped_early and not steps >= {last.step - 1, last.step - 2}
    return run.in_eval(run.stepped.intersection(last.reached)) or (
        finished and same_kind(backward, own)
    )
