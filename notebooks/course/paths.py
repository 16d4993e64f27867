"""Finds cases/, and makes its modules and the labs' importable."""

import sys
from pathlib import Path

_LESSONS = Path(__file__).resolve().parent.parent
# Beside the lessons in a learner's copy, and one folder up in the repository.
CASES = _LESSONS / "cases" if (_LESSONS / "cases").is_dir() else _LESSONS.parent / "cases"

sys.path += [str(CASES), str(CASES / "labs")]
