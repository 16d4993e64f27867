"""A whole checked run: the record of each process, and how the run ended."""

from typing import Literal

from gradlab._trace.model import Data
from gradlab._trace.record import Record


class Job(Data):
    """All that a report is made from, so that a saved trace gives the live run's report."""

    records: dict[int, Record] = {}  # by rank or process, of those that left one
    lead: int = 0  # whose record a file has as its `trace`
    processes: int = 1
    noun: str = "rank"  # or "process", where the script started them in no one group
    followed: bool = False  # the script started some of them
    whole: bool = True  # False for a lone record, which knows nothing of other ranks or of the end
    ended: Literal["finished", "limit", "failed", "signal", "stopped"] = "finished"
    detail: str = ""  # of the ending, in words
    traceback: str = ""
    culprits: tuple[int, ...] = ()  # the ranks whose own failure ended it
    waiting: str = ""  # where the others were
    held_back: tuple[str, ...] = ()  # the files that were put back, as it was stopped

    @classmethod
    def of(cls, record: Record) -> "Job":
        return cls({record.rank: record}, record.rank, whole=False)

    @property
    def record(self) -> Record:
        return self.records[self.lead]
