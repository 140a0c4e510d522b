"""Replay a whole decode step, model included, as one CUDA graph."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from slotwise.kernels.launch import power_of_two
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache.cache import PagedKvCache, parts_of
from slotwise.kvcache.capture import CudaRecorder, first_cause, recorder_for
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.kvcache.pool import Pool
from slotwise.kvcache.step import Step, batches_of

Result = TypeVar("Result")

_SHORTEST_BUCKET = 256  # tokens


class _Capture(NamedTuple):
    replay: Callable[[], None]
    step: Step  # it holds arrays that the graph uses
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
        allocator, self._pool = parts_of(cache)
        self._stepper = allocator.stepper
        self._run_step = run_step
        self._tokens_per_row = whole_number("tokens_per_row", tokens_per_row, 1, MAX_TOKENS_PER_ROW)
        # The twins read back.
        capture = true_or_false("capture", capture) and cache.kernels == "triton"
        self._recorder = recorder_for(cache.device) if capture else None
        self._captures: dict[tuple[int, int], _Capture] = {}
        self._tables = self._stepper.state.tables  # those whose addresses they hold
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
        most = len(self._stepper.state.table.positions)
        # One row shows at little cost which attention serves. The rest fit in the largest's memory.
        for rows in 1, *(1 << power for power in range((most - 1).bit_length(), 0, -1)):
            self._capture_for(rows)

    def replay(self) -> Result:
        """Run one step, and return what `run_step` returned. The next replay overwrites that."""
        stepper, tokens = self._stepper, self._tokens_per_row
        rows = stepper.count_decode_rows()
        if not (capture := self._capture_for(rows)):
            advance = stepper.decode(rows, tokens, stall=True)
            return self._run_step(Step(stepper, self._pool, advance, batches_of(advance)))

        state = stepper.state
        slots = state.rows.slots_cpu[: power_of_two(rows)]
        lengths = state.bounds.lengths_after(slots, tokens, stall=True)
        with state:
            state.epoch += 1
            state.bounds.charge(slots, lengths, tokens, stall=True)
            capture.replay()
        return capture.result

    def _capture_for(self, rows: int) -> _Capture | None:
        """The graph for the next step of so many rows, captured if it is new; None if eager."""
        state = self._stepper.state
        if self._recorder and self._tables is not state.tables:  # the cache was widened
            self._captures, self._tables = {}, state.tables
            self._recorder = recorder_for(self._stepper.device)
        if not self._recorder:
            return None
        slots, max_kv_len = state.rows.slots_cpu[: power_of_two(rows)], state.table.longest
        lengths = partial(state.bounds.lengths_after, slots, self._tokens_per_row, stall=True)
        if pads_every_row(self._pool):
            max_kv_len = min(max(power_of_two(int(lengths().max())), _SHORTEST_BUCKET), max_kv_len)
        if (len(slots), max_kv_len) not in self._captures:
            self._capture(self._recorder, lengths(), max_kv_len)
        return self._captures.get((len(slots), max_kv_len))

    def _capture(self, recorder: CudaRecorder, bounds: np.ndarray, max_kv_len: int) -> None:
        stepper, runs = self._stepper, []

        def work() -> None:
            advance = stepper.decode_for_graph(bounds, self._tokens_per_row, max_kv_len)
            batches = batches_of(advance, replayed_by="DecodeGraph", max_kv_len=max_kv_len)
            step = Step(stepper, self._pool, advance, batches)
            runs.append((step, self._run_step(step)))

        try:
            with stepper.state.rows.idle():
                self._captures[len(bounds), max_kv_len] = _Capture(recorder.record(work), *runs[-1])
        except Exception as error:
            if not runs:  # it fails eagerly too
                raise
            self.eager_reason = f"the step cannot be captured ({first_cause(error)})"
            self._recorder = None
            self._captures.clear()
            warnings.warn(f"decoding eagerly: {self.eager_reason}", stacklevel=4)


def pads_every_row(pool: Pool) -> bool:
    """Torch attention on a GPU reads `max_kv_len` keys a row, so its graphs go by length too."""
    return pool.device.type == "cuda" and "torch" in pool.attention.backends
