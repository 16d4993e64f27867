"""The sketches of a parameter's shards add up to that of the whole."""

from types import SimpleNamespace

import pytest
import torch

from gradlab._experiments.sketching import observer
from gradlab._experiments.sketching.projection import rows_of, sketch


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_shards_add_up(dtype, monkeypatch):
    torch.manual_seed(0)
    whole = torch.randn(10, dtype=dtype)
    pieces = iter([(0, whole[:3]), (3, whole[3:])])
    monkeypatch.setattr(observer, "is_dtensor", lambda _: True)
    monkeypatch.setattr(observer, "piece_of", lambda _: next(pieces))
    tracked = SimpleNamespace(id=0, scale=1.0, engine_holds_grad=False)
    groups = observer.sketcher()._groups(None, [(whole, tracked)] * 2)
    shards = sum(sketch(rows_of(group.weights), group.start) for group in groups)
    torch.testing.assert_close(shards, sketch(rows_of([whole])))
