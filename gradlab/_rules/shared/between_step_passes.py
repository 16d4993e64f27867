"""Finds backward passes that run between training steps, and slip into the next one."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gradlab._analysis.facts import Facts
from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import SiteId


@dataclass
class BetweenStepPass:
    """A pass that ran between two steps, and whose gradient the second one applied."""

    backward: Backward
    own: Backward  # the pass that the step is for
    step: Step


@once
def between_step_passes(run: Facts) -> dict[SiteId | None, list[BetweenStepPass]]:
    """By their site, the passes that only ever come first in a step, before its usual ones."""
    usual = Counter(tuple(b.site for b in window) for _, window in run.windows)
    found: dict[SiteId | None, list[BetweenStepPass]] = defaultdict(list)
    regular: set[SiteId | None] = set()
    for step, window in run.windows:
        sites = tuple(backward.site for backward in window)
        rest = sites[sites.count(sites[0]) :]
        if rest and sites[0] not in rest and usual[rest] > usual[sites]:
            found[sites[0]].append(BetweenStepPass(window[0], window[-1], step))
            regular.update(rest)
        else:
            regular.update(sites)
    return {site: group for site, group in found.items() if site not in regular}


def same_kind(first: Backward, second: Backward) -> bool:
    """Whether two passes look like one loss on different batches."""
    return first.outline == second.outline and first.reached == second.reached


def is_evaluation(run: Facts, backward: Backward, own: Backward) -> bool:
    """Whether this pass is a validation's, given the pass `own` that trains.

    A penalty has a step after it every time, while a run can end on a validation with none.
    """
    last = run.backwards[-1]
    if last.site != backward.site or run.next_update(last.id) is not None:
        return False
    # In each of the last steps, it is a micro-batch of a window that has grown.
    steps = {other.step for other in run.backwards if other.site == last.site}
    finished = not run.record.stopped_early and not steps >= {last.step - 1, last.step - 2}
    looks_like_one = same_kind(backward, own) or _reaches_an_input(run, backward)
    return run.in_eval(run.stepped.intersection(last.reached)) or (finished and looks_like_one)


def _reaches_an_input(run: Facts, backward: Backward) -> bool:
    """As a saliency map does, and a penalty on the weights does not."""
    reached = run.sources.reached(*run.with_graph(backward).roots)
    return bool(reached & mere_inputs(run.record))
