"""Finds a target's values among the inputs, and changes them there to see who follows."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from gradlab._experiments.replay.bench import Array, Bench, symbols
from gradlab._experiments.replay.crossing import Search
from gradlab._experiments.replay.player import Values
from gradlab._experiments.replay.tape import Value
from gradlab._experiments.replay.wiring import Prediction
from gradlab._trace.replays import SHOWN, Positions

_MOST_COPIES = 4
_MOST_VALUES = 1 << 22
_CLUES = 12  # targets that are looked for, to guess the shift
_MATCHING = 0.7  # ends of sequences and dropped tokens may differ
_CHANCE = 1e-5
_RUNS, _ENOUGH_POSITIONS = 3, 6


@dataclass
class Copy:
    """An input that holds the targets: that of position `p` stands at `p + shift`."""

    source: Value
    prediction: Prediction
    places: Array  # by sample, position and feature: the index into the flat input
    cells: Array  # likewise, into the flat target
    axis: int | None  # of the input's samples
    shift: int
    matches: Array  # by sample and position of the target
    share: float
    tokens: bool
    one_hot: bool
    blank: int = 0  # positions just after them that are zero in every sample


def copies(bench: Bench) -> list[Copy]:
    """Inputs are searched as they meet the weights, and failing that as they were given."""
    wiring, found = bench.wiring, []
    scored = [prediction for prediction in wiring.predictions if bench.target(prediction)]
    for prediction in scored[-_MOST_COPIES:]:
        sources = wiring.upstream([prediction.value])
        entries = [value for value in wiring.entries if value in sources][: 2 * _MOST_COPIES]
        own = [copy for value in entries if (copy := _copy_in(bench, value, prediction))]
        if not own:
            behind = wiring.upstream(entries).difference(entries)
            given = [value for value in wiring.inputs if value in behind][:_MOST_COPIES]
            own = [copy for value in given if (copy := _copy_in(bench, value, prediction))]
        found += own
    return found[:_MOST_COPIES]


def _copy_in(bench: Bench, source: Value, prediction: Prediction) -> Copy | None:
    tensor = bench.original(source)
    target = bench.target(prediction)
    if not target or tensor.layout is not torch.strided or source.size > _MOST_VALUES:
        return None
    y, scored = target
    fits = y.size == prediction.value.size or bench.class_axis(prediction) is not None
    if tensor.dim() > 3 or not fits:
        return None
    x = symbols(bench.numbers(tensor))
    clues = y[scored][:: max(1, int(scored.sum()) // 64)]
    if not np.isin(clues, x).any():
        return None
    best = None
    for axis, places, cells in _layouts(x.shape, y.shape):
        counted = np.asarray(scored.ravel()[cells].all(2))
        if found := _shift(x.ravel()[places], y.ravel()[cells], counted):
            shift, feature, matches, share = found
            places = places if feature is None else places[..., feature, None]
            tokens, one_hot = x.dtype.kind in "iu", x.ndim < tensor.dim()
            copy = Copy(
                source, prediction, places, cells, axis, shift, matches, share, tokens, one_hot
            )
            after = x.ravel()[places[:, shift + cells.shape[1] :]]
            copy.blank = int(np.append(after.any((0, 2)), True).argmax())
            best = copy if best is None or copy.matches.sum() > best.matches.sum() else best
    return best


def _layouts(x: tuple[int, ...], y: tuple[int, ...]) -> Iterator[tuple[int | None, Array, Array]]:
    """The ways to read both as (samples, positions, features), each with its axis of samples."""
    places, cells = np.arange(math.prod(x)).reshape(x), np.arange(math.prod(y))
    if len(x) == 1:
        yield None, places.reshape(1, -1, 1), cells.reshape(1, -1, 1)
        return
    for order in [(0, 1, 2), (1, 0, 2), (0, 2, 1)][: len(x)]:
        read = places.reshape(*x, *[1] * (3 - len(x))).transpose(order)
        count, _, features = read.shape
        for width in {1, features}:
            if len(cells) % (count * width):
                continue
            if order[2] == 1:
                yield 0, read, cells.reshape(count, width, -1).swapaxes(1, 2)
                if width > 1:
                    yield 0, read, cells.reshape(count, -1, width)
                continue
            yield order[0], read, cells.reshape(count, -1, width)
            if len(cells) > count * width:
                yield order[0], read, cells.reshape(-1, count, width).swapaxes(0, 1)


def _shift(x: Array, y: Array, scored: Array) -> tuple[int, int | None, Array, float] | None:
    """The shift and the feature at which `x` equals `y` far too often for chance."""
    (_, length, features), width = x.shape, y.shape[2]
    if not scored.any():
        return None
    values, counts = np.unique(y[..., 0][scored], return_counts=True)
    if y.shape[1] > 1 and counts.max() > 0.3 * counts.sum() and len(values) > 3:
        scored = scored & (y[..., 0] != values[counts.argmax()])  # padding would match anywhere
        counts = np.delete(counts, counts.argmax())
    votes = np.zeros((length, features if width == 1 else 1))
    clues = np.argwhere(scored)
    firsts = clues[clues[:, 1] == clues[0, 1]][: _CLUES // 2]  # only they may overlap the input
    for sample, position in (*firsts, *clues[:: max(1, len(clues) // _CLUES)]):
        later = x[sample, position:, : votes.shape[1]]
        votes[: len(later)] += later == y[sample, position, 0]
    shift, feature = map(int, np.unravel_index(votes.argmax(), votes.shape))
    if not votes[shift, feature]:
        return None
    x = x[..., feature, None] if width == 1 else x

    def equal_at(by: int) -> tuple[Array, int]:
        start, end = max(0, -by), max(0, min(y.shape[1], length - by))
        equal = np.zeros_like(scored)
        equal[:, start:end] = (x[:, start + by : end + by] == y[:, start:end]).all(2)
        return equal & scored, int(scored[:, start:end].sum())

    matches, compared = equal_at(shift)
    count = int(matches.sum())
    if count < (_MATCHING if y.shape[1] > 1 else 1) * compared or not count:
        return None
    chance = float((counts * (counts - 1)).sum() / max(1, counts.sum() * (counts.sum() - 1)))
    beside = (equal.sum() / max(1, n) for equal, n in map(equal_at, (shift - 1, shift + 1)))
    chance = max(chance, *beside, 0.02 if (values == values.round()).all() else 1e-4)
    surplus = 2 * count - compared
    if chance > 0.75 * count / compared or chance**surplus * votes.size > _CHANCE:
        return None
    if compared <= scored.sum() / 2 and _is_rearranged(x, y, scored & ~matches):
        return None
    return shift, feature if width == 1 else None, matches, count / compared


def _is_rearranged(x: Array, y: Array, others: Array) -> bool:
    """To reverse or rotate a sequence, the model has to read all its targets, not just these."""
    samples = np.flatnonzero(others.any(1))[:_CLUES]
    found = [np.isin(y[sample, others[sample], 0], x[sample, :, 0]) for sample in samples]
    return bool(np.concatenate(found).mean() >= _MATCHING)


def _meant_to_carry_it(bench: Bench, copy: Copy, others: list[Copy]) -> Values:
    """A VAE's latents, and a first prediction of the targets that a later stage refines."""
    wiring, own = bench.wiring, bench.wiring.source(copy.prediction.value)
    stages = (wiring.source(other.prediction.value) for other in others)
    between = wiring.downstream([copy.source]) & wiring.upstream([own]) - {own}
    return {value: bench.plain[value] for value in (*bench.latents, *stages) if value in between}


def measure(bench: Bench, copy: Copy, others: list[Copy], independent: bool) -> Positions | None:
    """Where samples are `independent`, each has another position changed in one run."""
    wiring, prediction, shift = bench.wiring, copy.prediction, copy.shift
    at_entry, lengths = copy.source in wiring.entries, (copy.places.shape[1], copy.cells.shape[1])
    columns: dict[int, tuple[int, Array]] = {}  # by position: the sample, and its effects
    held = _meant_to_carry_it(bench, copy, others)
    for tests in _plan(copy, len(copy.matches) if independent else 1):
        changes = _changes(bench, copy, tests, at_entry) | held
        if torch.equal(changes[copy.source], bench.original(copy.source)):
            continue
        effect = bench.effects(changes, [prediction], at_entry=at_entry)[prediction].ravel()
        for position, sample in tests.items():
            columns[position] = sample, effect[copy.cells[sample]].max(1)
    if not columns or prediction.target is None:
        return None
    changed = sorted(columns)
    effects = np.stack([columns[position][1] for position in changed])
    rows = {*range(SHOWN), *(position + by for position in changed for by in (-shift, 0, 1))}
    rows |= {int(e[:p].argmax()) for p, e in zip(changed, effects, strict=True) if p}
    kept = sorted(row for row in rows if 0 <= row < lengths[1])
    found = Positions(
        input=wiring.name(copy.source),
        loss=prediction.reader.site,
        lengths=lengths,
        shift=shift,
        matching=copy.share,
        tokens=copy.tokens,
        has_features=len(copy.source.shape) - copy.one_hot > 2,
        changed=tuple(changed),
        rows=tuple(kept),
        effects=tuple(map(tuple, effects[:, kept].tolist())),
        blank=copy.blank,
        partly_held=bool(held),
        cut_out=wiring.is_cut_out_of(prediction.target, copy.source),
        input_made=wiring.made_at(wiring.as_given(copy.source)),
        target_made=wiring.made_at(prediction.target),
    )
    position = max(changed, key=lambda p: columns[p][1][p - shift])
    if shift and columns[position][1][position - shift] > bench.rounding:
        sample = columns[position][0]
        found.unscored = not _counts_in_the_loss(bench, copy, sample, position - shift)
        if lengths[1] > 1 and not found.unscored:
            search = Search(bench, np.arange(lengths[0]) >= position, onwards=True)
            everyone = dict.fromkeys([position], slice(None))
            changes = _changes(bench, copy, everyone, at_entry) | held
            found.crossing = search.find(changes, prediction.value, at_entry)
    return found


def _plan(copy: Copy, at_once: int) -> Iterator[dict[int, int]]:
    """For each run, a sample by position. Early ones come first: attention weighs them most."""
    possible = [int(p) + copy.shift for p in np.flatnonzero(copy.matches.any(0))]
    count = min(SHOWN, at_once * min(_RUNS, math.ceil(_ENOUGH_POSITIONS / at_once)))
    early, later = possible[: count - count // 4], possible[count - count // 4 :]
    waiting = early + later[:: -max(1, len(later) // max(1, count // 4))][: count // 4]
    for _ in range(math.ceil(len(waiting) / at_once)):
        tests: dict[int, int] = {}
        for position in sorted(waiting, reverse=True):
            samples = np.flatnonzero(copy.matches[:, position - copy.shift]).tolist()
            for sample in itertools.islice((s for s in samples if s not in tests.values()), 1):
                if len(tests) < at_once:
                    tests[position] = sample
        waiting = [position for position in waiting if position not in tests]
        yield tests


def _changes(
    bench: Bench, copy: Copy, tests: dict[int, int] | dict[int, slice], at_entry: bool
) -> Values:
    shape = copy.source.shape[: -1 if copy.one_hot else None]
    where = np.zeros(math.prod(shape), bool)
    for position, sample in tests.items():
        where[copy.places[sample, position]] = True
    where = where.reshape(*shape, *[1] * copy.one_hot)
    if at_entry:
        return bench.changed_entry(copy.source, where)
    return bench.changed_input(copy.source, copy.axis or 0, where)


def _counts_in_the_loss(bench: Bench, copy: Copy, sample: int, position: int) -> bool:
    """A hand-written mask may leave a position out of the loss, as for a prompt."""
    prediction, roots = copy.prediction, bench.wiring.roots
    shape, axis = [*prediction.value.shape], bench.class_axis(prediction)
    if axis is not None:
        shape[axis] = 1
    where = np.zeros(math.prod(shape), bool)
    where[copy.cells[sample, position]] = True
    plain = bench.plain[prediction.value]
    chosen = torch.from_numpy(where.reshape(shape)).to(plain.device)
    changes = {prediction.value: (plain + 10 * bench.noise(plain).abs()).where(chosen, plain)}
    losses = bench.player.run(roots, changes, at_entry=True)
    return any(not torch.equal(losses[root], bench.plain[root]) for root in roots)
