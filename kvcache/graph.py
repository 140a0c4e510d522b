"""Replay a whole decode step, model included, as one CUDA graph."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from slotwise.kernels.launch import power_of_two
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache.cache import PagedKvCache
from slotwise.kvcache.capture import CudaRecorder, first_cause, recorder_for
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.kvcache.step import Step

Result = TypeVar("Result")

_SHORTEST_BUCKET = 256  # tokens


class _Capture(NamedTuple):
    replay: Callable[[], None]
    step: Step  # It keeps alive the arrays that the graph uses.
    result: Any


class DecodeGraph(Generic[Result]):
    """Runs `run_step(step)` for the rows of `cache.set_decoding`, with no wait for the device.

    On CUDA it is captured once for each power of two of rows, and the rows are padded to match. So
    `run_step` must keep its state in tensors that outlive it, and must leave a row's state alone
    where `step.active` is False. Before a capture it runs with every row idle.

    On a CPU, with torch kernels, with `capture=False` or once a capture has failed, it runs
    eagerly. Either way a row with no room, in the pool or below `max_seq_len`, stalls.
    """

    def __init__(
        self,
        cache: PagedKvCache,
        run_step: Callable[[Step], Result],
        capture: bool = True,
        tokens_per_row: int = 1,
    ) -> None:
        self._cache, self._allocator = cache, cache.allocator
        self._run_step = run_step
        self._tokens_per_row = whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)
        # The torch kernels wait for the device, so a graph cannot hold them.
        capture = true_or_false("capture", capture) and cache.kernels == "triton"
        self._recorder = recorder_for(cache.device) if capture else None
        self._captures: dict[tuple[int, int], _Capture] = {}
        self._tables = self._allocator.tables  # The graphs hold the addresses of these.
        self.eager_reason: str | None = None  # why a capture failed, if one has

    @property
    def captures(self) -> bool:
        """Whether steps are captured, and not run eagerly."""
        return self._recorder is not None

    @property
    def num_graphs(self) -> int:
        return len(self._captures)

    def warm_up(self) -> None:
        """Capture a graph for every number of rows now. No request is needed, and none advances."""
        most = self._cache.max_slots
        # One row shows cheaply which backend serves. The rest fit in the largest graph's memory.
        for rows in 1, *(1 << power for power in range((most - 1).bit_length(), 0, -1)):
            self._capture_for(rows)

    def replay(self) -> Result:
        """Run one step, and return what `run_step` returned. The next replay overwrites that."""
        allocator, tokens = self._allocator, self._tokens_per_row
        rows = allocator.num_decode_rows()
        if not (capture := self._capture_for(rows)):
            return self._run_step(Step(allocator, *allocator.decode(tokens, stall=True)))
        allocator.replay(capture.replay, power_of_two(rows), tokens)
        return capture.result

    def _capture_for(self, rows: int) -> _Capture | None:
        """The graph for the next step of so many rows, captured if it is new; None if eager."""
        allocator = self._allocator
        if self._recorder and self._tables is not allocator.tables:  # The cache was widened.
            self._captures, self._tables = {}, allocator.tables
            self._recorder = recorder_for(allocator.device)
        if not self._recorder:
            return None
        rows = min(power_of_two(rows), self._cache.max_slots)
        max_kv_len = allocator.table.longest
        if pads_every_row(self._cache):
            longest = int(allocator.lengths_after_replay(rows, self._tokens_per_row).max())
            max_kv_len = min(max(power_of_two(longest), _SHORTEST_BUCKET), max_kv_len)
        if (rows, max_kv_len) not in self._captures:
            self._capture(self._recorder, rows, max_kv_len)
        return self._captures.get((rows, max_kv_len))

    def _capture(self, recorder: CudaRecorder, rows: int, max_kv_len: int) -> None:
        allocator, tokens, runs = self._allocator, self._tokens_per_row, []
        lengths = allocator.lengths_after_replay(rows, tokens)

        def work() -> None:
            outputs = allocator.decode_for_graph(lengths, tokens, max_kv_len, "DecodeGraph")
            step = Step(allocator, *outputs)
            runs.append((step, self._run_step(step)))

        try:
            with allocator.idle_rows():
                self._captures[rows, max_kv_len] = _Capture(recorder.record(work), *runs[-1])
        except Exception as error:
            if not runs:  # The step fails eagerly too.
                raise
            self.eager_reason = f"the step cannot be captured ({first_cause(error)})"
            self._recorder = None
            self._captures.clear()
            warnings.warn(f"decoding eagerly: {self.eager_reason}", stacklevel=4)


def pads_every_row(cache: PagedKvCache) -> bool:
    """Torch attention on a GPU reads `max_kv_len` keys a row, so its graphs go by length too."""
    return cache.device.type == "cuda" and "torch" in cache.attention_backends
