from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._trace.events import Resume
from gradlab._trace.model import Optimizer

# These read the rate from the optimizer, so its restored state is all that they need.
_POSITION_FREE = ("ExponentialLR", "ReduceLROnPlateau")


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    results = [_judge(run, resume) for resume in run.events(Resume)]
    yield from (result for result in results if isinstance(result, NotChecked))
    yield from run.one_per_line(result for result in results if isinstance(result, Finding))


def _judge(run: DescribedRun, resume: Resume) -> Finding | NotChecked | None:
    if resume.optimizer is None:
        return None
    optimizer = run.record.optimizers[resume.optimizer]
    name = f"`{optimizer.name}`"
    if resume.state_restored_at is not None and not resume.had_state:
        return _rebuilt(run, resume, optimizer)
    if resume.state_restored_at is not None:
        if resume.scheduler in (None, *_POSITION_FREE) or resume.schedule_position > 0:
            return None
        return Finding(
            message=f"the weights and {name} are restored, but its schedule starts over",
            help="save `scheduler.state_dict()` with them, and load it here",
            site=resume.state_restored_at,
            label="restores the optimizer only",
            related=related((resume.scheduler_site, f"this `{resume.scheduler}` is still at 0")),
            params=resume.params,
            evidence=(f"the scheduler was at position 0 in step {resume.step}",),
            step=resume.step,
        )
    trainable = {p for p in optimizer.params if run.record.params[p].trainable}
    is_fine_tuning = not trainable <= set(resume.params)  # it has new ones, such as a fresh head
    lost_state = resume.keeps_state and not resume.had_state
    if not lost_state or is_fine_tuning or _changes_algorithm(run, resume, optimizer):
        return None
    saved = [place for place, n in resume.saved_state.items() if n in (None, len(optimizer.params))]
    if not saved and resume.schedule_position <= 0:
        reason = "weights were loaded with no optimizer state beside them, as for fine-tuning"
        return NotChecked(RULE.name, reason)
    return Finding(
        message=f"the weights are restored, but {name} starts from nothing",
        help=f"also call `{optimizer.name}.load_state_dict(...)`, or use `accelerator.load_state`",
        site=resume.site,
        label="restores the weights only",
        related=related((optimizer.created, "has no moments at its first step")),
        params=resume.params,
        evidence=(
            f"its state was saved with them, in `{saved[0]}`"
            if saved
            else f"its scheduler resumes at position {resume.schedule_position}",
        ),
        step=resume.step,
    )


def _changes_algorithm(run: DescribedRun, resume: Resume, optimizer: Optimizer) -> bool:
    """Whether another kind of optimizer trained these weights, so its state would not fit."""
    earlier = (s for p in resume.params for s in run.updates_of.get(p, ()) if s.id < resume.id)
    kinds = {run.record.optimizers[s.optimizer].type for s in earlier if s.optimizer is not None}
    return bool(kinds) and optimizer.type not in kinds


def _rebuilt(run: DescribedRun, resume: Resume, optimizer: Optimizer) -> Finding | None:
    """The finding, if an equal one replaced the restored optimizer. Other resets are meant."""
    replaces = any(
        other.created_at < optimizer.created_at
        and other.type == optimizer.type
        and set(other.params) == set(optimizer.params)
        and key not in run.updates_by
        for key, other in run.record.optimizers.items()
    )
    if not (replaces and resume.keeps_state):
        return None
    return Finding(
        message=f"`{optimizer.name}` replaces the restored optimizer, and starts from nothing",
        help="load the state after the last optimizer is built; to change a setting, keep the"
        " optimizer and write to its `param_groups`",
        site=resume.site if optimizer.created is None else optimizer.created,
        label="has no moments at its first step",
        related=related((resume.state_restored_at, "restores an optimizer that never steps")),
        params=resume.params,
        evidence=(f"its state was empty in step {resume.step}",),
        step=resume.step,
    )


RULE = Rule(
    name="resume-state-lost",
    summary="weights were restored, while optimizer or scheduler state was not",
    severity="warning",
    cause="""\
A run's state is more than its weights. Adam's moments and SGD's momentum shape every update, and \
the scheduler knows how far the run has come. Resume without them and the first steps are \
full-size kicks in noisy directions, or the warm-up and decay begin again.""",
    wrong_fixes=("Waiting for the loss spike to pass. The run no longer matches an unbroken one.",),
    quiet_on="Fine-tuning: weights saved without optimizer state, or trained together with new "
    "parameters; and a change of algorithm. Files are seen through `torch.load`, "
    "`safetensors.torch.load_file` and `torch.distributed.checkpoint`.",
    check=check,
    needs=("order", "resumes"),
)
