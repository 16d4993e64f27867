"""The lines that gather tensors from every rank."""

from gradlab._capture.context import Observer
from gradlab._capture.state.calls import GATHERS, Call


class Gathers(Observer):
    """Stores the record's `gathers`. One of a detached tensor leaves no cut of its own."""

    calls = GATHERS

    def after_call(self, call: Call) -> None:
        site, known = self.context.sites.here(), self.context.record.observations.gathers
        if site is not None and site not in known:
            known.append(site)
