"""Stands in for torch and for the watch on it, so that a test can afford many processes.

Run it as `python torch.py ARGS`, for `gradlab check ARGS` with a watch that only counts steps.
"""

import sys
from types import SimpleNamespace

autograd = SimpleNamespace(backward=lambda: None)

if __name__ == "__main__":
    from counting import CountedScript

    from gradlab._check import script
    from gradlab._cli.main import main

    script.CheckedScript = CountedScript
    sys.exit(main(["check", *sys.argv[1:]]))
