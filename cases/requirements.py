"""The optional packages that some cases need, and how to install them. Needs no torch."""

from importlib.util import find_spec

_LABS = 'pip install "gradlab[labs]"'
_INSTALL = {
    "bitsandbytes": _LABS,
    "diffusers": _LABS,
    "tensorboard": _LABS,
    "torchmetrics": _LABS,
    "transformers": _LABS,
    "deepspeed": "DS_BUILD_OPS=0 pip install --no-build-isolation deepspeed",
}


def missing(*packages: str) -> str | None:
    """What to tell the user if any of these is not installed."""
    absent = [package for package in packages if find_spec(package) is None]
    if not absent:
        return None
    commands = "\n  ".join(dict.fromkeys(_INSTALL[package] for package in absent))
    return f"this case needs {' and '.join(absent)}. To install:\n  {commands}"
