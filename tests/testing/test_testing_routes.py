"""`assert_reaches` and `assert_isolated`."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab.testing import assert_isolated, assert_reaches


def forward(vae, unet, detach):
    latent = vae(torch.ones(3, 2))
    recon = latent.square().mean()
    noisy = latent.detach() if detach else latent.tanh()
    diffusion = unet(noisy).abs().mean()
    return recon, diffusion


def failure(assertion, *args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **kwargs)
    return str(caught.value)


def test_without_a_watch_a_leak_shows_operations():
    vae, unet = nn.Linear(2, 2), nn.Linear(2, 1)
    _, diffusion = forward(vae, unet, detach=True)
    assert_isolated(diffusion, vae)
    assert_reaches(diffusion, unet.parameters())
    assert "does not reach 2 of 4" in failure(assert_reaches, diffusion, [unet, vae])
    _, diffusion = forward(vae, unet, detach=False)
    text = failure(assert_isolated, diffusion, vae)
    assert text.startswith("`diffusion` reaches 2 of 2 trainable parameters of `vae`")
    assert "back to vae.bias:\n    Mean\n    Abs\n    Addmm\n    Tanh\n    Addmm\n" in text
    assert vae.weight.grad is None


def test_with_a_watch_failures_show_the_source(gradlab_trace):
    vae, unet, spare = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(1, 1)
    text = failure(assert_isolated, forward(vae, unet, detach=False)[1], vae.weight)
    assert text.index("diffusion = unet(") < text.index("noisy = ") < text.index("latent = vae(")
    text = failure(assert_reaches, forward(vae, unet, detach=True)[1], [vae, spare])
    assert "cut off by detach at" in text
    assert "test_testing_routes.py:15\n      noisy = latent.detach()" in text
    assert "spare.weight and spare.bias\n  no path" in text


def test_names_in_a_trace_cover_every_step():
    vae, unet = nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch(vae=vae, unet=unet) as trace:
        for step in range(6):
            recon, diffusion = forward(vae, unet, detach=step != 5)
            loss = recon + diffusion
            loss.backward()
    assert_isolated("recon", "unet", trace=trace)
    assert_reaches("loss", ["vae", "unet.bias"], trace=trace)
    assert "(tanh)" in failure(assert_isolated, "diffusion", "vae", trace=trace)
    with pytest.raises(LookupError, match="the trace has `recon`, `diffusion` and `loss`"):
        assert_isolated("kl", "vae", trace=trace)
    with pytest.raises(LookupError, match="did you mean 'vae'"):
        assert_isolated("recon", "vea", trace=trace)


@pytest.mark.parametrize("assertion", [assert_reaches, assert_isolated])
def test_nothing_passes_vacuously(assertion):
    frozen, head = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1)
    loss = head(frozen(torch.ones(2))).sum()
    for target in (frozen, nn.ReLU(), [], loss):
        with pytest.raises(ValueError, match=r"nothing would be checked|computed tensor"):
            assertion(loss, target)
    for args in ((loss.item(), head), (loss, "head"), (loss, 3)):
        with pytest.raises(TypeError):
            assertion(*args)
    with pytest.raises((ValueError, AssertionError), match=r"no graph|does not reach"):
        assertion(loss.detach(), head)


def test_a_reentrant_checkpoint_is_known_only_from_what_backward_wrote():
    block, skipped, head = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1)

    def run():
        x = torch.ones(2, requires_grad=True)
        hidden = checkpoint(lambda x: block(x) + skipped(x).detach(), x, use_reentrant=True)
        return head(hidden).sum()

    assert_reaches(run(), head)
    assert "use_reentrant=False" in failure(assert_isolated, run(), block)
    with gradlab.watch(block=block, skipped=skipped) as trace:
        loss = run()
        assert failure(assert_reaches, loss, skipped).startswith("cannot tell")
        loss.backward()
    assert_reaches("loss", "block", trace=trace)
    assert_isolated("loss", "skipped", trace=trace)


def test_a_compiled_region_is_never_trusted():
    a, b, outside = nn.Linear(2, 1), nn.Linear(2, 1), nn.Linear(2, 1)
    both = torch.compile(lambda x: (a(x).sum(), b(x).sum()), backend="aot_eager")
    first, _ = both(torch.ones(2))
    assert_isolated(first, outside)
    for assertion in (assert_reaches, assert_isolated):
        assert "a compiled region hides its routes" in failure(assertion, first, b)
