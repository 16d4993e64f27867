"""A folder of numbered checkpoints, each of which is either complete or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Store:
    folder: Path
    keep: int

    def checkpoints(self) -> list[Path]:
        """The complete ones, oldest first."""
        steps = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return [self.folder / f"step-{n}" for n in sorted(filter(str.isdecimal, steps), key=int)]

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yield a draft folder to fill. One rename publishes it; only then do old ones go."""
        draft, path = self.folder / "draft", self.folder / f"step-{step}"
        shutil.rmtree(draft, ignore_errors=True)  # left by a run that died while saving
        draft.mkdir(parents=True)
        yield draft
        for file in draft.iterdir():
            with file.open("rb+") as written:
                os.fsync(written.fileno())  # or a power cut could publish empty files
        if path.exists():  # after resuming from an earlier checkpoint
            self._discard(path)
        draft.rename(path)
        for old in self.checkpoints()[: -self.keep]:
            self._discard(old)

    def clear(self) -> None:
        """Remove an earlier run's checkpoints, which would pass for this run's."""
        for path in self.checkpoints():
            self._discard(path)

    def _discard(self, path: Path) -> None:
        """Rename first: a half-deleted checkpoint must not keep its name."""
        trash = self.folder / "discarded"
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))
