"""What a run established about its data, its learning, its evaluations and its checkpoints."""

from typing import Any, get_args

import msgspec

from gradlab._analysis.columns import line_names, telling_lines
from gradlab._analysis.data import (
    evaluations,
    profile_text,
    score_text,
    training_inputs,
    yardsticks_text,
)
from gradlab._analysis.learning import BLIND, Learning, State, learning
from gradlab._analysis.vitals import loss_label, passes_at
from gradlab._support.wording import counted
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record
from gradlab._trace.stages import Load, Profile

_STATES: dict[State, str] = {
    "not finite": "but {} is not finite",
    "unbounded": "but {} falls without bound",
    "climbs": "but {} climbs",
    "above chance": "but {} is no better than a blind guess",
    "alike": "but {} is no better than a blind guess",
    "blind": "but {} is no better than a blind guess",
    "flat": "but {} has no clear trend",
    "falls": "and {} falls, but is not known to beat a blind guess",
    "short": "in too few steps to tell whether it learns",
    "learns": "and {} learns",
}
_INTERNAL = "site term model models level norms given means spreads trains every_step"


def worst_loss(record: Record) -> Learning | None:
    """The one that the headline speaks of. One that came only a few times counts last."""
    order = [*get_args(State)]
    order.append(order.pop(order.index("short")))
    return min(learning(record), key=lambda loss: order.index(loss.state), default=None)


def learning_clause(record: Record, loss: Learning) -> str:
    """It follows "no gradient faults found"."""
    name = f"`{_name(record, loss)}`"
    if loss.state in BLIND and len(loss.terms) > 1:
        name = f"a term of {name}"
    elif loss.state == "flat" and any(term.standing == "ahead" for term in loss.terms):
        return f"and {name} beats a blind guess, but has no clear trend"
    may_have_moved = record.steps or loss.state == "short" or "order" in record.missed
    unmoved = "" if may_have_moved else ", and no update was made"
    return _STATES[loss.state].format(name) + unmoved


def _name(record: Record, loss: Learning) -> str:
    name, factor = loss_label(record, passes_at(record, loss.curve.site))
    return name if factor > 0 else f"-{name}"


def stage_rows(record: Record, in_full: bool = False) -> dict[str, list[str]]:
    """The lines of each stage, by its label."""
    stages = record.stages
    inputs = [_tensor(f"`{name}`", p, in_full) for _, name, p in training_inputs(record)]
    targets = []
    profiled = [own for own in stages.targets if own.profile.batches]
    for own, line in zip(profiled, _lines(record, [own.site for own in profiled]), strict=True):
        place = f"{line}:" if len(stages.targets) > 1 else ""
        targets.append(_tensor(place, own.profile, in_full, own.classes))
    terms = [term for loss in learning(record) for term in loss.terms]
    yardsticks = []
    terms.sort(key=lambda t: (t.standing not in BLIND, t.last.term or 0))
    for term, line in zip(terms, _lines(record, [t.last.term for t in terms]), strict=True):
        place = f"{line}: " if len(terms) > 1 else ""
        shown = (term.first, term.last) if in_full else (term.last,)
        yardsticks += [
            place + yardsticks_text(m) for m in shown if (m.wrong, m.guess) != (None, None)
        ]
    scores = [f"step {s.step:,}: {score_text(s)}" for s in reversed(stages.scores) if s.samples]
    for use in evaluations(record) if in_full or not scores else ():
        mode = "train" if use.training else "eval"
        scores.append(f"step {use.step:,}: `{use.type}` ran in {mode} mode")
        scores += [
            _tensor(f"`{n}`", p, True) for n, p in use.inputs.items() if in_full and p.batches
        ]
    rows = {"inputs": inputs, "targets": targets, "learning": yardsticks, "evaluation": scores}
    rows["checkpoint"] = [*map(_load, stages.loads)]
    return {label: [*dict.fromkeys(lines)] for label, lines in rows.items()}


def unseen_stages(record: Record) -> list[str]:
    """Those that the run did not show."""
    rows = stage_rows(record)
    absent = {"evaluation": "no evaluation", "checkpoint": "no load of weights"}
    return [
        text for label, text in absent.items() if not rows[label] and "loads" in record.evidence
    ]


def _lines(record: Record, sites: list[SiteId | None]) -> list[str]:
    """The user's own lines, or a library's where one call of the user's holds them all."""
    stacks = [record.stack(site) for site in sites]
    own = [[key for key in stack if not record.sites[key].library] for stack in stacks]
    if lines := telling_lines(record, own) or telling_lines(record, stacks):
        return lines
    return [line_names(record, stack[:1])[0] if stack else "no line" for stack in own]


def _line(record: Record, site: SiteId | None) -> int | None:
    own = (record.sites[key] for key in record.stack(site))
    return next((place.line for place in own if not place.library), None)


def _tensor(name: str, profile: Profile, in_full: bool, classes: int | None = None) -> str:
    text = f"{name} {profile.dtype} {profile.shape}: {profile_text(profile, classes)}".lstrip()
    if in_full and len(profile.counts) > 1:
        text += "; counts " + ", ".join(f"{value}: {n:,}" for value, n in profile.counts.items())
    return f"{text}; from {counted(profile.batches, 'batch')}" if in_full else text


def _load(load: Load) -> str:
    left, tensors = len(load.untouched), counted(load.tensors, "tensor")
    if not left:
        return f"`{load.type}` had all {tensors} filled"
    text = f"`{load.type}` had {load.tensors - left:,} of {tensors} filled"
    return (
        f"{text}; the rest then trained" if all(t.trained_after for t in load.untouched) else text
    )


def stages_json(record: Record) -> dict[str, Any]:
    def plain(item: Any) -> dict[str, Any]:
        """With every field, and lines in place of the trace's own ids."""
        fields = msgspec.structs.asdict(item)
        found = {k: converted(v) for k, v in fields.items() if k not in _INTERNAL.split()}
        site = fields.get("term", fields.get("site"))
        return found | ({"line": _line(record, site)} if "site" in fields else {})

    def converted(value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            return plain(value)
        if isinstance(value, dict):
            return {str(key): converted(part) for key, part in value.items()}
        return [*map(converted, value)] if isinstance(value, list | tuple) else value

    losses = [
        {
            "name": _name(record, loss),
            "state": loss.state,
            "terms": [{"standing": term.standing} | plain(term.last) for term in loss.terms],
        }
        for loss in learning(record)
    ]
    return {
        "inputs": converted([use for use in record.stages.uses if use.trains]),
        "targets": converted(record.stages.targets),
        "learning": losses,
        "evaluations": converted(evaluations(record)),
        "scores": converted(record.stages.scores),
        "loads": converted(record.stages.loads),
    }
