"""Which findings the user wants: `--select`, `--ignore`, pyproject.toml and ignore comments."""

import difflib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradlab._diagnosis.diagnose import diagnose
from gradlab._diagnosis.settings import gradlab_table, nearest_pyproject
from gradlab._rules.catalogue import RULES
from gradlab._rules.finding import Finding, NotChecked
from gradlab._trace.events import Backward
from gradlab._trace.record import Record

Names = str | Iterable[str]

_DIRECTIVE = re.compile(r"#\s*gradlab\s*:\s*ignore\b\s*(?:\[([^\]]*)\])?")


class SelectionError(ValueError):
    """An unknown rule name, or settings that cannot be read."""


@dataclass(frozen=True)
class Verdict:
    """A diagnosis, cut down to what the user asked for."""

    rules: tuple[str, ...]  # those switched on
    trained: bool  # False if no backward pass ran, so that no rule had anything to judge
    findings: list[Finding]
    silenced: list[Finding]
    not_checked: list[NotChecked]
    bad_comments: list[str]  # what is wrong with each ignore comment that cannot be obeyed

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def checked(self) -> list[str]:
        skipped = {item.rule for item in self.not_checked}
        return [rule for rule in self.rules if rule not in skipped]


def judge(record: Record, rules: tuple[str, ...]) -> Verdict:
    """The verdict on a record under these rules and its ignore comments.

    Every rule runs, so that silencing a cause does not bring its consequences back.
    """
    diagnosis = diagnose(record)
    comments, bad_comments = _read_comments(record)
    findings: list[Finding] = []
    silenced: list[Finding] = []
    for finding in diagnosis.findings:
        ignored = any(finding.rule in comments.get(at, ()) for at in _lines_of(record, finding))
        if ignored or finding.rule not in rules:
            silenced.append(finding)
        else:
            findings.append(finding)
    not_checked = [item for item in diagnosis.not_checked if item.rule in rules]
    trained = any(isinstance(event, Backward) for event in record.events)
    return Verdict(rules, trained, findings, silenced, not_checked, bad_comments)


def choose(folder: Path, select: Names | None, ignore: Names | None) -> tuple[str, ...]:
    """The rules that are on. `select` replaces the project's settings; `ignore` adds to them."""
    settings = _settings(folder)
    if select is not None:
        settings = {"select": rule_names(select, "select")}
    off = {*settings.get("ignore", ()), *rule_names(ignore or (), "ignore")}
    rules = tuple(r for r in RULES if r in settings.get("select", RULES) and r not in off)
    if not rules:
        raise SelectionError("select and ignore leave no rule on, so nothing would be checked")
    return rules


def rule_names(names: Names, where: str) -> list[str]:
    """The names, checked. Each item may hold several, separated by commas."""
    items = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(item, str) for item in items):
        raise SelectionError(f'{where}: expected rule names such as ["graph-cut"], not {names!r}')
    found = " ".join(items).replace(",", " ").split()
    for name in found:
        if name not in RULES:
            raise SelectionError(f"{where}: {unknown_rule(name)}")
    return found


def unknown_rule(name: str) -> str:
    wanted = name.lower().replace("_", "-")
    nearest = [rule for rule in RULES if wanted in rule]
    nearest = difflib.get_close_matches(wanted, nearest or RULES, n=1, cutoff=0)
    return f"there is no rule {name!r}. Did you mean {nearest[0]}? `gradlab explain` lists them."


def require_valid_comments(source: str, file: str) -> None:
    """Find a mistyped comment before the training, rather than after it."""
    for line, comment in _comments(source):
        _ignored_by(comment, f"{file}:{line}")


def _settings(folder: Path) -> dict[str, list[str]]:
    if (path := nearest_pyproject(folder)) is None:
        return {}
    try:
        table = gradlab_table(path)
    except (OSError, ValueError) as error:
        raise SelectionError(f"cannot read {path}: {error}") from None
    if not isinstance(table, dict):
        raise SelectionError(f"{path}: tool.gradlab must be a table, written [tool.gradlab]")
    if unknown := sorted(table.keys() - {"select", "ignore"}):
        raise SelectionError(f"{path}: [tool.gradlab] takes select and ignore, not {unknown[0]!r}")
    return {key: rule_names(names, f"{path}: tool.gradlab.{key}") for key, names in table.items()}


def _read_comments(record: Record) -> tuple[dict[tuple[str, int], list[str]], list[str]]:
    ignored, problems = {}, []
    for file, lines in record.sources.items():
        for number, text in lines.items():
            for _, comment in _comments(text.strip()):
                try:
                    ignored[file, number] = _ignored_by(comment, f"{file}:{number}")
                except SelectionError as error:
                    problems.append(str(error))
    return ignored, problems


def _comments(source: str) -> Iterator[tuple[int, str]]:
    """Each comment and its line. Tokenized, so that a string cannot pass for a comment."""
    if not _DIRECTIVE.search(source):
        return
    try:
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                yield token.start[0], token.string
    except (tokenize.TokenError, SyntaxError):
        return  # one line of a longer statement ends early


def _ignored_by(comment: str, where: str) -> list[str]:
    ignored = []
    for listed in _DIRECTIVE.findall(comment):
        if not (names := rule_names(listed, where)):
            raise SelectionError(f"{where}: name the rule, as in `# gradlab: ignore[graph-cut]`")
        ignored += names
    return ignored


def _lines_of(record: Record, finding: Finding) -> Iterator[tuple[str, int]]:
    """Every line of the statements that the finding marks, and of the calls that led to them."""
    for marked in (finding.site, *(related.site for related in finding.related)):
        for key in record.stack(marked):
            site = record.sites[key]
            first, last = site.lines
            for line in record.sources.get(site.file, ()):
                if line == site.line or first <= line <= last:
                    yield site.file, line
