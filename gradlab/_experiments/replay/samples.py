"""Changes one sample, and then all the others, to see whether any prediction follows both."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace

from gradlab._experiments.replay import calls
from gradlab._experiments.replay.bench import Array, Bench, along
from gradlab._experiments.replay.crossing import Search
from gradlab._experiments.replay.player import Values
from gradlab._experiments.replay.tape import Value
from gradlab._experiments.replay.wiring import Prediction
from gradlab._trace.replays import SHOWN, Crossing, Samples

_MOST_BATCHES = 3  # of different shapes in one pass
_MOST_SUSPECTS = 4
_ORDER_BITS = 3  # runs that tell apart the places of 8 rows


@dataclass
class Hints:
    """What says along which axis the samples lie, other than the model itself."""

    axes: dict[Value, int]  # by entry: from shifted targets, or from padding
    counts: set[int]  # the sizes of the batches that were loaded or drawn
    elsewhere: set[Value]  # the values that calls with no path to the loss have read


def measure(bench: Bench, hints: Hints) -> Iterator[Samples]:
    wiring = bench.wiring
    content = _content(bench)
    batches: dict[object, list[Prediction]] = defaultdict(list)
    for prediction in wiring.predictions:
        batches[prediction.value.shape[:2]].append(prediction)
    for number, predictions in enumerate(batches.values()):
        sources = wiring.upstream(prediction.value for prediction in predictions)
        if inputs := [value for value in content if value in sources]:
            tried = _measure(bench, hints, predictions, inputs) if number < _MOST_BATCHES else None
            yield tried or Samples(wiring.name(inputs[0]), tuple(inputs[0].shape))
        if number == _MOST_BATCHES:
            return


def _content(bench: Bench) -> list[Value]:
    """Not lengths or edges: another sample's would give tensors of other shapes."""
    sources, leaves = bench.wiring.upstream(bench.wiring.entries), bench.player.leaves
    return [v for v in bench.wiring.inputs if v in sources and leaves[v].layout is torch.strided]


def _measure(
    bench: Bench, hints: Hints, predictions: list[Prediction], inputs: list[Value]
) -> Samples | None:
    """The first axis along which nothing mixes, or else the likeliest."""
    for main in inputs[:_MOST_SUSPECTS]:
        known = _known_axes(bench, hints, main)
        alone = Samples(bench.wiring.name(main), tuple(main.shape), axis=0, count=1)
        if not known and main.shape[0] == 1:
            return alone
        mixed = None
        for axis in known or _fitting_axes(main, predictions[0].value):
            if (count := main.shape[axis]) == 1:
                return replace(alone, axis=axis)
            alike = [v for v in inputs if v.shape[axis:][:1] == (count,) and v is not main]
            group = [main, *(value for value in alike if value.shape.count(count) == 1)]
            if trial := _trial(bench, predictions, group, axis):
                trial[0].known = bool(known)
                if trial[0].mixing <= bench.rounding:
                    _try_other_rows(bench, *trial, group)
                    return trial[0]
                mixed = mixed or (trial, group, axis)
        found = mixed and _explain(bench, hints, predictions, *mixed)
        if not known and 1 in hints.counts:  # the rows may be parts of the loader's one sample
            return found if found and found.crossing and found.crossing.kind == "reshape" else alone
        if mixed:
            return found
    return None


def _known_axes(bench: Bench, hints: Hints, main: Value) -> list[int]:
    for entry, axis in hints.axes.items():
        if entry.shape[:1] == main.shape[:1] and main in bench.wiring.upstream([entry]):
            return [axis] if axis < len(main.shape) else []
    return [axis for axis, size in enumerate(main.shape[:2]) if size in hints.counts and size > 1]


def _fitting_axes(main: Value, prediction: Value) -> list[int]:
    """Those that the prediction has too, or else has merged with the positions."""
    has_positions = len(main.shape) > 2 or not main.dtype.is_floating_point
    sizes = main.shape[: 1 + has_positions]
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    if exact := [axis for axis in axes if sizes[axis] in prediction.shape[:2]]:
        return exact
    rows = prediction.shape[0] if prediction.shape else 0
    merged = []
    for axis in axes:
        others = [size for other, size in enumerate(main.shape) if other != axis]
        lengths = {math.prod(others[1:]), *others, *(size - 1 for size in others)}
        if rows and rows / sizes[axis] in lengths:
            merged.append(axis)
    return merged


def _changes(bench: Bench, inputs: list[Value], axis: int, chosen: Array) -> Values:
    changes: Values = {}
    for value in inputs:
        changes |= bench.changed_input(value, axis, along(chosen, axis, len(value.shape)))
    return changes


def _trial(
    bench: Bench, predictions: list[Prediction], inputs: list[Value], axis: int, hold: bool = True
) -> tuple[Samples, Prediction] | None:
    """The prediction that mixes most. None if the changes reached none, which proves nothing."""
    count, results = inputs[0].shape[axis], []
    name, is_first = bench.wiring.name(inputs[0]), np.arange(count) == 0
    first = bench.effects(_changes(bench, inputs, axis, is_first), predictions, hold=hold)
    rest = bench.effects(_changes(bench, inputs, axis, ~is_first), predictions, hold=hold)
    for prediction in predictions:
        if first[prediction].any() and rest[prediction].any():
            both = np.minimum(first[prediction], rest[prediction])
            found = Samples(name, tuple(inputs[0].shape), axis, count)
            found.mixing = float(both.max())
            if rows := _by_sample(first[prediction], rest[prediction], count):
                found.first, found.rest = (tuple(row[:SHOWN].tolist()) for row in rows)
            results.append((found, prediction))
    if not results and hold and bench.player.held:  # all passes through thresholds, as spikes do
        unheld = _trial(bench, predictions, inputs, axis, hold=False)
        return unheld if unheld and not unheld[0].mixing else None
    return max(results, key=lambda result: result[0].mixing, default=None)


def _by_sample(first: Array, rest: Array, count: int) -> tuple[Array, Array] | None:
    """The largest effects on each sample, in the layout that keeps sample 0 most to itself."""
    layouts = [
        [np.moveaxis(effect, axis, 0) for effect in (first, rest)]
        for axis, size in enumerate(first.shape[:2])
        if size == count
    ]
    if not layouts and first.ndim and len(first) % count == 0:
        layouts.append([first, rest])
        layouts.append(
            [e.reshape(len(e) // count, count, -1).swapaxes(0, 1) for e in (first, rest)]
        )
    rows = [(a.reshape(count, -1).max(1), b.reshape(count, -1).max(1)) for a, b in layouts]
    return min(rows, key=lambda pair: pair[0][1:].sum(), default=None)


def _try_other_rows(
    bench: Bench, found: Samples, prediction: Prediction, inputs: list[Value]
) -> None:
    """Where an index moves rows, sample 0 says little of the others.

    A wrong order often leaves some rows in their place, and a graph has nodes with no edge.
    """
    wiring, target, count = bench.wiring, prediction.target, found.count
    if found.axis is None or prediction.value.shape[:1] != (count,):
        return
    behind = wiring.upstream([prediction.value])
    own = (op for op in wiring.ops if op.outputs[0] in behind and op.needs[0] in wiring.varying)
    moves = [op for op in own if any(len(index.shape) == 1 for index in calls.indexes(op))]
    moves = [op for op in moves if count in op.needs[0].shape and not wiring.is_layer(op)]
    sorts = [op for op in moves if any(index.shape == (count,) for index in calls.indexes(op))]
    for bit in range(_ORDER_BITS if moves else 0):
        chosen = np.arange(count) >> bit & 1 == 1
        changes = _changes(bench, inputs, found.axis, chosen)
        effect = bench.effects(changes, [prediction])[prediction]
        if len(effect) == count and effect[~chosen].max() > bench.rounding:
            found.uneven = True
            keeps_order = target and wiring.source(target).is_leaf
            if sorts and keeps_order and _is_labelled(bench, prediction):
                found.moved = Crossing(sorts[-1].name, sorts[-1].site, "index")
            return


def _is_labelled(bench: Bench, prediction: Prediction) -> bool:
    if (target := bench.target(prediction)) is None:
        return False
    values = target[0].ravel()
    return bool((values != values[0]).any() and (values != np.arange(len(values))).any())


def _explain(
    bench: Bench,
    hints: Hints,
    predictions: list[Prediction],
    trial: tuple[Samples, Prediction],
    group: list[Value],
    axis: int,
) -> Samples | None:
    """Find one input that mixes by itself, and the call where it does."""
    known, suspect = trial[0].known, group[0]
    if len(group) > 1:
        singles = ((v, _trial(bench, predictions, [v], axis)) for v in group[:_MOST_SUSPECTS])
        mixing = ((v, t) for v, t in singles if t and t[0].mixing > bench.rounding)
        if (first := next(mixing, None)) is None:
            return None
        suspect, trial = first
    found, prediction = trial
    found.known = known
    for sample in (0, found.count - 1):  # the first may see the others, and be seen by none
        chosen = np.arange(found.count) == sample
        search, changes = Search(bench, chosen), _changes(bench, [suspect], axis, chosen)
        found.crossing = search.find(changes, prediction.value, False, hold_statistics=True)
        if found.crossing or search.statistics:
            break
    if search.statistics:
        found.statistic = search.statistics[0][1]
        found.averaged = any(op.outputs[0] in hints.elsewhere for op, _ in search.statistics)
    found.tokens = not suspect.dtype.is_floating_point
    found.labelled = _is_labelled(bench, prediction)
    leaves, sources = bench.player.leaves, bench.wiring.upstream([prediction.value])
    data = (v for v in sources if v in leaves and not v.is_weight and v is not suspect)
    found.links = any(_links(leaves[value], found.count, suspect) for value in data)
    return found


def _links(data: torch.Tensor, count: int, suspect: Value) -> bool:
    """Whether it is sparse, or a table over pairs of samples, and not of as many positions."""
    if data.layout is not torch.strided:
        return True
    return data.shape.count(count) > 1 and suspect.shape.count(count) == 1 and bool(data.any())
