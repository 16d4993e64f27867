"""An editable install finds a package that a wheel would leave out."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    folders = (file.parent.relative_to(ROOT) for file in ROOT.glob("gradlab/**/__init__.py"))
    found = {".".join(folder.parts) for folder in folders}
    assert {*settings["packages"]} == found | settings["package-dir"].keys()
