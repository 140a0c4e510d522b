"""What the drop-in wrappers share: deciding whether to plan on the device, and setting that up.

`plan` takes arrays, which change at every step, and options, which seldom do. FlashInfer's own
`plan` runs once for a set of options: it checks them, builds its module and fills the fields that
`run` reads. From then on, one launch writes the schedule. Whatever we do not support goes to
FlashInfer's `plan` unchanged.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from slotwise.kvcache import transfer
from slotwise.kvcache.attention.backend import count_multiprocessors
from slotwise.kvcache.attention.batch import FirstLayer
from slotwise.kvcache.attention.plan_layout import is_checked
from slotwise.kvcache.attention.spec import PlanParams

Options = dict[str, Any]
Arrays = Sequence[Any]  # any `qo_indptr`, then the pages' indptr, indices and lengths

HALF_DTYPES = (torch.float16, torch.bfloat16)


def defaults_of(plan: Callable[..., None]) -> Options:
    """Each argument but `self`, in order, with its default."""
    _, *parameters = inspect.signature(plan).parameters.values()
    return {each.name: each.default for each in parameters}


class DevicePlanMixin(ABC):
    """It comes before one of FlashInfer's wrappers in a class's bases."""

    _DEFAULTS: ClassVar[Options]  # every argument of `plan`, with its default
    _POSITIONAL: ClassVar[Sequence[str]]  # the arguments that may be positional, in order
    _ARRAYS: ClassVar[Sequence[str]]  # the arguments that change at every step
    _BUFFERS: ClassVar[Sequence[str]]  # the fields in which FlashInfer keeps those arrays
    _SUPPORTED: ClassVar[set[str]]  # Any other option must have its default.
    _IGNORED: ClassVar[set[str]] = set()  # Only other kernels read these arguments.

    # FlashInfer's fields.
    device: torch.device
    _backend: str
    _use_cuda_graph: bool
    _plan_info: Any
    _float_workspace_buffer: torch.Tensor
    _int_workspace_buffer: torch.Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_custom = getattr(self, "_jit_module", None) or getattr(self, "_batch_invariant", None)
        self._user_backend = getattr(self, "_requested_backend", self._backend)
        self._may_plan = self._user_backend in ("auto", "fa2") and not is_custom and is_checked()
        self._options: Options | None = None  # The wrapper is set up for these.
        self._replaced_fields: Options = {}
        self._own_plan_info: list[int] = []

    @property
    def planned_on_device(self) -> bool:
        """False if the latest plan went to FlashInfer's host planner."""
        return getattr(self, "_plan_info", None) is self._own_plan_info

    def _plan(self, upstream: Callable[..., None], args: tuple, kwargs: Options) -> None:
        by_position = dict(zip(self._POSITIONAL, args, strict=False))
        if len(by_position) < len(args) or not by_position.keys().isdisjoint(kwargs):
            return upstream(*args, **kwargs)  # This raises the TypeError.
        options = self._DEFAULTS | by_position | kwargs
        arrays = self._pop_arrays(options)
        for name in self._IGNORED:
            options.pop(name, None)
        has_tensor = any(isinstance(value, torch.Tensor) for value in options.values())
        is_set_up = not has_tensor and options == self._options

        if not (is_set_up and self._accepts_arrays(arrays) and self._can_replace_plan()):
            layer = None if has_tensor else self._supported_layer(options)
            on_device = layer is not None and self._accepts_arrays(arrays)
            # A graph must find the same kernel and layout, whoever plans before its replay.
            layer = layer if on_device or self._use_cuda_graph else None
            if layer and not self._use_cuda_graph:
                self._await_last_upload()
                args, kwargs = (), self._dummy_arguments(options, layer)
            self._set_up(lambda: upstream(*args, **kwargs), options, layer)
            if not (on_device and self._can_replace_plan()):
                return None
        self._store_arrays(arrays)
        return self._plan_on_device()

    def _set_up(
        self, upstream: Callable[[], None], options: Options, layer: PlanParams | None
    ) -> None:
        """Run FlashInfer's `plan`: for our kernel if there is a `layer`, or else for its own."""
        fields = vars(self)
        before = fields.copy()
        try:
            if not self._use_cuda_graph:  # A graph has fixed its kernel.
                fields.update(self._replaced_fields)
            ours = self._kernel_fields(layer) if layer else {}
            self._replaced_fields = {name: fields[name] for name in ours if name in fields}
            fields.update({name: ours[name] for name in self._replaced_fields})
            upstream()
            if layer:
                self._layer, self._num_sms = layer, count_multiprocessors(self.device)
                self._record_plan(options)
            self._options = options if layer else None
        except BaseException:  # A plan that is refused leaves the last one's set-up in force.
            fields.clear()
            fields.update(before)
            raise

    def _supported_layer(self, options: Options) -> PlanParams | None:
        """The layer that the options describe, or None if we cannot plan for it."""
        if not self._may_plan or not options.keys() <= self._DEFAULTS.keys():
            return None
        if any(options[name] != self._DEFAULTS[name] for name in options.keys() - self._SUPPORTED):
            return None
        try:
            return self._layer_of(options)
        except (TypeError, ValueError, AttributeError):  # FlashInfer will say what is wrong.
            return None

    def _accepts_arrays(self, arrays: Arrays) -> bool:
        """Whether they are on the device, and as FlashInfer's kernels take them."""
        if not all(map(self._is_device_array, arrays)):
            return False
        *indptrs, indices, lengths = arrays
        if not len(lengths) or any(len(indptr) != len(lengths) + 1 for indptr in indptrs):
            return False
        if not self._use_cuda_graph:
            return True
        *buffers, indices_buffer, lengths_buffer = self._buffers()
        return (
            all(self._is_device_array(each) and each.is_contiguous() for each in self._buffers())
            and all(len(buffer) == len(lengths) + 1 for buffer in buffers)
            and len(lengths_buffer) == len(lengths)
            and len(indices_buffer) >= len(indices)
        )

    def _is_device_array(self, array: Any) -> bool:
        is_there = isinstance(array, torch.Tensor) and array.device == self.device
        return is_there and array.dtype == torch.int32 and array.ndim == 1

    def _buffers(self) -> list[torch.Tensor]:
        return [getattr(self, name) for name in self._BUFFERS]

    def _store_arrays(self, arrays: Arrays) -> None:
        """Like FlashInfer, copy them into its fixed buffers in graph mode, or else keep them."""
        for name, array in zip(self._BUFFERS, arrays, strict=True):
            if not self._use_cuda_graph:
                setattr(self, name, array.contiguous())
            elif (buffer := getattr(self, name)) is not array:
                buffer[: len(array)].copy_(array)

    def _await_last_upload(self) -> None:
        """A dummy plan skips the sync on which FlashInfer relies to reuse its pinned buffer."""
        if getattr(self, "_plan_info", None) is not None and not self.planned_on_device:
            torch.cuda.current_stream(self.device).synchronize()

    def _pop_arrays(self, options: Options) -> Arrays:
        return [options.pop(name) for name in self._ARRAYS]

    @abstractmethod
    def _layer_of(self, options: Options) -> PlanParams | None:
        """The layer that the options describe, or None if its shape or dtypes are not ours."""

    @abstractmethod
    def _kernel_fields(self, layer: PlanParams) -> Options:
        """The fields that make FlashInfer's `plan` choose the kernel that we plan for."""

    @abstractmethod
    def _dummy_arguments(self, options: Options, layer: PlanParams) -> Options:
        """The arguments for one short request. They are on the host, so `plan` does not sync."""

    @abstractmethod
    def _record_plan(self, options: Options) -> None:
        """Record what later plans need from the plan that FlashInfer has just made."""

    @abstractmethod
    def _can_replace_plan(self) -> bool:
        """Whether a plan on the device can serve in the place of FlashInfer's last one."""

    @abstractmethod
    def _plan_on_device(self) -> None:
        """Plan for the stored arrays, with launches only."""


class RaggedDevicePlanMixin(DevicePlanMixin):
    """For plans that take a `qo_indptr`, whose total only the device knows.

    The schedule leaves out requests that end past the last row of Q. In graph mode, `plan` writes
    it for Q of the wrapper's capacity, which is `max_total_num_rows` or else the first plan's
    total. For any other Q, the first layer writes it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._capacity = 0  # In graph mode, Q has at most this many rows.
        # These are the sizes of Q that graphs captured under FlashInfer's own plan.
        self._captured_unbounded: set[int] = set()

    def _can_replace_plan(self) -> bool:
        return self._captured_unbounded <= {self._capacity}

    def _plan_on_device(self) -> None:
        self._first_layer, self._written_for = FirstLayer(self.device), -1
        self._plan_info = self._own_plan_info
        if self._use_cuda_graph:
            self._write(self._capacity)
            self._written_for = self._capacity

    def _before_run(self, q: torch.Tensor, pool: torch.Tensor) -> None:
        if not self.planned_on_device:
            # Such a graph holds no launch that would bound a later schedule to its Q.
            if self._use_cuda_graph and transfer.capturing(self.device):
                self._captured_unbounded.add(len(q))
        elif len(q) != self._written_for and self._first_layer.is_first(len(q), pool):
            self._written_for = -1
            self._write(len(q))

    @abstractmethod
    def _write(self, num_tokens: int) -> None:
        """Write the schedule for a Q with this many rows."""
