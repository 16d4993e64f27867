import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradlab._analysis.graph import params_among
from gradlab._rules.finding import Finding, NotChecked
from gradlab._rules.rule import Rule
from gradlab._rules.run import HALF_PRECISION, Run, related
from gradlab._trace.events import Read, Step
from gradlab._trace.model import Optimizer, OptimizerId, ParamId, SiteId
from gradlab._wording import counted

_ENOUGH_PASSES = 3
_ENOUGH_STEPS = 5
_SMALL = 16  # a plain tensor this small is a coefficient; a larger one is taken for data


def check(run: Run) -> Iterator[Finding | NotChecked]:
    record = run.record
    if not record.optimizers and not run.updates:
        yield _rebound(run) or NotChecked(RULE.name, "no optimizer or hand-written update was seen")
        return
    taken = {param for read in run.events(Read) if read.whole for param in read.params}
    taken |= params_among(record, (node for b in run.backwards for node in b.targets))
    suspects = run.passes.keys() - run.stepped - run.written
    unchanged = {param for param in suspects if len(run.passes[param]) >= _ENOUGH_PASSES}
    unsure = [param for param in suspects - unchanged - taken if not record.params[param].transient]
    if unsure and record.steps < _ENOUGH_PASSES:
        reason = f"nothing has updated {run.names(unsure)}, but after too few backward passes"
        yield NotChecked(RULE.name, reason)
    for finding in _never_copied_back(run, unchanged - run.owners.keys()):
        unchanged.difference_update(finding.params)
        yield finding
    idle: dict[OptimizerId, list[ParamId]] = defaultdict(list)
    loose = defaultdict(list)
    for param in sorted(unchanged - taken):
        if param in run.owners:
            idle[run.owners[param]].append(param)
        elif _is_weight(run, param) and _during_training(run, param):
            optimizer = _nearest_optimizer(run, param)
            site = _line_to_change(run, param, optimizer)
            loose[run.line(site), run.in_eval([param])].append((param, site, optimizer))
    for key, params in idle.items():
        yield _never_steps(run, record.optimizers[key], params)
    for group in loose.values():
        _, site, optimizer = group[0]
        yield _left_out(run, [param for param, *_ in group], site, optimizer)
    yield from _never_moves(run)
    yield from _made_in_forward(run, run.passes.keys() - run.owners.keys() - run.written - taken)


def _during_training(run: Run, param: ParamId) -> bool:
    """Gradients that come only before or after the steps are an experiment of their own."""
    passes = run.passes[param]
    step = run.next_update(passes[0].id)
    applied = any(run.ledger.applied_by[backward.id] for backward in passes)
    return not run.updates or applied or (step is not None and step.id < passes[-1].id)


def _never_copied_back(run: Run, unchanged: set[ParamId]) -> Iterator[Finding]:
    """An optimizer moves master weights that no forward pass uses, and their twins stay put."""
    record = run.record

    def size(params: Iterable[ParamId]) -> int:
        return sum(math.prod(record.params[param].shape) for param in params)

    for key, optimizer in record.optimizers.items() if unchanged else ():
        masters = [p for p in optimizer.params if p in run.history and p not in run.passes]
        steps = [s for s in run.updates if s.optimizer == key and set(s.moved) & set(masters)]
        if len(steps) < _ENOUGH_STEPS or run.first_use(masters):
            continue
        shapes = {record.params[param].shape for param in masters}
        # The masters may also be one flat tensor.
        twins = sorted(
            p for p in unchanged if record.params[p].shape in shapes or len(masters) == 1
        )
        if size(twins) != size(masters):
            continue
        names = run.names(twins)
        widened = record.params[twins[0]].dtype != record.params[masters[0]].dtype
        # A worker's copy in the same precision may be refreshed only now and again.
        seen = steps[-1].step + 1
        lasting = not record.stopped_early and 3 * seen >= 2 * record.steps
        yield Finding(
            rule=RULE.name,
            severity="warning" if widened or lasting else "note",
            message=f"`{optimizer.name}` updates copies of {names}, which are never copied back",
            help="after each step, under `torch.no_grad()`: `weight.copy_(master)` for every pair",
            site=steps[0].site,
            label=f"moves only {run.names(masters)}",
            related=related((run.passes[twins[0]][0].site, "still runs on the first weights")),
            params=tuple(twins),
            evidence=(f"{run.counted(twins)} never changed in {counted(seen, 'step')}",),
            step=steps[0].step,
        )


def _made_in_forward(run: Run, candidates: set[ParamId]) -> Iterator[Finding]:
    """Layers that each forward pass builds anew, so that none lives to be updated."""
    record = run.record
    rewrapped = {
        node.param for node in record.nodes.values() if node.kind == "leaf" and node.inputs
    }
    by_line = defaultdict(list)
    for param in sorted(candidates - run.stepped - rewrapped):
        info = record.params[param]
        in_forward = any(record.sites[s].function == "forward" for s in record.stack(info.created))
        if in_forward and not info.plain and len(run.passes[param]) == 1:
            by_line[run.line(info.created)].append(param)
    for params in by_line.values():
        steps = {run.passes[param][0].step for param in params}
        if len(steps) >= _ENOUGH_PASSES:
            yield Finding(
                rule=RULE.name,
                message="new parameters are made in every forward pass, and never updated",
                help="build the layer once, in `__init__`, before the optimizer",
                site=record.params[params[0]].created,
                label="starts afresh at each call",
                params=tuple(p for p in params if run.passes[p][0].step == min(steps)),
                evidence=(f"a new set got gradients in each of {len(steps)} traced steps",),
                step=min(steps),
            )


def _rebound(run: Run) -> Finding | None:
    """`w = w - lr * w.grad` computes the new weights, and leaves the parameter as it was."""
    nodes = run.record.nodes
    sources = (n.inputs for n in nodes.values() if n.kind == "cut" and n.call == "sub")
    subtracted = params_among(run.record, (key for inputs in sources for key in inputs))
    reads = [r for r in run.events(Read) if r.whole and subtracted.intersection(r.params)]
    params = sorted(subtracted.intersection(reads[0].params) - run.written) if reads else []
    if len(reads) < _ENOUGH_PASSES or not params:
        return None
    return Finding(
        rule=RULE.name,
        message=f"the hand-written update never changes {run.names(params)}",
        help="update in place, under `torch.no_grad()`: `w -= lr * w.grad`",
        site=reads[0].site,
        label="makes a new tensor, and leaves the parameter as it was",
        related=related((run.backwards[0].site, "computes gradients that nothing applies")),
        params=tuple(params),
        evidence=(f"no weight changed in {run.kept(len(run.backwards), 'backward pass')}",),
    )


def _is_weight(run: Run, param: ParamId) -> bool:
    info = run.record.params[param]
    if not info.plain or info.module is not None or math.prod(info.shape) <= _SMALL:
        return True
    # Where the weights are plain tensors, one with no batch axis of its own is a weight too.
    others = [run.record.params[p] for p in run.stepped]
    return bool(others) and all(other.plain for other in others)


def _nearest_optimizer(run: Run, param: ParamId) -> Optimizer | None:
    """The one that steps right after the parameter gets its gradient."""
    first = run.passes[param][0].id
    keys = [step.optimizer for step in run.updates if step.id > first] or [*run.record.optimizers]
    return None if not keys or keys[0] is None else run.record.optimizers[keys[0]]


def _unregistered(run: Run, param: ParamId, optimizer: Optimizer | None) -> bool:
    """Whether a model's constructor made it, and the model's `parameters()` still misses it."""
    record = run.record
    info = record.params[param]
    if info.plain:
        return info.module is not None
    stack = record.stack(info.created)
    builders = {record.sites[s].caller for s in stack if record.sites[s].function == "__init__"}
    root = record.lineage(info.module)[:1]
    return any(
        builders.intersection(record.stack(other.created))
        and record.lineage(other.module)[:1] not in ((), root)
        and info.name.startswith(record.modules[record.lineage(other.module)[0]].name + ".")
        for other in (record.params[p] for p in (optimizer.params if optimizer else ()))
    )


def _line_to_change(run: Run, param: ParamId, optimizer: Optimizer | None) -> SiteId | None:
    if optimizer is None or optimizer.created is None or _unregistered(run, param, optimizer):
        return run.record.params[param].created
    return optimizer.created


def _left_out(
    run: Run, params: list[ParamId], site: SiteId | None, optimizer: Optimizer | None
) -> Finding:
    record = run.record
    first = record.params[params[0]]
    names, backward = run.names(params), run.passes[params[0]][0]
    evidence = [
        f"{run.loss(backward)} reached {run.counted(params)} in"
        f" {run.kept(len(run.passes[params[0]]), 'backward pass')}, and it never changed"
    ]
    replaced = []
    made = run.apart(first.created, site)
    if optimizer is not None and first.created_at >= optimizer.created_at > 0:
        endings = {record.params[p].name.rpartition(".")[2] for p in params}
        replaced = [
            p
            for p in optimizer.params
            if p in run.starved and record.params[p].name.rpartition(".")[2] in endings
        ]
        label = f"built before the {names} that is in use"
        cure = "build the optimizer after the model has its final parameters"
        if replaced:
            made = run.apart(first.created, record.params[replaced[0]].created)
            evidence.append(f"`{optimizer.name}` still holds the earlier {run.names(replaced)}")
    elif optimizer is not None and _holds_an_earlier_copy(run, optimizer, params):
        replaced = [*optimizer.params]
        label = f"trains a {names} that is newer than `{optimizer.name}`"
        cure = f"build `{optimizer.name}` again, from the model that is in use"
        evidence.append(f"`{optimizer.name}` holds only unused parameters of the same shapes")
    elif _unregistered(run, params[0], optimizer):
        label = "not registered, so `parameters()` misses it"
        cure = (
            "wrap the tensor in `nn.Parameter`"
            if first.plain
            else "keep it in an `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`"
        )
    else:
        label = f"leaves out {names}" if optimizer else "never updated"
        cure = "add it to an optimizer; if it should stay as it is, call `requires_grad_(False)`"
    if site is None and not replaced:  # the optimizer and the model are older than the watch
        label = f"gives {names} a gradient"
    return Finding(
        rule=RULE.name,
        severity="note" if run.in_eval(params) and not replaced else "warning",
        message=f"gradients reach {names}, which no optimizer holds",
        help=cure,
        site=backward.site if site is None else site,
        label=label,
        related=related((made if made != site else None, "made here")),
        params=(*params, *replaced),
        evidence=tuple(evidence),
        step=backward.step,
    )


def _holds_an_earlier_copy(run: Run, optimizer: Optimizer, params: list[ParamId]) -> bool:
    """As in a notebook, after the model's cell has run again and the optimizer's has not."""
    old, new = ([run.record.params[p].shape for p in each] for each in (optimizer.params, params))
    unused = run.starved.issuperset(optimizer.params) and not run.first_use([*optimizer.params])
    return optimizer.created is None and unused and sorted(old) == sorted(new)


def _never_steps(run: Run, optimizer: Optimizer, params: list[ParamId]) -> Finding | NotChecked:
    cleared = {d.clear.id for d in run.ledger.discards if params[0] in d.params}
    overflowed = not all(stats.finite for _, stats in run.history.get(params[0], ()))
    if overflowed or (run.record.stopped_early and len(cleared) < 2):
        return NotChecked(RULE.name, f"`{optimizer.name}` had not stepped when the run ended")
    backward = run.passes[params[0]][0]
    who, site = f"`{optimizer.name}`", optimizer.created
    cure = f"call `{optimizer.name}.step()` after backward"
    if any(s.skipped == "overflow" and params[0] in s.params for s in run.events(Step)):
        cure = "every step is skipped as an overflow: find what makes the gradients so large"
    elif optimizer.engine is not None:
        who, site = "its DeepSpeed engine", optimizer.engine
        cure = (
            "step that engine. An accelerator steps only its first one, and its optimizers' `step`"
            " does nothing: put the models in one module, or give each its own accelerator and loss"
        )
    return Finding(
        rule=RULE.name,
        message=f"gradients reach {run.names(params)}, but {who} never steps",
        help=cure,
        site=backward.site if site is None else site,
        label="`step()` is never called on it",
        related=related((backward.site, "computes gradients that nothing applies")),
        params=tuple(params),
        evidence=(f"{run.kept(len(run.passes[params[0]]), 'backward pass')}, and no step",),
    )


def _never_moves(run: Run) -> Iterator[Finding]:
    for key, optimizer in run.record.optimizers.items():
        steps = [step for step in run.updates if step.optimizer == key and step.measured]
        if len(steps) < _ENOUGH_STEPS or any(step.moved for step in steps):
            continue
        applied = {a.param for a in run.ledger.applications if a.step.optimizer == key and a.finite}
        applied = {p for p in applied if run.record.params[p].dtype not in HALF_PRECISION}
        params = sorted(p for p in applied if any(not s.zero for _, s in run.history.get(p, ())))
        if params:
            yield Finding(
                rule=RULE.name,
                message=f"`{optimizer.name}` steps, but never changes {run.names(params)}",
                help="check the learning rate, and any scheduler that sets it",
                site=steps[0].site if optimizer.created is None else optimizer.created,
                label="moves nothing",
                params=tuple(params),
                evidence=(f"no weight changed in {counted(len(steps), 'step')} with gradients",),
            )


RULE = Rule(
    name="not-optimized",
    summary="a parameter gets gradients, and nothing ever updates it",
    severity="warning",
    cause="""\
An optimizer updates the tensors that it was given when it was built, and no others. It misses \
layers kept in a plain list or dict, a module left out of its arguments, and anything that was \
created or replaced afterwards: a new head, a resized embedding, a model loaded again. Given \
master copies of the weights, it updates those, and your code has to copy them back.

The rest of the model learns around the stuck part, so the loss still falls.""",
    wrong_fixes=(
        "Raising the learning rate. The optimizer does not know that the parameter exists.",
        "`requires_grad = True`. It already is: the gradient arrives, and is never applied.",
    ),
    quiet_on="Hand-written updates, targets that are copied or averaged into, inputs that require "
    "grad, and models that get gradients only before or after the training. A module in eval mode "
    "is only a note.",
    check=check,
    consequence_of=("scaler-misuse",),
)
