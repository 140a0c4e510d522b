"""The engines' plug-in interfaces change with each release, so we name the ones we have run."""

import functools
import warnings
from importlib import metadata

TESTED = {"sglang": ("1.0.1",), "vllm": ("0.35.0", "0.36.0")}  # The rigs install the last.


@functools.cache
def warn_if_untested(engine: str) -> None:
    installed = metadata.version(engine).partition("+")[0]
    if installed not in TESTED[engine]:
        tested = " and ".join(TESTED[engine])
        warnings.warn(
            f"slotwise is tested with {engine} {tested}, and this is {installed}", stacklevel=2
        )
