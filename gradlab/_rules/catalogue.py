"""Every rule, in the order that the docs list them. Their names are permanent."""

from importlib import import_module

from gradlab._rules import Rule

_MODULES = (
    "graph_freed",
    "inplace_modified",
    "graph_cut",
    "no_gradient",
    "not_optimized",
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
_RULES = (import_module(f"gradlab._rules.{module}").RULE for module in _MODULES)
RULES: dict[str, Rule] = {rule.name: rule for rule in _RULES}
