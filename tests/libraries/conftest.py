import importlib
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def site_packages(tmp_path_factory):
    """The stand-in libraries, installed."""
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    shutil.copytree(Path(__file__).with_name("stand_in"), folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder
    for name in ("booster", "coach"):
        sys.modules.pop(name, None)


@pytest.fixture
def booster(site_packages):
    return importlib.import_module("booster")


@pytest.fixture
def coach(site_packages):
    return importlib.import_module("coach")
