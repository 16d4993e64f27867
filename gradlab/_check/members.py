"""Decides from the outcomes of a run which processes its report speaks of, and by what numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.text import Text

from gradlab._diagnosis.merge import PROCESS, RANK
from gradlab._launch.blame import Blame, blame, hand_in_problems
from gradlab._launch.messages import Ending, Outcome
from gradlab._support.secrets import masked
from gradlab._trace import storage
from gradlab._trace.events import Backward, Step
from gradlab._trace.record import CHILD_PROCESSES, Job, Record

_Loaded = tuple[Outcome, Record | None]


@dataclass(frozen=True)
class Members:
    """The processes of one run, and how it ended."""

    traces: Sequence[tuple[int, Record, Path]]  # of those that left one: number, record, folder
    processes: int
    cause: Blame
    problems: list[str] = field(default_factory=list)
    followed: bool = False  # the script started some of them
    noun: str = RANK
    first_rank: int = 0  # above 0 if rank 0 ran out of this gradlab's sight, perhaps under another

    def job(self, arguments: Sequence[str], traceback: str = "") -> Job:
        """The run as the views take it. `traceback` is one that Python itself has printed."""
        ending = self.cause.ending
        return Job(
            records={number: record for number, record, _ in self.traces},
            lead=min((number for number, _, _ in self.traces), default=0),
            processes=self.processes,
            noun=self.noun,
            followed=self.followed,
            ended=ending.kind,
            detail=ending.detail,
            traceback=masked(
                Text.from_ansi(traceback or ending.traceback).plain, arguments
            ).rstrip(),
            culprits=self.cause.culprits,
            waiting=self.cause.waiting,
        )


def members(outcomes: Sequence[Outcome], processes: int, interruption: Ending | None) -> Members:
    """The ranks that gradlab started or, if their children trained, all that trained."""
    problems = hand_in_problems(outcomes)
    own = [_load(outcome, f"rank {outcome.rank}'s trace", problems) for outcome in outcomes]
    cause = blame(outcomes, interruption)
    children = [
        _load(replace(child, base=outcome.base), "a child process's trace", problems)
        for outcome in outcomes
        for child in outcome.children
    ]
    if not children:
        first = min(_rank(outcome, record) for outcome, record in own)
        return Members(_traces(own), processes, cause, problems, first_rank=first)

    if processes == 1:  # Python has printed its traceback
        cause = Blame(replace(outcomes[0].ending, traceback=""))
    loaded = [(outcome, record) for outcome, record in own if record is None or _trained(record)]
    loaded, noun = _numbered([*loaded, *children])
    traces = _traces(loaded)
    # A parent that did not train is left out, but not what it knows of unwatched children.
    for _, parent in own:
        if parent and traces:
            for what in tuple(parent.missed.get(CHILD_PROCESSES, ())):
                note_unwatched(traces[0][1], what)
    count = loaded[-1][0].rank + 1
    among = blame([outcome for outcome, _ in loaded], None, noun)
    if cause.ending.kind == "finished" and among.ending.kind == "failed":
        # The script has dealt with it, and would exit with 0.
        detail = f"{among.ending.detail}; its parent went on"
        cause = replace(among, ending=Ending(detail=detail))
    # A parent's error mostly repeats its child's, as that of `mp.spawn` does.
    elif cause.ending.kind == "finished" or (among.culprits and cause.ending.kind != "signal"):
        cause = replace(among, ending=replace(among.ending, traceback=cause.ending.traceback))
    else:
        cause = replace(cause, culprits=())
    # Machines hold equal shares of the ranks. A smaller gap is a rank 0 here that did not train.
    first = loaded[0][0].rank if loaded[0][0].rank >= len(loaded) else 0
    return Members(traces, count, cause, problems, followed=True, noun=noun, first_rank=first)


def _rank(outcome: Outcome, record: Record | None) -> int:
    return record.rank if record and record.world_size > 1 else outcome.rank


def _load(outcome: Outcome, name: str, problems: list[str]) -> _Loaded:
    try:
        return outcome, None if outcome.result is None else storage.loads(outcome.result, name)
    except storage.TraceError as error:
        problems.append(str(error))
        return outcome, None


def _traces(loaded: Sequence[_Loaded]) -> list[tuple[int, Record, Path]]:
    return [(outcome.rank, record, Path(outcome.base)) for outcome, record in loaded if record]


def _trained(record: Record) -> bool:
    return bool(record.stop_cause) or any(isinstance(e, Backward | Step) for e in record.events)


def _numbered(loaded: list[_Loaded]) -> tuple[list[_Loaded], str]:
    """Number processes by rank if they formed one group, and otherwise in starting order."""
    sizes = {record.world_size for _, record in loaded if record and _trained(record)}
    numbers = [_rank(outcome, record) for outcome, record in loaded]
    grouped = len(sizes) == 1 and sizes != {1} and len({*numbers}) == len(numbers)
    pairs = zip(numbers if grouped else range(len(loaded)), loaded, strict=True)
    numbered = [(replace(outcome, rank=number), record) for number, (outcome, record) in pairs]
    return sorted(numbered, key=lambda pair: pair[0].rank), RANK if grouped else PROCESS


def note_unwatched(record: Record, what: str) -> None:
    """Add to a record that some child process trained without a watch."""
    if what not in record.unseen:
        record.unseen[what] = None
        record.missed.setdefault(CHILD_PROCESSES, []).append(what)
