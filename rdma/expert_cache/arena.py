"""The expert cache's memory: slots that reads fill directly (CPU), or through staging (GPU).

`reserve_row(slot)` gives the row of `region` to read a record to. `publish` follows if the read
succeeds, and `discard` if it fails. Compute on slots runs inside `using`. After an exception in any
of these, `reset` ends every read and forgets every reservation; published slots keep their records.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from slotwise.rdma.client.expert_client import ExpertClient
from slotwise.rdma.transport.memory import own_pages

STAGING_BYTES = 1 << 30
Prepare = Callable[[torch.Tensor], None] | None  # may rewrite a record in host memory


def make_arena(
    client: ExpertClient, slots: int, device: torch.device | str, prepare: Prepare
) -> "HostArena | CudaArena":
    device = torch.device(device)
    # Outside inference mode, an inference tensor could not be filled.
    with torch.inference_mode(False):
        if device.type == "cpu":
            return HostArena(client, slots, prepare)
        if device.type == "cuda":
            return CudaArena(client, slots, device, prepare)
    raise ValueError(f"experts are streamed to a cpu or cuda device, not to {device}")


class HostArena:
    """The slots are the registered memory, so a record is never copied."""

    def __init__(self, client: ExpertClient, slots: int, prepare: Prepare) -> None:
        self._prepare = prepare
        self.max_in_flight = slots
        size = slots * client.record_stride
        flat = torch.frombuffer(own_pages(size), dtype=torch.uint8, count=size)
        self.records = flat.view(slots, -1)
        self.region = client.register(self.records)

    def reserve_row(self, slot: int) -> int:
        return slot

    def publish(self, slot: int) -> None:
        if self._prepare:
            self._prepare(self.records[slot])

    def discard(self, slot: int) -> None:
        pass

    def using(self, slots: Collection[int]) -> AbstractContextManager[None]:
        return nullcontext()

    def reset(self) -> None:
        self.region.drain()


class CudaArena:
    """Reads arrive in pinned staging memory, and a side stream copies them to the device.

    Each copy into a slot and each use of it waits, on the device, for the one before. The host
    waits only to reuse a staging row whose copy has not run yet.
    """

    def __init__(
        self, client: ExpertClient, slots: int, device: torch.device, prepare: Prepare
    ) -> None:
        self._prepare = prepare
        stride = client.record_stride
        self.max_in_flight = rows = min(slots, max(2, STAGING_BYTES // stride))
        self.records = torch.empty(slots, stride, dtype=torch.uint8, device=device)
        self._staging = torch.empty(rows, stride, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.region = client.register(self._staging)
        self._copy_stream = torch.cuda.Stream(device)
        # The allocator orders its memory on the current stream only, both before and after us.
        self._copy_stream.wait_stream(torch.cuda.current_stream(device))
        self.records.record_stream(self._copy_stream)
        self._clear()

    def reserve_row(self, slot: int) -> int:
        row, copied = self._free_rows[0]
        if copied is not None:
            copied.synchronize()
        self._free_rows.popleft()
        self._row_of[slot] = row
        return row

    def publish(self, slot: int) -> None:
        row = self._row_of.pop(slot)
        if self._prepare:
            self._prepare(self._staging[row])
        with self._ordered([slot], self._copy_stream), torch.cuda.stream(self._copy_stream):
            self.records[slot].copy_(self._staging[row], non_blocking=True)
        self._free_rows.append((row, self._last_access[slot]))

    def discard(self, slot: int) -> None:
        self._free_rows.appendleft((self._row_of.pop(slot), None))

    def using(self, slots: Collection[int]) -> AbstractContextManager[None]:
        return self._ordered(slots, torch.cuda.current_stream(self.records.device))

    def reset(self) -> None:
        self.region.drain()
        # Waiting for the whole device would invalidate a graph capture on another thread.
        if self._unrecorded is not None:
            self._unrecorded.record_event().synchronize()
        for event in set(self._last_access.values()):
            event.synchronize()
        self._clear()

    def _clear(self) -> None:
        self._last_access: dict[int, torch.cuda.Event] = {}
        self._unrecorded: torch.cuda.Stream | None = None  # it may have work that left no event
        self._row_of: dict[int, int] = {}
        self._free_rows: deque[tuple[int, torch.cuda.Event | None]] = deque(
            (row, None) for row in range(self.max_in_flight)
        )

    @contextmanager
    def _ordered(self, slots: Collection[int], stream: torch.cuda.Stream) -> Iterator[None]:
        for event in {self._last_access[slot] for slot in slots if slot in self._last_access}:
            stream.wait_event(event)
        self._unrecorded = stream
        yield
        self._last_access |= dict.fromkeys(slots, stream.record_event())
        self._unrecorded = None
