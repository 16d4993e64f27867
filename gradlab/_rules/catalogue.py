"""Every rule, in the order that the docs list them. Their names are permanent."""

from importlib import import_module

from gradlab._rules import Finding, Rule

_MODULES = (
    "graph_freed",
    "inplace_modified",
    "graph_cut",
    "not_optimized",
    "no_gradient",
    "double_optimized",
    "stale_gradient",
    "gradient_discarded",
    "non_finite",
    "loss_broadcast",
    "wrong_loss_input",
    "wrong_mode",
    "missing_detach",
    "loss_unused",
    "wrong_backward",
    "batch_mixing",
    "label_leak",
    "padding_leak",
    "input_ignored",
    "wrong_target",
    "eval_mismatch",
    "weights_not_loaded",
    "frozen_changes",
    "zero_gradient",
    "clip_ineffective",
    "graph_retained",
    "rank_desync",
    "ddp_unused_parameter",
    "accumulation_scale",
    "gather_scale",
    "scaler_misuse",
    "update_underflow",
    "resume_state_lost",
    "lr_schedule",
    "duplicate_data",
    "vanishing_gradient",
    "exploding_gradient",
    "symmetric_init",
    "loss_conflict",
    "loss_dominated",
    "loss_spike",
    "not_learning",
)
_STAGES = {
    "data": "wrong-target duplicate-data",
    "model": "batch-mixing label-leak padding-leak input-ignored symmetric-init wrong-mode"
    " vanishing-gradient",
    "loss": "loss-broadcast wrong-loss-input loss-unused loss-conflict loss-dominated",
    "optimizer": "not-optimized double-optimized lr-schedule update-underflow frozen-changes",
    "evaluation": "eval-mismatch",
    "checkpoint": "weights-not-loaded resume-state-lost",
}
_RULES = (import_module(f"gradlab._rules.{module}").RULE for module in _MODULES)
RULES: dict[str, Rule] = {rule.name: rule for rule in _RULES}


def stage_of(finding: Finding) -> str:
    """The part of the run that it is about."""
    stages = (stage for stage, names in _STAGES.items() if finding.rule in names.split())
    return finding.stage or next(stages, "gradients")
