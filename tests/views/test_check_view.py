"""How a finding reads in the terminal."""

from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from gradlab._rules.finding import Finding, Related
from gradlab._trace.model import Site
from gradlab._trace.record import Record
from gradlab._views.finding import finding_text

BASE = Path("/project")


def render(marks: list[tuple[str, int, str, str, str]], **fields) -> str:
    """Each mark is (file, line, source, expression, label); the first is the line to change."""
    record = Record()
    for key, (name, line, source, code, _) in enumerate(marks):
        file, start = str(BASE / name), source.index(code)
        record.sites[key] = Site(file, line, start, start + len(code), (line, line))
        record.sources.setdefault(file, {})[line] = source
    related = tuple(Related(key, mark[4]) for key, mark in enumerate(marks) if key)
    fields = {"rule": "graph-cut", "message": "cut", "help": "", "site": 0, **fields}
    return finding_text(record, Finding(label=marks[0][4], related=related, **fields), BASE).plain


def test_a_finding_across_two_files():
    text = render(
        [
            ("train.py", 42, "    loss = main + aux.item()", "aux.item()", "becomes a float"),
            ("train.py", 43, "    loss.backward()", "loss.backward()", "never reaches `aux`"),
            ("train.py", 9, "\t출력 = 머리(x)", "머리(x)", "made here"),
            ("model.py", 7, "return self.fc(x)", "self.fc(x)", ""),
        ],
        message="`aux` changes the loss value but trains nothing",
        evidence=("5 of 5 steps", "`layers[b]` has .grad None"),
        help="keep the tensor in the sum, so that backward can reach it: `loss = main + aux`",
    )
    assert text.splitlines() == [
        "warning[graph-cut]: `aux` changes the loss value but trains nothing",
        "  --> train.py:42:19",
        "   |",
        " 9 |     출력 = 머리(x)",
        "   |            ------- made here",
        "...",
        "42 |     loss = main + aux.item()",
        "   |                   ^^^^^^^^^^ becomes a float",
        "43 |     loss.backward()",
        "   |     --------------- never reaches `aux`",
        "   |",
        "  ::: model.py:7:8",
        "   |",
        " 7 | return self.fc(x)",
        "   |        ----------",
        "   |",
        "   = seen: 5 of 5 steps",
        "           `layers[b]` has .grad None",
        "   = help: keep the tensor in the sum, so that backward can reach it:",
        "           `loss = main + aux`",
        "   = intended? append `# gradlab: ignore[graph-cut]` to line 42",
        "   = more: gradlab explain graph-cut",
    ]


def test_a_finding_with_no_line_offers_the_option():
    text = finding_text(Record(), Finding(rule="graph-cut", message="", help="", site=None), BASE)
    assert "pass `--ignore graph-cut`" in text.plain


ANY_TEXT = st.text("ab `[/]\t한\x1b\r\x07\u202e", max_size=150)


@settings(derandomize=True, deadline=None, database=None)
@given(before=ANY_TEXT, after=ANY_TEXT, label=ANY_TEXT, message=ANY_TEXT)
def test_any_text_fits_80_columns_with_the_carets_in_place(before, after, label, message):
    source = f"{before}X.item(){after}"
    text = render([("t.py", 1, source, "X.item()", label)], message=message, help=message)
    lines = text.split("\n")
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    row = next(index for index, line in enumerate(lines) if "X.item()" in line)
    assert cell_len(lines[row].partition("X.item()")[0]) == lines[row + 1].index("^" * 8)
