"""Numbered `save_state` folders, and resuming from the latest that is complete."""

import json
import shutil
from pathlib import Path
from typing import Any

import options
from accelerate import Accelerator

KEEP = 2


class Checkpoints:
    def __init__(self, accelerator: Accelerator, folder: Path, settings: dict[str, Any]) -> None:
        """`settings` are the options that a resumed run must share with the saved one."""
        self.accelerator, self.folder, self.settings = accelerator, folder, settings

    def save(self, step: int) -> None:
        path = self.folder / f"step-{step}"
        self.accelerator.save_state(str(path))
        self.accelerator.wait_for_everyone()  # each rank writes its own random state
        if self.accelerator.is_main_process:
            # Last and in one move, so that a save that was cut short is never the latest.
            (path / "settings.part").write_text(json.dumps(self.settings))
            (path / "settings.part").replace(path / "settings.json")
            for old in self._steps()[:-KEEP]:
                shutil.rmtree(self.folder / f"step-{old}")

    def resume(self) -> int:
        """Restore weights, optimizers, schedules and random state. Returns the steps done."""
        if not (steps := self._steps()):
            options.refuse(f"there is no checkpoint in {self.folder} to resume from")
        path = self.folder / f"step-{steps[-1]}"
        try:
            saved = json.loads((path / "settings.json").read_text())
        except ValueError:
            options.refuse(f"{path} is damaged: delete it to resume from the one before")
        for flag, value in self.settings.items():
            if saved.get(flag) != value:
                options.refuse(f"{path} was saved with {flag} {saved.get(flag)}, not {value}")
        self.accelerator.load_state(str(path))  # safetensors, and torch.load(weights_only=True)
        return steps[-1]

    def clear(self) -> None:
        """Remove an earlier run's checkpoints, which a later resume would take for this run's."""
        if self.accelerator.is_main_process:
            for step in self._steps():
                shutil.rmtree(self.folder / f"step-{step}")
        self.accelerator.wait_for_everyone()

    def _steps(self) -> list[int]:
        markers = self.folder.glob("step-*/settings.json")
        numbers = (marker.parent.name.removeprefix("step-") for marker in markers)
        return sorted(int(number) for number in numbers if number.isdecimal())
