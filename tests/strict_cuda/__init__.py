"""CPU tensors that claim to be on CUDA, and are held to its rules: see CONTRIBUTING.md."""

from .device import strict_device
from .report import Fault

__all__ = ["Fault", "strict_device"]
