"""What a wheel holds, and what it asks pip for."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    folders = (file.parent.relative_to(ROOT) for file in ROOT.glob("gradlab/**/__init__.py"))
    found = {".".join(folder.parts) for folder in folders}
    assert {*settings["packages"]} == found | settings["package-dir"].keys()


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("darwin", "arm64", True),
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
        ("linux", "ppc64le", False),
    ],
)
def test_pygraphviz_is_asked_for_only_where_it_has_a_wheel(system, machine, has_wheel):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    (marker,) = (r.marker for r in map(Requirement, listed) if r.name == "pygraphviz")
    assert marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel
