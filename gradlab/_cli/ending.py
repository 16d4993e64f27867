"""How a checked script ended."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Ending:
    kind: Literal["finished", "limit", "failed", "signal"] = "finished"
    detail: str = ""  # in words, for the summary
    signal: int = 0
