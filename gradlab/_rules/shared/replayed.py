"""What the rules that judge replays have in common."""

from collections.abc import Iterator

from gradlab._analysis.dependence import NO_EFFECT
from gradlab._rules.finding import NotChecked
from gradlab._rules.shared.described_run import DescribedRun
from gradlab._trace.model import SiteId
from gradlab._trace.replays import Crossing, Replay

RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
ATTENTION = frozenset({"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"})


def not_replayed(run: DescribedRun, replays: list[Replay] | None = None) -> Iterator[NotChecked]:
    """One for each reason why a pass, or one of these, could not be replayed."""
    if replays is None and not run.record.replays:
        yield NotChecked("", "could not replay a pass, as none was traced")
    replays = run.record.replays if replays is None else replays
    for problem in dict.fromkeys(replay.problem for replay in replays if replay.problem):
        yield NotChecked("", f"could not replay a pass, as {problem}")


def if_unclear(effect: float, replay: Replay) -> Iterator[NotChecked]:
    if NO_EFFECT < effect <= replay.rounding:
        yield NotChecked("", "an effect was too small to tell from rounding in half precision")


def line_to_change(run: DescribedRun, crossing: Crossing) -> SiteId | None:
    """The call itself. In a helper that was harmless just before, the caller that differs."""
    stacks = map(run.record.stack, (crossing.site, crossing.harmless))
    pairs = [(own, run.line(own) == run.line(other)) for own, other in zip(*stacks, strict=False)]
    return next((site for site, is_same in pairs if not is_same), crossing.site)


def by(effect: float) -> str:
    """An effect, as it follows "changes the prediction"."""
    if effect >= 2:
        return f"by {effect:,.0f} times its typical size"
    return f"by {effect:.{0 if effect >= 0.1 else 1 if effect >= 0.01 else 2}%} of its typical size"


def called(name: str) -> str:
    return f"`{name}`" if name else "the input"


def conditions(replay: Replay) -> tuple[str, ...]:
    """How the replay differed from the real pass."""
    return ("weights that were still all zero had small values for this",) if replay.woken else ()
