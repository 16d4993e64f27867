"""Features gathered from two real ranks. This file is also the ranks' script."""

import inspect
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from ranks import assert_forms_pass, serve
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradlab

FORMS = {}


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.left(x), self.right(x), self.scale.exp()


def check(gather, penalty, factor=1):
    torch.manual_seed(0)
    with gradlab.watch() as trace:
        model = DistributedDataParallel(Towers(), find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            left, right, scale = model(torch.randn(6, 4) + dist.get_rank())
            match = F.cross_entropy(scale * gather(left) @ gather(right).T, torch.arange(12))
            loss = match + left.square().mean() + right.square().mean() if penalty else match
            optimizer.zero_grad()
            (loss if factor == 1 else loss * factor).backward()
            optimizer.step()
    assert trace._record.world_size == 2 and type(model) is DistributedDataParallel
    lines, first = inspect.getsourcelines(gather)
    blamed = [("graph-cut", n) for n, text in enumerate(lines, first) if "# blame" in text]
    faults = [(f.rule, f.line) for f in trace.findings() if f.severity != "note"]
    assert faults == blamed, trace.findings()
    noted = [f.line for f in trace.findings() if f.rule == "gather-scale"]
    marked = [n for n, text in enumerate(lines, first) if "# too small" in text]
    assert noted == (marked if factor == 1 and not penalty else [])
    cells = [cell for cell in trace.routes() if cell["loss"] in ("match", "loss")]
    assert any(cell["status"] == "cut" for cell in cells) == bool(blamed), cells


def form(gather, penalties=(False, True)):
    for penalty in penalties:
        FORMS[f"{gather.__name__}, penalty {penalty}"] = partial(check, gather, penalty)
    return gather


@form
def into_a_list(features):
    parts = [torch.zeros_like(features) for _ in range(2)]
    dist.all_gather(parts, features)  # blame
    return torch.cat(parts)


@partial(form, penalties=[False])  # beside another term, a cut that was asked for may be meant
def into_one_tensor(features):
    whole = features.new_empty(12, 3)
    dist.all_gather_into_tensor(whole, features.data)  # blame
    return whole


@form
def into_views(features):
    whole = torch.zeros(12, 3)
    dist.all_gather(list(whole.chunk(2)), features, async_op=True).wait()  # blame
    return whole


@form
def with_the_own_part_put_back(features):
    parts = [torch.zeros_like(features) for _ in range(2)]
    dist.all_gather(parts, features)  # too small
    parts[dist.get_rank()] = features
    return torch.cat(parts)


@form
def between_the_others_parts(features):
    parts, own = [torch.zeros_like(features) for _ in range(2)], dist.get_rank()
    dist.all_gather(parts, features.data, async_op=True).wait()  # too small
    return torch.cat([*parts[:own], features, *parts[own + 1 :]])


@form
def stacked_with_the_own_part(features):
    parts = [torch.zeros_like(features) for _ in range(2)]
    dist.all_gather(parts, features.detach())  # too small
    own = dist.get_rank()
    return torch.stack([features if rank == own else parts[rank] for rank in (0, 1)]).flatten(0, 1)


FORMS["times the number of ranks"] = partial(check, with_the_own_part_put_back, False, 2)


@form
def with_its_graph(features):
    return torch.cat(torch.distributed.nn.all_gather(features))


@pytest.mark.ranks
def test_gathered_features(tmp_path):
    assert_forms_pass(__file__, FORMS, tmp_path)


if __name__ == "__main__":
    serve(FORMS)
