"""The optional packages that some cases need, and how to install them. Needs no torch."""

from importlib.util import find_spec

_DEEPSPEED = "DS_BUILD_OPS=0 pip install --no-build-isolation deepspeed"


def missing(*packages: str, user: str = "this case") -> str | None:
    """What to tell the user if any of these is not installed."""
    absent = [package for package in packages if find_spec(package) is None]
    if not absent:
        return None
    # By their own names, not as an extra: the gradlab on PyPI is another project.
    plain = [package for package in absent if package != "deepspeed"]
    commands = [f"pip install {' '.join(plain)}"] if plain else []
    commands += [_DEEPSPEED] if "deepspeed" in absent else []
    return "\n  ".join([f"{user} needs {' and '.join(absent)}. To install:", *commands])
