"""Dropout that is switched on, as it is in a model fresh from training or from PEFT."""

import warnings

import torch


def has_active_dropout(model: torch.nn.Module) -> bool:
    return any(module.training and _drops(module) for module in model.modules())


class DropoutWarning:
    """Warns once. The mode is the user's to change: they may be training between calls."""

    def __init__(self) -> None:
        self._given = False

    def check(self, model: torch.nn.Module) -> None:
        if not self._given and has_active_dropout(model):
            self._given = True
            message = "the model is in training mode, and dropout makes its tokens random"
            warnings.warn(f"{message}: call model.eval()", stacklevel=3)


def _drops(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    # Many layers keep only a rate, and call the function.
    rates = (rate for name, rate in vars(module).items() if "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
