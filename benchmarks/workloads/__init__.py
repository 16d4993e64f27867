"""The models that the benchmarks train. All are built from their sizes: nothing is downloaded.

To add one, write a function in one of these modules, decorate it with `@workload`, and give its
name to `whole_runs.py` or `overhead.py`.
"""

from workloads import growing, large, narrow, standard, two_losses  # noqa: F401 (fill WORKLOADS)
from workloads.base import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Workload"]
