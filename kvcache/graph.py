"""Replay a whole decode step, model included, as one CUDA graph."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from slotwise.kvcache.cache import MAX_TOKENS_PER_ROW, PagedKvCache
from slotwise.kvcache.checks import whole_number
from slotwise.kvcache.step import Step

Result = TypeVar("Result")

_SHORTEST_BUCKET = 256


class CudaRecorder:
    """Captures graphs that share their scratch memory, since they never run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        """Run `work` once, so that it compiles and plans; then capture it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            caller = torch.cuda.current_stream()
            self._stream.wait_stream(caller)
            try:
                with torch.cuda.stream(self._stream):
                    work()
            finally:
                caller.wait_stream(self._stream)
            # Other threads may use the GPU meanwhile, as one that streams weights does.
            try:
                with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                    work()
            except BaseException:
                # torch refuses a pool whose last graph has died, as this one may be.
                self._memory = torch.cuda.graph_pool_handle()
                raise
        return graph.replay


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class _Capture(NamedTuple):
    replay: Callable[[], None]
    step: Step
    result: Any


class DecodeGraph(Generic[Result]):
    """Runs `run_step(step)` for the rows of `cache.set_decoding`, with no wait for the device.

    On CUDA it is captured once for each power of two of rows and of length, and the rows are padded
    to match. So `run_step` must keep its state in tensors that outlive it, and must leave a row's
    state alone where `step.active` is False. Before a capture it runs with every row idle.

    On a CPU, with torch kernels or with `capture=False`, it runs eagerly. Either way a row with no
    room, in the pool or below `max_seq_len`, stalls.
    """

    def __init__(
        self,
        cache: PagedKvCache,
        run_step: Callable[[Step], Result],
        capture: bool = True,
        tokens_per_row: int = 1,
    ) -> None:
        self._cache, self._run_step = cache, run_step
        self._fan = whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)
        capture = capture and cache.kernels == "triton"  # the twins read back
        self._recorder = recorder_for(cache.device) if capture else None
        self._captures: dict[tuple[int, int], _Capture] = {}

    @property
    def captures(self) -> bool:
        """Whether steps are captured, and not run eagerly."""
        return self._recorder is not None

    def replay(self) -> Result:
        """Run one step, and return what `run_step` returned. The next replay overwrites that."""
        cache, fan = self._cache, self._fan
        rows = cache._count_decode_rows()
        if self._recorder:
            rows = min(_power_of_two(rows), cache.max_slots)
        lengths = cache._ledger.reserve(cache._rows.slots_cpu[:rows], fan, stall=True)
        if not self._recorder:
            return self._run_step(cache._launch_decode(rows, fan, lengths))

        ceiling = min(
            max(_power_of_two(int(lengths.max())), _SHORTEST_BUCKET), cache._table.longest
        )
        if (rows, ceiling) not in self._captures:
            self._captures[rows, ceiling] = self._capture(self._recorder, lengths, ceiling)
            # A look-up in the warm-up would have wiped the charge, and capturing waited anyway.
            cache._ledger.catch_up()
            lengths = cache._ledger.reserve(cache._rows.slots_cpu[:rows], fan, stall=True)
        capture = self._captures[rows, ceiling]
        cache._pool.attention.before_replay(capture.step._batch, lengths.repeat(fan))
        capture.replay()
        cache._epoch += 1
        return capture.result

    def _capture(self, recorder: CudaRecorder, lengths: np.ndarray, ceiling: int) -> _Capture:
        cache, runs = self._cache, []

        def work() -> None:
            step = cache._launch_decode(len(lengths), self._fan, lengths, ceiling, supervised=True)
            runs.append((step, self._run_step(step)))

        slots = cache._rows.slots
        live_slots = slots.clone()
        slots.fill_(-1)
        try:
            return _Capture(recorder.record(work), *runs[-1])
        finally:
            slots.copy_(live_slots)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
