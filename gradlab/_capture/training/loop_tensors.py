"""The tensors in a training loop's variables, which are its batch where no DataLoader gave one."""

import weakref

from torch import Tensor

from gradlab._capture.measure.batches import is_data
from gradlab._capture.source.names import loss_variables
from gradlab._capture.source.sites import Sites
from gradlab._trace.model import SiteId

_MOST = 32
_LARGEST = 1 << 26  # elements; more is a dataset


class LoopTensors:
    """Tells a batch from a dataset or a constant: those stay the same from pass to pass."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._first: dict[SiteId | None, dict[str, weakref.ref[Tensor]]] = {}
        self._constant: dict[SiteId | None, set[str]] = {}

    def learn(self, site: SiteId | None) -> None:
        if site in self._constant:
            return
        now = self._all()
        if (first := self._first.pop(site, None)) is None:
            self._first[site] = {name: weakref.ref(tensor) for name, tensor in now.items()}
        else:
            self._constant[site] = {name for name, ref in first.items() if ref() is now.get(name)}

    def current(self, site: SiteId | None) -> dict[str, Tensor]:
        """Those that change from pass to pass, or all if none does."""
        found, constant = self._all(), self._constant.get(site, set())
        names = [name for name in found if name not in constant] or [*found]
        names = [name for name in names if found[name].numel() <= _LARGEST]
        return {name: found[name] for name in names[:_MOST]}

    def _all(self) -> dict[str, Tensor]:
        """The shortest paths first."""
        found = (v for v in loss_variables(self._sites) if is_data(v.value) and v.value.dim())
        return {variable.path: variable.value for variable in found}
