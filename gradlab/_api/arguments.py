"""Checks the `losses` and `modules` arguments that the public functions share."""

from collections.abc import Mapping

from torch import Tensor, nn


def named_losses(losses: object) -> dict[str, Tensor]:
    if isinstance(losses, Tensor):
        return {"loss": losses}
    if not isinstance(losses, Mapping):
        raise TypeError(
            'losses must be a tensor or a dict such as {"recon": recon, "kl": kl},'
            f" not {type(losses).__name__}"
        )
    if not losses:
        raise ValueError('losses is empty: pass a dict such as {"recon": recon, "kl": kl}')
    for name, loss in losses.items():
        _check_name("losses", name)
        if not isinstance(loss, Tensor):
            raise TypeError(
                f"losses[{name!r}] must be a tensor, not {type(loss).__name__}:"
                " pass the loss itself, without .item() or float()"
            )
    return dict(losses)


def named_modules(modules: object) -> dict[str, nn.Module]:
    if modules is None:
        return {}
    if isinstance(modules, nn.Module):
        return {"model": modules}
    if not isinstance(modules, Mapping):
        raise TypeError(
            'modules must be a module or a dict such as {"vae": vae},'
            f" not {type(modules).__name__}"
        )
    for name, module in modules.items():
        _check_name("modules", name)
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"modules[{name!r}] must be a torch.nn.Module, not {type(module).__name__}"
            )
    return dict(modules)


def parameter_names(modules: dict[str, nn.Module]) -> dict[Tensor, str]:
    """A shared parameter keeps its first name."""
    names: dict[Tensor, str] = {}
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix=prefix):
            names.setdefault(parameter, name)
    return names


def _check_name(argument: str, name: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"the keys of {argument} must be non-empty strings, not {name!r}")
