"""Choosing and silencing rules, through `trace.findings` and `assert_no_findings`."""

import dataclasses
import runpy
import sys

import pytest

import gradlab
from gradlab._cli.main import main
from gradlab._diagnosis.selection import SelectionError, choose
from gradlab._rules.catalogue import RULES
from gradlab._teaching.catalogue import FOLDER
from gradlab.testing import assert_no_findings

SCRIPT = """\
import torch
from torch import nn

def total(fit, aux):
    return (
        fit  {statement}
        + aux.item()
    )

torch.manual_seed(0)
model, head = nn.Linear(4, 1), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.01)
for _ in range(3):
    x = torch.randn(8, 4)  {elsewhere}
    optimizer.zero_grad()
    fit, aux = model(x).square().mean(), head(x).square().mean()
    loss = total(fit, aux)  {caller}
    loss.backward()  {related}
    optimizer.step()
"""


@pytest.fixture
def watched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source=SCRIPT, **comments):
        blank = dict.fromkeys(["statement", "elsewhere", "caller", "related"], "")
        script = tmp_path / "train.py"
        script.write_text(source.format(**blank | comments))
        with gradlab.watch() as trace:
            runpy.run_path(str(script))
        return trace

    return run


def test_select_and_ignore(watched):
    trace = watched()
    [finding] = trace.findings()
    assert (finding.rule, finding.file, finding.line) == ("graph-cut", "train.py", 7)
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.line = 1
    assert trace.findings(select="non-finite, graph-cut") == [finding]
    assert trace.findings(select=["non-finite"]) == []
    assert trace.findings(ignore=["graph-cut"]) == []
    with pytest.raises(ValueError, match="Did you mean graph-cut"):
        trace.findings(ignore="graph_cut")


@pytest.mark.parametrize(
    ("comments", "remaining"),
    [
        ({"statement": "# gradlab: ignore[graph-cut]"}, 0),
        ({"caller": "# noqa  #gradlab:ignore[non-finite, graph-cut] logged only"}, 0),
        ({"related": "# gradlab: ignore[graph-cut]"}, 0),
        ({"elsewhere": "# gradlab: ignore[graph-cut]"}, 1),
        ({"statement": "# gradlab: ignore[non-finite]"}, 1),
        ({"caller": "; '# gradlab: ignore[graph-cut]'"}, 1),
    ],
)
def test_a_comment_silences_its_rule_on_the_findings_lines(watched, comments, remaining):
    assert len(watched(**comments).findings()) == remaining


@pytest.mark.parametrize(
    ("comment", "says"), [("ignore[graph-cat]", "Did you mean graph-cut"), ("ignore", "name the")]
)
def test_a_mistyped_comment_is_an_error(watched, comment, says):
    with pytest.raises(ValueError, match=rf"train\.py:6: .*{says}"):
        watched(statement=f"# gradlab: {comment}").findings()


def test_assert_no_findings(watched):
    trace = watched()
    with pytest.raises(AssertionError) as failure:
        assert_no_findings(trace)
    assert str(trace.findings()[0]) in str(failure.value)
    assert_no_findings(trace, ignore="graph-cut")
    with pytest.raises(AssertionError, match="nothing was checked: no backward pass ran"):
        assert_no_findings(watched("x = 1"))
    with pytest.raises(TypeError, match=r"gradlab\.watch"):
        assert_no_findings(trace.findings())


def test_notes_never_fail():
    with gradlab.watch() as trace:
        runpy.run_path(str(FOLDER / "bugs/symmetric_init/broken.py"), run_name="__main__")
    assert {finding.severity for finding in trace.findings()} == {"note"}
    assert_no_findings(trace)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_settings_come_from_the_nearest_pyproject(tmp_path, encoding):
    (tmp_path / "app/src").mkdir(parents=True)
    (tmp_path / "pyproject.toml").write_text("[tool.gradlab]\nselect = ['graph-freed']")
    (tmp_path / "app/pyproject.toml").write_text(
        "# 설정\n[tool.gradlab]\n\tignore = ['graph-cut']\n", encoding=encoding, newline="\r\n"
    )
    folder = tmp_path / "app/src"
    assert choose(tmp_path, None, None) == ("graph-freed",)
    assert RULES.keys() - choose(folder, None, ["non-finite"]) == {"graph-cut", "non-finite"}
    assert choose(folder, "graph-cut", None) == ("graph-cut",)


@pytest.mark.parametrize("encoding", ["utf-16", "cp949"])
def test_settings_in_another_encoding_are_refused_with_the_cause(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text("# 설정\n[tool.gradlab]\nignore = []\n", encoding)
    with pytest.raises(SelectionError, match=r"pyproject\.toml: it is not UTF-8.*save it as UTF-8"):
        choose(tmp_path, None, None)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ("[tool.gradlab]\nignore = ['nonfinite']", "Did you mean non-finite"),
        ("[tool.gradlab]\nignored = []", "takes select and ignore"),
        ("[tool.gradlab]\nignore = true", "expected rule names"),
        ("[tool.gradlab]\nignore = [", "cannot read"),
        ("[tool]\ngradlab = 1", "must be a table"),
    ],
)
def test_bad_settings_name_their_file(tmp_path, settings, says):
    (tmp_path / "pyproject.toml").write_text(settings)
    with pytest.raises(SelectionError, match=says) as error:
        choose(tmp_path, None, None)
    assert "pyproject.toml" in str(error.value)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("x = " + "[" * 5000 + "]" * 5000, "limit of 16 levels"),
        ("x = " + "{a = " * 17 + "1" + "}" * 17, "limit of 16 levels"),
        ("a." * 30_000 + "a = 1", "limit of 16 levels"),
        ("[" + '"a" . ' * 30_000 + "a]", "limit of 16 levels"),
        ("# " + "x" * 2**20, "limit of 1 MiB"),
        ("x = " + "9" * 5000, "cannot read"),
    ],
    ids=["arrays", "tables", "key", "header", "size", "digits"],
)
def test_settings_past_a_limit_are_refused(tmp_path, text, says, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "pyproject.toml").write_text(f"[tool.gradlab]\n{text}\n")
    (tmp_path / "train.py").write_text("raise SystemExit('it ran')")
    assert main(["check", str(tmp_path / "train.py")]) == 2
    assert says in capsys.readouterr().err


def test_dots_and_brackets_in_strings_and_comments_are_no_nesting(tmp_path):
    deep = "[." * 40
    quotes = ['"', "'", '"""\n\\"""', "'''\n'"]
    lines = [f"a{n} = {q}{deep}{q[:3]}  # {deep}" for n, q in enumerate(quotes)]
    lines += ["rates = [" + "0.1, " * 40 + "]", "[tool.gradlab]", "select = ['graph-cut']"]
    (tmp_path / "pyproject.toml").write_text("\n".join(lines))
    assert choose(tmp_path, None, None) == ("graph-cut",)
