"""A replay finds a dependence just where autograd's Jacobian has one."""

import generated
import torch
from hypothesis import given, settings

import gradlab
from gradlab._analysis.dependence import sights

CLEAR = 1e-5  # a smaller derivative may give a change that is lost in float32's rounding


def derivatives(model, inputs):
    """Their largest size, by the prediction's sample and position, and then the input's."""
    direction = torch.randn(generated.WORDS)
    jacobian = torch.autograd.functional.jacobian(
        lambda x: model.from_embeddings(x) @ direction, model.embed(inputs).detach()
    )
    return jacobian.abs().amax(-1)


def assert_agree(effect, derivative):
    assert effect == 0 if derivative == 0 else effect > 0 or derivative < CLEAR


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(generated.specs(generated.LOCAL + generated.OVER_TIME + generated.OVER_SAMPLES))
def test_every_measured_dependence_is_in_the_jacobian(spec):
    torch.manual_seed(spec["seed"])
    model, (inputs, targets) = generated.Model(spec), generated.batch(spec)
    with gradlab.watch() as trace:
        generated.loss_of(model(inputs), targets).backward()
    [replay] = trace._record.replays
    [samples], [positions] = replay.samples, replay.positions
    true = derivatives(model, inputs)

    assert (samples.axis, len(samples.first)) == (0, spec["count"])
    for sample, (first, rest) in enumerate(zip(samples.first, samples.rest, strict=True)):
        assert_agree(first, true[sample, :, 0].max())
        assert_agree(rest, true[sample, :, 1:].max())

    assert positions.shift == 1 and len(positions.changed) >= 3
    for effect, changed, row in sights(positions):
        # It is measured in one of the samples.
        in_each = true[:, row, :, changed].diagonal()
        assert_agree(effect, in_each.min() if not effect else in_each.max())

    assert len(replay.padding) == spec["padded"]
    for padding in replay.padding:
        assert_agree(padding.effect, true[targets != 0][:, inputs == 0].max())
    assert [use.used for use in replay.inputs] == [True]
