"""Checks an answer to an exercise. Each lesson's checks are in exercises/."""

import inspect
import math
import traceback
from collections.abc import Callable, Iterable
from html import escape
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import gradlab
from course.output import Output

Checker = Callable[[Any], str]  # returns what it found to be true, or raises Wrong

_EXERCISES: dict[str, tuple[Checker, str]] = {}
_COLOURS = {"Correct.": "#009E73", "Not yet.": "#E69F00", "Your turn.": "#8A8A8A"}
_SLIPS = (AttributeError, ImportError, LookupError, NameError, SyntaxError, TypeError)
_NOT_THE_LEARNERS = (
    str(Path(__file__).parent),
    str(Path(inspect.getfile(gradlab)).parent),
    "<frozen",
)


class Wrong(Exception):
    def __init__(self, seen: str, hint: str = "") -> None:
        super().__init__(seen)
        self.hint = hint


def exercise(number: str, hint: str) -> Callable[[Checker], Checker]:
    def register(checker: Checker) -> Checker:
        _EXERCISES[number] = (checker, hint)
        return checker

    return register


def require(condition: object, seen: str, hint: str = "") -> None:
    """`seen` is what the answer did, if it is wrong. `hint` replaces the exercise's general one."""
    if not condition:
        raise Wrong(seen, hint)


def same(first: Tensor | None, second: Tensor | None, tolerance: float = 1e-5) -> bool:
    """Whether two gradients agree, relative to their size. None equals only None."""
    if first is None or second is None:
        return first is second
    if first.shape != second.shape:
        return False
    return bool((first - second).norm() <= tolerance * max(first.norm(), second.norm()))


def gradient(loss: Tensor, model: nn.Module) -> Any:
    """What the loss would give the model, as one vector, or None. It leaves `.grad` alone."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not (loss.requires_grad and trainable):
        return None
    return _joined(torch.autograd.grad(loss, trainable, retain_graph=True, allow_unused=True))


def gradient_in(model: nn.Module) -> Tensor | None:
    """Every `.grad` of the model, as one vector, or None."""
    return _joined(parameter.grad for parameter in model.parameters())


def _joined(grads: Iterable[Tensor | None]) -> Tensor | None:
    present = [grad.flatten() for grad in grads if grad is not None]
    return torch.cat(present) if present else None


def require_value(loss: Tensor, wanted: Tensor) -> None:
    """A constant in a loss changes no gradient, but it does change what gets logged."""
    require(
        is_number(loss, wanted.item()),
        f"The gradient is right, but the value is {shown(loss)} in place of {shown(wanted)}.",
        "Count each loss once. A number, or a detached tensor, still adds to the value.",
    )


def outputs_of(module: nn.Module) -> list[Tensor]:
    """A list that gets each result of the module that has a graph, from now on."""
    outputs: list[Tensor] = []
    module.register_forward_hook(lambda _, __, y: outputs.append(y) if y.requires_grad else None)
    return outputs


def require_freed(outputs: Iterable[Tensor], module: nn.Module) -> None:
    """`backward` must have used up the graph behind these results of the module."""
    for output in outputs:
        try:
            gradient(output.sum(), module)
        except RuntimeError as error:
            if "a second time" in str(error):
                continue
        raise Wrong(
            "The gradients are right, but the graph is still in memory after `backward`.",
            "Nothing goes through it again, so it needs no `retain_graph=True`.",
        )


def is_number(answer: object, expected: float | Tensor) -> bool:
    """Whether a prediction is right. One that is no number at all is told so."""
    is_scalar = isinstance(answer, Tensor) and answer.numel() == 1
    require(is_scalar or type(answer) in (int, float), f"{answer!r} is not one number.")
    return math.isclose(torch.as_tensor(answer).item(), float(expected), rel_tol=1e-3)


def shown(grad: Tensor | None) -> str:
    """A small gradient, for a message."""
    if grad is None:
        return "None"
    values = ", ".join(f"{value:.4g}" for value in grad.flatten().tolist())
    return values if grad.numel() == 1 else f"[{values}]"


def check(number: str, answer: Any) -> Output:
    """Try an answer on real gradients. A wrong one gets a hint, and never stops the notebook."""
    lesson = f"course.exercises.lesson{str(number).partition('.')[0]:0>2}"
    if find_spec(lesson):
        import_module(lesson)
    if number not in _EXERCISES:
        raise LookupError(f'there is no exercise {number!r}; their numbers look like "1.1"')
    checker, hint = _EXERCISES[number]
    unanswered = _verdict("Your turn.", "Replace each `...` and run the cell again.")
    if _has_blank(answer):
        return unanswered
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return _verdict("Correct.", checker(answer))
    except Wrong as wrong:
        if "Ellipsis" in str(wrong):
            return unanswered
        return _verdict("Not yet.", str(wrong), wrong.hint or hint)
    except Exception as error:
        if "ellipsis" in str(error).lower():
            return unanswered
        said = traceback.format_exception_only(error)[-1].split(". ")[0].strip().rstrip(".")
        hint = _about_the_slip(error) if isinstance(error, _SLIPS) else hint
        return _verdict("Not yet.", f"Trying your answer raised {said}.", hint)


def _about_the_slip(error: Exception) -> str:
    """The exercise's own hint is about gradients, and would mislead after a typo."""
    own = [
        frame.line
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_NOT_THE_LEARNERS) and "-packages" not in frame.filename
    ]
    if line := error.text if isinstance(error, SyntaxError) else next(reversed(own), None):
        return f"That is a slip in the Python, not in the gradients. Look at `{line.strip()}`."
    return "Keep the form that the cell began with: what your answer takes, and what it returns."


def _has_blank(answer: Any) -> bool:
    parts = answer.values() if isinstance(answer, dict) else answer
    is_container = isinstance(answer, dict | list | tuple | set)
    return answer is ... or (is_container and any(map(_has_blank, parts)))


def _verdict(headline: str, text: str, hint: str = "") -> Output:
    def prose(words: str) -> str:
        parts = enumerate(escape(words).split("`"))
        return "".join(f"<code>{part}</code>" if index % 2 else part for index, part in parts)

    colour = _COLOURS[headline]
    return Output(
        f"{headline} {text}" + (f"\nHint: {hint}" if hint else ""),
        f'<div style="border-left:4px solid {colour};background:{colour}1A;padding:0.5em 0.9em">'
        f"<b>{headline}</b> {prose(text)}"
        + (f"<br><b>Hint:</b> {prose(hint)}" if hint else "")
        + "</div>",
    )
