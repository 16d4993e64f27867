"""A script of diff.py logs its own peak memory, which a parent sees only as the highest of all."""

import atexit
import json
import os
import resource
import sys


def log_at_exit() -> None:
    @atexit.register
    def log(variant: str = sys.argv[1]) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with open(os.environ.get("USAGE_LOG", os.devnull), "a") as file:
            print(json.dumps([variant, peak]), file=file)
