"""IPython 7, which Colab has, cannot say which cell a temporary file holds."""

import linecache
import sys
from types import SimpleNamespace

from gradlab._capture.source import ipython


def test_a_cell_is_named_by_its_latest_place_in_the_history(monkeypatch):
    files = {}

    def cache(source, number):
        name = f"/tmp/kernel/{hash(source)}.py"
        files[name] = (0, 0, source.splitlines(True), name)
        return name

    history = SimpleNamespace(input_hist_parsed=["", "a = 1", "b = 2\nc = 3", "a = 1"])
    shell = SimpleNamespace(compile=SimpleNamespace(cache=cache), history_manager=history)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(linecache, "_ipython_cache", files, raising=False)
    monkeypatch.setattr(ipython, "_numbers", {})

    assert ipython.cell_name(cache("b = 2\nc = 3\n", 2)) == "In[2]"
    assert ipython.cell_name(cache("a = 1\n", 3)) == "In[3]"
    assert ipython.cell_name(ipython.cache_cell(shell, "# a magic's body\nd = 4\n", 4)) == "In[4]"
    assert ipython.cell_name(__file__) is None
