"""The graph views on hand-built records, with no torch involved."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import pytest

from gradlab._trace.events import Backward
from gradlab._trace.model import Module, Node, Parameter, Site
from gradlab._trace.record import Record
from gradlab._views import diagram
from gradlab._views.graph import COLOURS, UNREACHED, draw, draw_step
from gradlab._views.render import render


def detached(name="body", first=0):
    """body.weight -> a, and a cut from there into b, which also uses head.weight."""
    ids = [first + n for n in range(6)]
    nodes = [
        Node("leaf", param=0),
        Node("op", "MmBackward0", (ids[0],)),
        Node("op", "SumBackward0", (ids[1],), name="a"),
        Node("cut", "detach", (ids[1],), site=0),
        Node("leaf", param=1),
        Node("op", "DotBackward0", (ids[3], ids[4]), name="b"),
    ]
    record = Record(
        sites={0: Site(f"/somewhere/{name.replace(chr(92), '').replace('/', '')}.py", 14)},
        modules={0: Module(name, "Linear"), 1: Module("head", "Linear")},
        params={
            0: Parameter(f"{name}.weight", (2, 3), "float32", 0, module=0),
            1: Parameter("head.weight", (2,), "float32", 0, module=1),
        },
        nodes=dict(zip(ids, nodes, strict=True)),
    )
    return record, ids[2], ids[5]


def texts(svg):
    return [e.text for e in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_what_lies_behind_a_cut_is_drawn_and_unreached():
    record, _, b = detached()
    picture = diagram.build(record, {"b": [b]})
    assert {v.title: v.reached_by for v in picture.vertices} == {
        "body.weight": (),
        "MmBackward0": (),
        "cut: .detach()": (),
        "head.weight": (0,),
        "b": (0,),
    }
    svg = render(draw(record, {"b": b}), "svg")
    assert {"body.py:14", "gets no gradient", "gets gradient from b"} <= set(texts(svg))
    assert UNREACHED.lower().encode() in svg


def test_dot_does_not_depend_on_the_ids():
    (one, a1, b1), (two, a2, b2) = detached(), detached(first=1000)
    assert draw(one, {"a": a1, "b": b1}).source == draw(two, {"a": a2, "b": b2}).source


@pytest.mark.parametrize(
    "name", ["<script>", 'a"b\\', "</B>", "a&amp;b", r"\N\G\l", "x[0]", "]", "]]>", "größe"]
)
def test_any_name_stays_text(name):
    record, a, b = detached(name)
    svg = render(draw(record, {name: a, "b": b}), "svg")
    shown = texts(svg)
    assert shown.count(name) == 2  # the module and the loss
    assert {f"{name}.weight", f"gets gradient from {name}"} <= set(shown)
    assert b"<script" not in svg


def test_control_characters_are_spelled_out():
    record, a, _ = detached("a\x00\n\x1b")
    assert r"a\x00\n\x1b.weight" in texts(render(draw(record, {"a": a}), "svg"))


def test_losses_are_numbered_once_the_colours_repeat():
    count = len(COLOURS) + 1
    record = Record(nodes={0: Node("leaf")})
    record.nodes.update({n: Node("op", "SumBackward0", (0,)) for n in range(1, count + 1)})
    shown = texts(render(draw(record, {f"l{n}": n for n in range(1, count + 1)}), "svg"))
    assert {f"[{count}] gets gradient from l{count}", f"[{count}]"} <= set(shown)


def test_a_deep_chain_needs_no_recursion():
    record = Record(nodes={0: Node("leaf")})
    record.nodes.update({n: Node("op", "SinBackward0", (n - 1,)) for n in range(1, 5001)})
    assert draw(record, {"loss": 5000}).source.count(" -> ") == 5000


def test_a_step_joins_its_backward_passes():
    record, a, b = detached()
    record.events = [Backward(id=10, step=0, roots=(a,)), Backward(id=11, step=0, roots=(b,))]
    assert draw_step(record).source == draw(record, {"a": a, "b": b}).source
    with pytest.raises(LookupError, match="step 1 has no backward pass"):
        draw_step(record, 1)


def test_the_digraph_works_without_dot(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    record, a, _ = detached()
    dot = draw(record, {"a": a})
    assert isinstance(dot, graphviz.Digraph)
    assert dot.copy().pipe(format="png").startswith(b"\x89PNG")
    assert "body.weight" in texts(dot._repr_mimebundle_()["image/svg+xml"])

    assert dot.render(tmp_path / "g", format="svg", cleanup=True) == str(tmp_path / "g.svg")
    dot.render(outfile=tmp_path / "h.pdf", cleanup=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g.svg", "h.pdf"]
    assert (tmp_path / "h.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(FileExistsError):
        dot.render(tmp_path / "g", format="svg", raise_if_result_exists=True)


def test_rendering_is_quiet():
    code = (
        "from gradlab._views.render import Digraph\n"
        "assert Digraph(body=['a -> b']).pipe(format='png')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_label_with_an_empty_first_line_does_not_crash():
    code = (
        "from gradlab._views.render import Digraph\n"
        "dot = Digraph()\n"
        "dot.node('a', '\\n (2, 3)')\n"
        "assert b'(2, 3)' in dot.pipe(format='svg')"
    )
    # glibc then fills new memory with garbage, which makes the crash certain.
    garbage = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | garbage).returncode == 0


def test_views_import_neither_torch_nor_pyplot():
    code = (
        "import sys, gradlab._views.graph, gradlab._views.plots\n"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
