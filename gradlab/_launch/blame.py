"""Works out from the ranks' endings why a job ended, and which ranks are only bystanders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradlab._diagnosis.merge import RANK, rank_names
from gradlab._launch.messages import Ending, Outcome

# What a healthy rank says when another has died.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|ncclRemoteError"
)
_BACKEND = re.compile(r"gloo|nccl|Dist\w*Error", re.IGNORECASE)


@dataclass(frozen=True)
class Blame:
    """How a whole job ended, and through which ranks."""

    ending: Ending
    culprits: tuple[int, ...] = ()  # the ranks whose own failure ended the job
    waiting: str = ""  # where the others were


def blame(outcomes: Sequence[Outcome], interruption: Ending | None, noun: str = RANK) -> Blame:
    """Why the job ended. `interruption` is the signal that gradlab itself got, if any."""

    def ended(*kinds: str) -> list[Outcome]:
        return [outcome for outcome in outcomes if outcome.ending.kind in kinds]

    cut_off = [o for o in ended("failed") if _lost_a_peer(o.ending.traceback)]
    culprits = [o for o in ended("failed", "signal") if o not in cut_off]
    waiting = _places([*cut_off, *ended("stopped")], noun)
    if interruption:
        return Blame(replace(interruption, traceback=_tracebacks(culprits)), waiting=waiting)
    if not culprits:
        if at_limit := ended("limit"):
            return Blame(at_limit[0].ending)
        if not cut_off:
            return Blame(Ending())
        if gone := ended("finished"):
            left, needy = (rank_names((o.rank for o in group), noun) for group in (gone, cut_off))
            detail = f"{left} left the script while {needy} still waited in a collective"
            return Blame(Ending("failed", detail), waiting=waiting)
        culprits, waiting = cut_off, _places(ended("stopped"), noun)  # so the network itself failed
    details = _grouped(culprits, "detail", noun).items()
    detail = "; ".join(f"on {ranks}, {_worded(text)}" for text, ranks in details)
    ending = replace(culprits[0].ending, detail=detail, traceback=_tracebacks(culprits))
    return Blame(ending, tuple(o.rank for o in culprits), waiting)


def hand_in_problems(outcomes: Sequence[Outcome]) -> list[str]:
    """One message for all the ranks that could not hand in a result for the same reason."""
    problems = dict.fromkeys(outcome.problem for outcome in outcomes if outcome.problem)
    return [
        f"{rank_names(o.rank for o in outcomes if o.problem == problem)} {problem}"
        for problem in problems
    ]


def _lost_a_peer(traceback: str) -> bool:
    """Whether the error is the process group's lost connection, and not, say, a download's."""
    return any(_BACKEND.search(line) for line in traceback.splitlines() if _LOST_PEER.search(line))


def _worded(detail: str) -> str:
    return f"the script was stopped {detail}" if detail.startswith("by ") else detail


def _places(outcomes: Sequence[Outcome], noun: str) -> str:
    return "\n".join(f"{ranks} at {at}" for at, ranks in _grouped(outcomes, "where", noun).items())


def _tracebacks(outcomes: Sequence[Outcome]) -> str:
    texts = _grouped(outcomes, "traceback").items()
    return "\n".join(f"On {ranks}:\n{text}" for text, ranks in texts)


def _grouped(outcomes: Sequence[Outcome], field: str, noun: str = RANK) -> dict[str, str]:
    """Each value that this field of an ending has, and the names of the ranks that share it."""
    groups: dict[str, list[int]] = {}
    for outcome in outcomes:
        if value := getattr(outcome.ending, field):
            groups.setdefault(value, []).append(outcome.rank)
    return {value: rank_names(ranks, noun) for value, ranks in groups.items()}
