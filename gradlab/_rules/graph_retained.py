from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gradlab._analysis.evidence import wording
from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._support.wording import quoted
from gradlab._trace.events import Retention

_PILE = 4  # `loss` holds the last step's graph, and a script may keep a best or a first one too
_STEPS_TO_PILE_UP = _PILE + 1


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    piles = defaultdict(list)
    for pile in (_at_its_store(run, e) for e in run.events(Retention) if e.graphs >= _PILE):
        # Several statistics of one object are one mistake.
        site = run.record.sites[pile.site] if pile.site is not None else None
        piles[(site.file, site.function) if site else pile.holder].append(pile)
    if not piles and run.record.steps < _STEPS_TO_PILE_UP:
        yield NotChecked(RULE.name, f"it takes {_STEPS_TO_PILE_UP} steps to see graphs pile up")
    for group in piles.values():
        first, largest = group[0], max(group, key=lambda pile: pile.graphs)
        holders = quoted(dict.fromkeys(str(pile.holder) for pile in group))
        others = {
            run.line(p.site): p.site for p in group if run.line(p.site) != run.line(first.site)
        }
        yield Finding(
            message=f"the graphs of finished steps pile up in {holders}",
            help="keep the value alone: `.item()` for a number, `.detach()` for a tensor",
            site=first.site,
            label="links this step's graph to the earlier ones"
            if first.chained
            else "stores a tensor together with its graph",
            related=related(*((site, "and so does this") for site in others.values())),
            evidence=(f"{largest.graphs} earlier graphs were alive in step {largest.step}",),
            step=first.step,
        )


@wording
def _at_its_store(run: DescribedRun, pile: Retention) -> Retention:
    """Move its site to the nearest statement that fills the holder, and was not seen to cut."""
    stores = sorted(pile.stores, key=lambda site: run.line(site) in _cutting_lines(run))
    return replace(pile, site=stores[0]) if stores else pile


@once
def _cutting_lines(run: DescribedRun) -> set[object]:
    cuts = {node.site for node in run.record.nodes.values() if node.kind == "cut"}
    return {run.line(caller) for site in cuts for caller in run.record.stack(site)}


RULE = Rule(
    name="graph-retained",
    summary="graphs pile up from step to step",
    severity="warning",
    cause="""\
A tensor that requires grad holds its whole graph. Add it to a running total, append it to a list \
or blend it into a buffer, and every step's graph stays alive, along with any saved tensors that \
backward did not free. Memory climbs until the process is killed, hours in.""",
    wrong_fixes=(
        "`torch.cuda.empty_cache()` or `gc.collect()`. The graphs are still referenced.",
        "`.cpu()` or `.clone()`. Both are differentiable, and keep the graph.",
    ),
    quiet_on="Losses summed for one backward pass, and a few kept tensors such as the last loss."
    " Graphs that no backward pass goes through, as in validation, are seen only in traced steps.",
    check=check,
    needs=("retention",),
)
