"""Runs many forms in one launch of ranks, since a launch costs seconds."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from gradlab._launch.job import results
from gradlab._launch.program import find
from gradlab._launch.task import Task


def assert_forms_pass(script, forms, folder, *arguments, size=2):
    results(Task(find([script, str(folder), *arguments])), size)
    ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(size)]
    assert all(rank.keys() == forms.keys() for rank in ranks)
    failures = {name: text for rank in ranks for name, text in rank.items() if text}
    assert not failures, "\n".join(f"{name}: {text}" for name, text in failures.items())


def serve(forms, size=2):
    """The body of a rank."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    assert dist.get_world_size() == size
    failures = {}
    for name, form in forms.items():
        try:
            form()
            failures[name] = None
        except Exception:
            failures[name] = traceback.format_exc()
        dist.barrier()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.barrier()
    os._exit(0)  # gloo can abort at interpreter shutdown after a failed backward
