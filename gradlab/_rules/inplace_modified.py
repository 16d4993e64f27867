from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import describe, upstream
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.events import Backward, Overwrite


def check(run: DescribedRun) -> Iterator[Finding]:
    for failed in run.failures("by an inplace operation"):
        if failed.overwrite is not None:
            yield _explain(run, failed, failed.overwrite)
        else:
            # Where torch hides its saved tensors, a traced step shows no more.
            rerun = (
                "" if "overwrites" in run.record.missed else f"; {run.rerun_advice(failed.step)}"
            )
            yield Finding(
                severity="error",
                message=f"a tensor that {run.loss(failed)} needs for backward was overwritten",
                help="look between the forward pass and this line for `+=`, an indexed assignment,"
                f" `inplace=True` or an optimizer step{rerun}",
                site=failed.site,
                label="raises here",
                evidence=("the overwritten tensor could not be identified",),
                step=failed.step,
            )


@wording
def _explain(run: DescribedRun, failed: Backward, overwrite: Overwrite) -> Finding:
    record = run.record
    node = record.nodes[overwrite.node]
    needs = f"`{node.call or node.op}`"
    if overwrite.param is not None:
        saved = f"`{record.params[overwrite.param].name}`"
    elif overwrite.source == overwrite.node:
        saved = f"the output of {needs}"
    elif overwrite.source is not None:
        saved = f"`{describe(record, overwrite.source)}`"
    else:
        saved = f"an input of {needs}"
    between = [s for s in run.updates if overwrite.node < s.id < failed.id]
    step = next((s for s in between if overwrite.param in s.params), None)
    site, label = overwrite.site, f"`{overwrite.op}` overwrites it"
    advice = "make a new tensor instead (`x = x + y`, `inplace=False`), or write into `x.clone()`"
    if step is not None and (overwrite.site is None or step.optimizer is not None):
        site, label = step.site, f"{run.updater(step)} updates it in place"
        advice = (
            f"compute {run.loss(failed)} after this step, or call both backward passes before"
            " either optimizer steps, each with `inputs=` the parameters that it should train"
        )
        earlier = [b for b in run.backwards if b.site == failed.site and b.id < step.id]
        if earlier and overwrite.node in upstream(record, earlier[-1].roots):
            advice = (
                "this loss still uses an earlier iteration's graph: run that forward pass again, or"
                " detach the tensor that carries it over, and drop `retain_graph=True`"
            )
    elif overwrite.param is not None and site is not None:
        advice = "change the weights after backward, or before the forward pass"
    elif site is None:
        site, label = node.site, "the write itself was not seen"
    return Finding(
        severity="error",
        message=f"{saved} is overwritten before backward uses it",
        help=advice,
        site=site,
        label=label,
        related=related(
            (run.distinguishing_site(node.site, site), f"{needs} saves it for backward"),
            (run.distinguishing_site(failed.site, site), "needs the saved value, and raises"),
        ),
        params=() if overwrite.param is None else (overwrite.param,),
        evidence=(f"`{node.op}` saved a tensor of shape {overwrite.shape}",),
        step=failed.step,
    )


RULE = Rule(
    name="inplace-modified",
    summary="a tensor saved for backward is overwritten before backward runs",
    severity="error",
    cause="""\
Many operations keep an input or their output to compute their derivative later. If that tensor \
is then changed in place, by `+=`, an indexed assignment or `inplace=True`, the derivative would \
be wrong, so PyTorch raises during backward, far from the write.

An optimizer step is such a write. A loss computed before `step()` cannot be backpropagated \
after it through the weights that changed.""",
    wrong_fixes=(
        "Writing through `.data`. It hides the write from the check, and the gradient is wrong.",
        "`retain_graph=True`. It keeps the saved tensor, but not its old values.",
        "Only moving the step below both backward passes. Its update then includes both losses.",
    ),
    quiet_on="In-place writes to tensors that nothing saved. Writes that PyTorch itself does not "
    "notice, through `.data` or by a fused optimizer, are not reported.",
    check=check,
    needs=("order", "overwrites"),
)
