"""A replay changes nothing, runs none of the user's code, and keeps none of their data."""

import contextlib
import gc
import warnings
import weakref
from collections import Counter

import generated
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab

KINDS = generated.LOCAL + generated.OVER_TIME + generated.OVER_SAMPLES + 4 * generated.WITH_STATE


def train(spec, context, autocast=False):
    """The trace, and all that a replay could have disturbed."""
    torch.manual_seed(spec["seed"])
    model, seen = generated.Model(spec), []
    optimizer = torch.optim.Adam(model.parameters())
    with context as trace:
        for _ in range(3):
            inputs, targets = generated.batch(spec)
            with torch.autocast("cpu", enabled=autocast):
                logits = model(inputs)
                loss = generated.loss_of(logits, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += [inputs, targets, logits.detach(), loss.detach(), torch.get_rng_state()]
    seen += [*model.state_dict().values(), *(layer.generator.get_state() for layer in model.layers)]
    return trace, seen + [param.grad for param in model.parameters() if param.grad is not None]


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(generated.specs(KINDS), st.booleans())
def test_weights_buffers_generators_and_output_are_bit_identical(spec, autocast):
    _, plain = train(spec, contextlib.nullcontext(), autocast)
    trace, watched = train(spec, gradlab.watch(), autocast)
    assert len(plain) == len(watched) and all(map(torch.equal, plain, watched))
    assert [(replay.problem, len(replay.samples)) for replay in trace._record.replays] == [("", 1)]


def test_none_of_the_users_code_runs_twice():
    def calls(context):
        counts = Counter()

        def count(name, result=None):
            counts[name] += 1
            return result

        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return count("forward", x * 2)

            @staticmethod
            def backward(ctx, grad):
                return count("backward", grad * 2)

        model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(), nn.Linear(4, 1))  # Softmax warns
        model[0].register_forward_hook(lambda module, args, output: Double.apply(output))
        model[0].weight.register_hook(lambda _: count("hook"))
        packing = torch.autograd.graph.saved_tensors_hooks(
            lambda saved: count("pack", saved.detach()), lambda saved: saved
        )
        with context as trace, packing, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model(torch.randn(5, 4)).sum().backward()
        return trace, counts + Counter(warnings=len(said))

    trace, counts = calls(gradlab.watch())
    assert counts == calls(contextlib.nullcontext())[1] and len(counts) == 5
    assert [slope.error for slope in trace._record.replays[0].slopes] == [0]


def test_the_batch_is_neither_kept_nor_saved(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with gradlab.watch() as trace:
        x = torch.rand(6, 4) + 98765
        nn.functional.mse_loss(model(x), x[:, -1:]).backward()
        optimizer.step()
        memory = weakref.ref(x.untyped_storage())
        del x
        gc.collect()
        assert memory() is None
    trace.save(tmp_path / "trace.json")
    assert "98765" not in repr(trace._record.replays)
    assert gradlab.load(tmp_path / "trace.json")._record.replays == trace._record.replays
    assert trace._record.replays[0].positions


def test_an_index_that_is_computed_from_changed_labels_stays_in_range():
    """The mask that replaces -100 is held, so another row's -100 would reach the embedding."""
    embed, head = nn.Embedding(9, 4), nn.Linear(4, 9)
    labels = torch.randint(1, 9, (4, 7)).masked_fill(torch.ones(4, 7).triu(4).bool(), -100)

    class Decoder(nn.Sequential):
        def forward(self, labels):
            shifted = nn.functional.pad(labels[:, :-1], (1, 0))
            return super().forward(shifted.masked_fill(shifted == -100, 0))

    with gradlab.watch() as trace:
        nn.functional.cross_entropy(Decoder(embed, head)(labels).mT, labels).backward()
    [replay] = trace._record.replays
    assert (replay.problem, replay.samples[0].axis, replay.samples[0].mixing) == ("", 0, 0)


def test_replay_is_an_option_and_no_models_name():
    with pytest.raises(TypeError, match="`replay` is an option"):
        gradlab.watch(replay=nn.Linear(1, 1))
