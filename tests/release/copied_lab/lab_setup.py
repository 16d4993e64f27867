"""Every lab imports this first. It makes the modules of cases/ importable, and reads `--out`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

_HERE = Path(__file__).resolve().parent
if not (_HERE / "claims.py").exists():  # `gradlab copy` puts them beside the lab
    sys.path.insert(1, str(_HERE.parent))

import claims  # noqa: E402
import options  # noqa: E402


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        options.refuse(f"{message} (see --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        args, unknown = super().parse_known_args(args, namespace)
        folders = (args.out, *args.out.absolute().parents)
        existing = next(folder for folder in folders if os.path.lexists(folder))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            options.refuse(f"cannot write to {args.out}: {existing} is not a writable folder")
        claims.Report.folder = args.out
        return args, unknown


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with `--out`, to which a lab adds its own options."""
    result = _Parser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    result.add_argument("--out", **options.EVERY["--out"])
    return result
