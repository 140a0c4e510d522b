"""Which of torch's calls make the host wait for a CUDA device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .memory import device_index

# Their result, or its shape, depends on values.
_READ_BACKS = {
    "__bool__", "__contains__", "__float__", "__format__", "__index__", "__int__", "__repr__",
    "allclose", "argwhere", "bincount", "equal", "is_nonzero", "item", "masked_select", "nonzero",
    "tolist", "unique", "unique_consecutive",
}  # fmt: skip


def reads_back(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    given = len(args) + len(kwargs)
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[:2][-1])
        return isinstance(repeats, Tensor) and kwargs.get("output_size") is None
    if name in ("__getitem__", "__setitem__"):
        return any(map(_is_mask, index_arrays(args[1]))) and not _is_masked_fill(*args[1:])
    return name in _READ_BACKS or (name in ("where", "one_hot") and given == 1)


def uploads(target: Tensor, index: Any, *value: Any) -> bool:
    """Whether indexing a device's tensor, to get or to set a value, copies from the host."""
    arrays = index_arrays(index)
    if any(map(_is_on_host, arrays)):
        return True
    if not value or not _is_on_host(value[0]) or _is_masked_fill(index, *value):
        return False
    return bool(arrays) or np.ndim(value[0]) > 0 or target[index].ndim == 0


def index_arrays(index: Any) -> list[Any]:
    parts = index if isinstance(index, tuple) else (index,)
    return [
        part
        for part in parts
        if isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) or _is_mask(part)
    ]


def _is_on_host(value: Any) -> bool:
    return not isinstance(value, Tensor) or device_index(value) is None


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and not _is_on_host(index)


def _is_masked_fill(index: Any, *value: Any) -> bool:
    masks = [_is_mask(array) for array in index_arrays(index)]
    return masks == [True] and bool(value) and _is_on_host(value[0]) and not np.ndim(value[0])


class ScalarReads(TorchDispatchMode):
    """Notices a device's tensor that torch takes as a number: a size, a bound or an index."""

    found = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in (torch.ops.aten.item, torch.ops.aten._local_scalar_dense):
            self.found |= not _is_on_host(args[0])
        return op(*args, **kwargs or {})
