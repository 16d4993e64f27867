"""Reads a lesson's exercises, and turns an answer into the cells that a learner would run."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

WRONG_ANSWERS = Path(__file__).with_name("wrong_answers")
_CHECK = re.compile(r'^check\("(\d+\.\d+)".*', re.MULTILINE | re.DOTALL)
_CODE_BLOCK = re.compile(r"```(?:python|diff)\n(.*?)```", re.DOTALL)
_SAYS = re.compile(r"(?:# says: (.*)\n)?")


@dataclass
class Exercise:
    number: str
    starter: str  # the cell that the learner edits, without its call to `check`
    check: str
    solution: str
    wrong: list[tuple[str, str]]  # each answer, and words that its verdict must have

    def cells(self, answer):
        """An answer is code that replaces the starter, or a diff of it."""
        is_diff = re.search(r"^[-+]", answer, re.MULTILINE)
        return [patched(self.starter, answer) if is_diff else answer, self.check]


def patched(source, diff):
    source = f"\n{source}\n"
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
        lines = hunk.splitlines()
        old, new = (
            "\n" + "".join(f"{line[1:]}\n" for line in lines if line[:1] != other) for other in "+-"
        )
        assert source.count(old) == 1, f"this hunk does not fit exactly once:\n{hunk}"
        source = source.replace(old, new)
    return source.strip("\n")


def exercises(notebook, name):
    """Each runs from a cell tagged "exercise" to the next one tagged "solution"."""
    file = WRONG_ANSWERS / f"{name[:2]}.toml"
    wrong = tomllib.loads(file.read_text()) if file.exists() else {}
    found, starter, check = [], "", None
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", ())
        if "exercise" in tags:
            starter, check = _CHECK.sub("", cell.source), None
        if cell.cell_type == "code":
            check = _CHECK.search(cell.source) or check
        if "solution" in tags:
            assert cell.source.startswith("<details>"), f"the solution of {check[1]} is not hidden"
            solution = _CODE_BLOCK.search(cell.source)[1]
            mistakes = [(_SAYS.sub("", a), _SAYS.match(a)[1] or "") for a in wrong.pop(check[1])]
            found.append(Exercise(check[1], starter, check[0], solution, mistakes))
    assert not wrong, f"wrong answers to exercises that {name} lacks: {list(wrong)}"
    return found
