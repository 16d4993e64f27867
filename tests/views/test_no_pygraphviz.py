"""Drawing on a platform for which pygraphviz has no wheel."""

import shutil
import sys

import pytest

from gradlab._views.render import Digraph


@pytest.fixture
def graph(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    return Digraph(body=["first -> second"])


def test_without_any_graphviz_a_notebook_shows_the_install_command(graph, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "pip install pygraphviz" in graph._repr_mimebundle_()["text/plain"]
    with pytest.raises(ImportError, match="pip install pygraphviz"):
        graph.pipe(format="png")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs the system's Graphviz")
def test_the_systems_graphviz_stands_in(graph):
    assert ">second</text>" in graph._repr_mimebundle_()["image/svg+xml"]
    assert graph.pipe(format="png").startswith(b"\x89PNG")
