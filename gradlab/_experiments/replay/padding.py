"""Finds padding and packed documents in the inputs, and changes them to see who follows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from gradlab._experiments.replay.bench import Array, Bench, on_host, symbols
from gradlab._experiments.replay.crossing import Search
from gradlab._experiments.replay.player import Values
from gradlab._experiments.replay.tape import Value
from gradlab._experiments.replay.wiring import Prediction
from gradlab._trace.model import SiteId
from gradlab._trace.replays import Padding

_MOST_REGIONS = 3
_MOST_ENTRIES = 8
_MOST_VALUES = 1 << 24


@dataclass
class Region:
    """Positions of an input that the rest of their row should not see."""

    entry: Value
    axis: int  # of the samples
    hidden: Array  # by sample and position
    kind: Literal["padding", "document"]
    masked: bool = False  # the model was given a mask that marks them, or made one


def regions(bench: Bench) -> list[Region]:
    found: dict[object, Region] = {}
    for entry in bench.wiring.entries[:_MOST_ENTRIES]:
        tensor = bench.plain[entry]
        is_sequence = tensor.dim() == 2 + tensor.is_floating_point() and entry.size < _MOST_VALUES
        if is_sequence and tensor.layout is torch.strided:
            x = symbols(bench.numbers(tensor))
            x = x.reshape(*x.shape[:2], -1)
            for region in _regions_in(bench, entry, x):
                found.setdefault((region.kind, region.hidden.tobytes()), region)
    return [*found.values()][:_MOST_REGIONS]


def _regions_in(bench: Bench, entry: Value, x: Array) -> Iterator[Region]:
    grids = [*_grids(bench, entry)]
    for axis in (0, 1):
        rows = x.swapaxes(0, axis)
        fitting = [(v, g.swapaxes(0, t)) for v, g in grids for t in (0, 1)]
        fitting = [(value, grid) for value, grid in fitting if grid.shape == rows.shape[:2]]
        if region := _padding(bench, entry, axis, rows, fitting):
            yield region
        for _, grid in fitting:
            if (first := _first_documents(grid)) is not None:
                yield Region(entry, axis, first, "document")
                return
        if region:
            return


def _grids(bench: Bench, entry: Value) -> Iterator[tuple[Value, Array]]:
    """The other data with one number for each position, such as a mask."""
    given = {v: v.tensor for model in bench.wiring.models for v in model.given}
    data = {**given, **bench.player.leaves, **bench.player.held}
    own = bench.wiring.source(entry)
    for value, tensor in data.items():
        if value.size == entry.shape[0] * entry.shape[1] and not value.learned and value is not own:
            sizes = [size for size in value.shape if size > 1]
            if tensor is not None and tensor.layout is torch.strided and 0 < len(sizes) < 3:
                yield value, bench.numbers(tensor).reshape(-1, sizes[-1])


def _padding(
    bench: Bench, entry: Value, axis: int, rows: Array, grids: list[tuple[Value, Array]]
) -> Region | None:
    """Runs of one value at the ends of the rows, which a mask marks or which is rare elsewhere."""
    for value, grid in grids:
        for hidden in (grid == grid.min(), grid == grid.max()):
            is_mask = ((grid == grid.min()) | (grid == grid.max())).all()
            if is_mask and _are_ends(hidden) and (rows[hidden] == rows[hidden][0]).all():
                wiring = bench.wiring
                seen = wiring.upstream(prediction.value for prediction in wiring.predictions)
                given = any(value in model.arguments.values() for model in wiring.models)
                return Region(entry, axis, hidden, "padding", given or value in seen)
    for end in (-1, 0):
        filler = np.zeros(rows.shape[2])
        if rows.dtype.kind in "iu":
            values, counts = np.unique(rows[:, end, 0], return_counts=True)
            filler = values[counts.argmax()]
        is_filler, inwards = (rows == filler).all(2), slice(None, None, end or 1)
        hidden = np.logical_and.accumulate(is_filler[:, inwards], 1)[:, inwards]
        lengths, is_rare = hidden.sum(1), is_filler.sum() <= 1.1 * hidden.sum()
        if lengths.max() > 1 and lengths.sum() > 3 and np.ptp(lengths) and is_rare:
            return None if hidden.all(1).any() else Region(entry, axis, hidden, "padding")
    return None


def _are_ends(hidden: Array) -> bool:
    steps = np.diff(hidden.astype(np.int8))
    return hidden.sum() > 1 and not hidden.all(1).any() and not (steps.min() < 0 < steps.max())


def _first_documents(grid: Array) -> Array | None:
    """Positions that count up, and then start again from zero, mark packed documents."""
    if grid.dtype.kind not in "iu" or grid.shape[1] < 5 or grid.max() < 2:
        return None
    counts_up = np.diff(grid) == 1
    if not (counts_up | (grid[:, 1:] == 0)).all() or grid[:, 0].any():
        return None
    starts = np.zeros(grid.shape, bool)
    starts[:, 2:-1] = (grid[:, 2:-1] == 0) & counts_up[:, :-2] & counts_up[:, 2:]
    first = (starts.cumsum(1) == 0) & starts.any(1, keepdims=True)
    return first if first.any() else None


def measure(bench: Bench, region: Region) -> Padding | None:
    """None if no prediction is known to belong to a real position."""
    wiring, reached = bench.wiring, bench.wiring.downstream([region.entry])
    predictions = [p for p in wiring.predictions if p.value in reached]
    changes = _changes(bench, region, region.hidden)
    effects = bench.effects(changes, predictions, at_entry=True)
    sizes = {p: _on_real_positions(bench, region, p, effects[p]) for p in predictions}
    known = {prediction: size for prediction, size in sizes.items() if size is not None}
    if not known:
        return None
    worst = max(known, key=known.__getitem__)
    found = Padding(wiring.name(region.entry), region.kind, int(region.hidden.sum()), known[worst])
    found.positions, found.masked = region.hidden.size, region.masked
    if found.effect > bench.rounding and _leaves_the_loss_alone(bench, changes):
        found.effect = 0.0  # what moved is masked later on
    if found.effect <= bench.rounding:
        found.counted = region.kind == "padding" and _is_in_a_mean(bench, region, [*known])
    else:
        counts = region.hidden.sum(1)
        if len(counts) == region.hidden.shape[1]:  # a row must not pass for a hidden position
            counts = np.where(region.hidden.diagonal(), np.sign(counts), 2 * counts)
        sample = counts.argmax()
        one_row = region.hidden & (np.arange(len(region.hidden)) == sample)[:, None]
        search = Search(bench, region.hidden[sample])
        found.crossing = search.find(_changes(bench, region, one_row), worst.value, True)
        found.misses = _mask_that_misses(bench, region)
    return found


def _leaves_the_loss_alone(bench: Bench, changes: Values) -> bool:
    """A loss in half precision is too coarse to tell."""
    losses = bench.player.run(bench.wiring.roots, changes, at_entry=True).items()
    return all(new.itemsize > 2 and torch.equal(new, bench.plain[root]) for root, new in losses)


def _is_in_a_mean(bench: Bench, region: Region, predictions: list[Prediction]) -> bool:
    """A mean over all positions divides by the padded length, even where those are masked."""
    wiring, length = bench.wiring, region.hidden.shape[1]
    between = wiring.downstream([region.entry]) & wiring.upstream(p.value for p in predictions)
    means = (op for op in wiring.ops if op.name == "mean" and op.outputs[0] in between)
    over_positions = (op for op in means if op.reads[0].size == op.outputs[0].size * length)
    return any(op.outputs[0].shape[:2] != region.entry.shape[:2] for op in over_positions)


def _mask_that_misses(bench: Bench, region: Region) -> SiteId | None:
    """Where the tokens are compared with one id, if none of those ids is the padding's."""
    wiring, tokens = bench.wiring, bench.wiring.source(region.entry)
    missing = None
    for op in wiring.ops:
        mask = bench.player.held.get(op.outputs[0])
        is_test = op.name.strip("_") in ("eq", "ne") and len(op.reads) == 1
        if is_test and mask is not None and wiring.source(op.reads[0]) is tokens:
            if mask.shape != region.entry.shape[:2] or region.kind != "padding":
                continue
            marks = on_host(mask).swapaxes(0, region.axis) == (op.name.strip("_") == "eq")
            if marks[region.hidden].any():
                return None
            missing = op.site if missing is None else missing
    return missing


def _changes(bench: Bench, region: Region, hidden: Array) -> Values:
    where = hidden.swapaxes(0, region.axis)
    features = len(region.entry.shape) - 2
    return bench.changed_entry(region.entry, where.reshape(*where.shape, *[1] * features))


def _on_real_positions(
    bench: Bench, region: Region, prediction: Prediction, effect: Array
) -> float | None:
    """The largest effect on a prediction that is not itself at a hidden position."""
    (count, length), scored = region.hidden.shape, bench.scored(prediction, effect)
    shape, classes = prediction.value.shape, bench.class_axis(prediction)
    if classes is not None and shape[classes] == length and effect.size == count:
        return None  # it chooses one of the positions, and has a score for the padded ones too
    effect = effect if scored is None else effect * scored
    sizes = []
    for width in {1, effect.shape[-1] if effect.ndim else 1}:
        for cut in (0, 1):
            if effect.size == count * (length - cut) * width and length - cut > 1:
                hidden = region.hidden[:, : length - cut]
                by_sample = effect.reshape(count, -1, width)
                by_position = effect.reshape(-1, count, width).swapaxes(0, 1)
                sizes += [cells[~hidden].max() for cells in (by_sample, by_position)]
    if sizes:
        return float(min(sizes))
    is_per_sample = effect.ndim <= 2 and effect.shape[:1] == (count,) and len(shape) <= 2
    has_tokens = scored is not None and not region.entry.dtype.is_floating_point
    is_known = region.kind == "padding" and (is_per_sample or has_tokens)
    return float(effect.max()) if is_known else None
