"""Finds the call at which a change first reaches a sample or a position that it should not."""

import torch
from msgspec.structs import replace
from torch import Tensor

from gradlab._experiments.replay import calls
from gradlab._experiments.replay.bench import Array, Bench
from gradlab._experiments.replay.player import Values
from gradlab._experiments.replay.tape import Op, Value
from gradlab._trace.model import SiteId
from gradlab._trace.replays import Crossing

_MASK_DISTANCE = 4  # calls between a mask's use and the softmax that lets a change through
_TRIANGLES = ("tril", "triu", "tril_", "triu_", "lt", "le", "gt", "ge")


def _pads_a_sequence(op: Op) -> bool:
    """What is cut off after such a convolution decides whether it is causal."""
    return op.name == "conv1d" and op.outputs[0].shape[-1] > op.needs[0].shape[-1]


class Search:
    """Runs a pass with and without one change, call by call.

    `own` says which places along one axis may change: one sample, or the positions from one on.
    That axis is told by its size. A value whose changes keep to those places is confined.
    """

    def __init__(self, bench: Bench, own: Array, onwards: bool = False) -> None:
        self._bench, self._wiring, self._onwards = bench, bench.wiring, onwards
        self._own = {len(own): torch.from_numpy(own.copy())}  # by the size of the axis
        self._size = len(own)
        self._origins: dict[Value, Crossing | None] = {}  # of the values that changed
        self._masks: dict[Value, tuple[Op, Value, Tensor, int]] = {}  # the last, and how long ago
        self._given_sizes: set[int] = set()  # of the input's axes, which are not merged ones
        self._harmless: dict[str, SiteId | None] = {}  # the last call of each name that confined it
        self._indexed: set[Value] = set()
        self._of_samples = False
        self.statistics: list[tuple[Op, Crossing]] = []

    def find(
        self, changes: Values, goal: Value, at_entry: bool, hold_statistics: bool = False
    ) -> Crossing | None:
        """None if the goal is confined. Statistics can be held, to see what else crosses."""
        player = self._bench.player
        self._origins = dict.fromkeys(changes)
        self._of_samples = hold_statistics
        self._given_sizes = {size for value in changes for size in value.shape}
        runs = zip(player.steps({}), player.steps(changes, at_entry), strict=True)
        for (op, plain), (_, other) in runs:
            if fed := [value for value in op.reads if value in self._origins]:
                self._follow_masks(op, fed, plain)
                for value in op.outputs:
                    if plain[value].layout is not torch.strided:
                        self._origins[value] = self._origins[fed[0]]
                        continue
                    differs = (plain[value] != other[value]) & (plain[value] == plain[value])
                    if not differs.any():
                        continue
                    origin = self._origins[value] = self._origin(op, fed, differs, plain, other)
                    if origin is None and value.learned:
                        self._harmless[op.name] = op.site
                    is_new = origin is not None and not any(map(self._origins.get, fed))
                    if origin and is_new and hold_statistics and origin.kind == "statistic":
                        self.statistics.append((op, origin))
                        other[value] = plain[value].clone()
                        del self._origins[value]
            if goal in op.outputs:
                break
        return self._origins.get(goal)

    def _origin(
        self, op: Op, fed: list[Value], differs: Tensor, plain: Values, other: Values
    ) -> Crossing | None:
        """A change that is confined again has not crossed, whatever it looked like between."""
        earlier = next(filter(None, map(self._origins.get, fed)), None)
        if earlier is None and op.name in calls.RESIZES:
            self._follow_resize(fed[0].shape, differs)
        elif earlier is None and self._onwards and _pads_a_sequence(op):
            self._follow_resize(fed[0].shape[-1:], differs.flatten(0, -2).any(0))
        axes = [axis for axis, size in enumerate(differs.shape) if size in self._own]
        if axes and not self._strays(differs, axes):
            return None
        if earlier is not None:
            is_stored = any(value.memory in self._wiring.buffers for value in op.written)
            return replace(earlier, kind="state") if is_stored else earlier
        if op.name in calls.RESHAPES:
            if self._of_samples and self._splits_the_axis(fed[0].shape, differs.shape):
                return Crossing(op.name, op.site, "groups")
            if not (axes and calls.regroups(fed[0].shape, differs.shape)):
                return None
        elif op.name in calls.KEEP_NUMBERS or self._is_confined_when_merged(differs):
            return None
        return self._describe(op, fed, differs, plain, other)

    def _splits_the_axis(self, old: torch.Size, new: torch.Size) -> bool:
        is_gone = all(size % self._size for size in new)
        return old[:1] == (self._size,) and is_gone and not calls.regroups(old, new)

    def _strays(self, differs: Tensor, axes: list[int]) -> bool:
        """Scores between pairs have the axis twice, and may change in a row and in a column."""
        for axis in axes:
            others = (~self._own[differs.shape[axis]]).nonzero()[:, 0]
            differs = differs.index_select(axis, others.to(differs.device))
        return bool(differs.any())

    def _is_confined_when_merged(self, differs: Tensor) -> bool:
        for axis, size in enumerate(differs.shape):
            for length in self._own:
                if size > length and size % length == 0 and size not in self._given_sizes:
                    outer = differs.unflatten(axis, (length, -1))
                    inner = differs.unflatten(axis, (-1, length))
                    if not (self._strays(outer, [axis]) and self._strays(inner, [axis + 1])):
                        return True
        return False

    def _follow_resize(self, source: torch.Size, differs: Tensor) -> None:
        """The axis has another size once a class token is put in front, or the end is cut off."""
        sizes = enumerate(zip(source, differs.shape, strict=False))
        resized = [(axis, old, new) for axis, (old, new) in sizes if old != new]
        if len(source) == differs.dim() and len(resized) == 1:
            axis, old, new = resized[0]
            if old in self._own and new > 1:
                own = differs.movedim(axis, 0).reshape(new, -1).any(1).cpu()
                self._own.setdefault(new, own.cumsum(0) > 0 if self._onwards else own)

    def _follow_masks(self, op: Op, fed: list[Value], plain: Values) -> None:
        square = (self._size, self._size)
        masks = [v for v in op.reads if not v.learned and v not in fed and v.shape[-2:] == square]
        recent = [self._masks[value] for value in fed if value in self._masks]
        if masks and plain[masks[0]].layout is torch.strided:
            first = plain[masks[0]][(0,) * (len(masks[0].shape) - 2)]
            self._masks.update(dict.fromkeys(op.outputs, (op, masks[0], first, 0)))
        elif recent and recent[0][3] < _MASK_DISTANCE:
            self._masks.update(dict.fromkeys(op.outputs, (*recent[0][:3], recent[0][3] + 1)))
        has_index = len(op.reads) > 1 or op.name not in calls.PICKS
        moves = calls.moves_rows(op) and has_index and op.reads[0] in fed
        if (moves and fed[0].dtype.is_floating_point) or self._indexed.intersection(fed):
            self._indexed.update(op.outputs)

    def _describe(
        self, op: Op, fed: list[Value], differs: Tensor, plain: Values, other: Values
    ) -> Crossing:
        wiring, operand, result = self._wiring, fed[0], op.outputs[0]
        operands = len({value.memory for value in fed})
        moves = calls.moves_rows(op)
        crossing = Crossing(op.name, op.site, "call", tuple(operand.shape), tuple(differs.shape))
        if op.name in calls.RESHAPES:
            crossing.kind = "reshape"
        elif op.name in calls.STATISTICS and result.size < operand.size:
            crossing.kind = "statistic"
        elif (moves and operand.learned) or (operands > 1 and self._indexed.intersection(fed)):
            crossing.kind = "index"
        crossing.harmless = self._harmless.get(op.name)
        after = wiring.downstream([result])
        later = (o for o in wiring.ops if o is op or not after.isdisjoint(o.reads))
        crossing.in_model = any(map(wiring.is_layer, later))
        weights = (value.origin.site for value in op.reads if value.is_weight)
        crossing.built = next(weights, None)
        if plain[operand].layout is torch.strided:
            crossing.on_zeros = not (plain[operand] * (plain[operand] != other[operand])).any()
        if result in self._masks:
            self._describe_mask(crossing, *self._masks[result][:3])
        return crossing

    def _describe_mask(self, crossing: Crossing, use: Op, mask: Value, grid: Tensor) -> None:
        """Only one that differs from row to row can say which positions lie ahead."""
        if not (grid[0] != grid.diagonal()).any() and not (grid[-1] != grid.diagonal()).any():
            return
        wiring = self._wiring
        sources = wiring.upstream([mask])
        made = [op.site for op in wiring.ops if op.name in _TRIANGLES and op.outputs[0] in sources]
        made += [v.origin.site for v in wiring.readers if v in sources and len(v.shape) > 1]
        crossing.mask = next((site for site in made if site is not None), None)
        crossing.mask_used = use.site
        crossing.mask_given = wiring.made_at(mask) if "attention" in use.name else None
        crossing.mask_is_open = bool((grid.diagonal(1) == grid.diagonal()[:-1]).any())
