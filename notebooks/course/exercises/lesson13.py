"""Lesson 13: debugging and testing your own model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from course.checking import Wrong, exercise, is_number, require


def _model(**heads: nn.Module) -> nn.Module:
    body = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 4))
    return nn.ModuleDict({"body": body, "head": nn.Linear(4, 4), **heads})


@exercise("13.1", hint="A weight scales a loss's gradient. Compare the two norms in `model.body`.")
def balanced_weight(balance: Callable[..., object]) -> str:
    for scale in (1, 5):  # two models, so that no constant passes
        model = _model(decoder=nn.Linear(4, 6))
        x, labels = scale * torch.randn(16, 6), torch.randint(4, (16,))
        features = model.body(x)
        losses = cross_entropy(model.head(features), labels), mse_loss(model.decoder(features), x)
        grads = (torch.autograd.grad(v, model.body.parameters(), retain_graph=True) for v in losses)
        classify, redraw = (float(nn.utils.get_total_norm(grad)) for grad in grads)
        weight = balance(model, *losses)
        require(weight is not ..., "`balance` still returns `...`.")
        right = is_number(weight, classify / redraw)
        weight = torch.as_tensor(weight).item()
        require(
            right,
            f"With your weight of {weight:.3g}, `redraw` gives the body a gradient of norm"
            f" {abs(weight) * redraw:.3g}, and `classify` one of {classify:.3g}.",
        )
    return "On two models, your weight gave both gradients the same norm in the body."


_FAULTS = {
    "body": "`task` does not train the body",
    "first layer": "`task` trains only the last layer of the body",
    "head": "`task` does not train the head",
    "probe": "`probing` does not train the probe",
    "leak to body": "`probing` also trains the body",
    "leak to head": "`probing` also trains the head",
}


def _losses(model: nn.Module, fault: str | None) -> tuple[Tensor, Tensor]:
    def cut(name: str, tensor: Tensor) -> Tensor:
        return tensor.detach() if fault == name else tensor

    x, labels = torch.randn(16, 6), torch.randint(4, (16,))
    features = model.body[1:](cut("first layer", model.body[0](x)))
    logits = features if fault == "head" else model.head(cut("body", features))
    probed = features if fault == "leak to body" else features.detach()
    if fault == "leak to head":
        probed = model.head(probed)
    guess = cut("probe", model.probe(probed)).requires_grad_()
    return cross_entropy(logits, labels), cross_entropy(guess, labels)


@exercise("13.2", hint="Say what each loss must reach, and what `probing` must be isolated from.")
def wiring_test(test: Callable[..., object]) -> str:
    def failure(fault: str | None) -> Exception | None:
        try:
            test(_model(probe=nn.Linear(4, 4)), partial(_losses, fault=fault))
        except Exception as error:  # as under pytest, any exception fails a test
            return error
        return None

    error = failure(None)
    if error and not isinstance(error, AssertionError):
        raise error
    said = str(error).partition("\n")[0].rstrip(".") or "an assertion is false"
    require(error is None, f"Your test fails on the right model: {said}.")
    missed = [what for fault, what in _FAULTS.items() if failure(fault) is None]
    if missed:
        count = f"{len(missed)} of {len(_FAULTS)}"
        raise Wrong(f"Your test passes on {count} broken models. In one, {missed[0]}.")
    return f"Your test passes on the right model, and fails on all {len(_FAULTS)} broken ones."
