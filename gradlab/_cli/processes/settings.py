"""What `gradlab check` asks of the process that runs the script. It travels to ranks as JSON."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    command: list[str]  # repeats the run, after `gradlab check --deep A:B --steps N`
    rules: list[str]
    steps: int | None = None
    deep: tuple[int, int] = (0, 0)
    attribute: bool = False
    save: str | None = None
