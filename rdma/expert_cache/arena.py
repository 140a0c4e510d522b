"""The expert cache's memory: slots that reads fill directly, or by way of pinned memory.

A read goes `reserve`, then `publish` or `discard`. Compute on slots goes inside `using`.
After an exception in any of these, call `reset`.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

import torch

from slotwise.rdma.client.expert_client import ExpertClient
from slotwise.rdma.client.region import Region
from slotwise.rdma.transport.memory import own_pages

STAGING_BYTES = 1 << 30
# May rewrite a record that has landed in host memory.
Prepare = Callable[[torch.Tensor], None] | None


class Arena(Protocol):
    records: torch.Tensor  # uint8 [slots, record_stride]
    region: Region  # where reads land; its length bounds the reads in flight

    def reserve(self, slot: int) -> int:
        """The place in `region` to which the record for `slot` may now be read."""

    def publish(self, slot: int) -> None:
        """The read has landed."""

    def discard(self, slot: int) -> None:
        """The read has ended without a record."""

    def using(self, slots: Collection[int]) -> AbstractContextManager[None]: ...

    def reset(self) -> None:
        """End every read and forget every reservation. Published slots keep their records."""


def make_arena(
    client: ExpertClient, slots: int, device: torch.device | str, prepare: Prepare
) -> Arena:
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
        size = slots * client.record_stride
        flat = torch.frombuffer(own_pages(size), dtype=torch.uint8, count=size)
        self.records = flat.view(slots, -1)
        self.region = client.register(self.records)

    def reserve(self, slot: int) -> int:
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
    """Reads land in pinned staging, and a side stream copies them to the device.

    Each copy into a slot and each use of it waits, on the device, for the one before. The host
    waits only to reuse a place in staging whose copy has not run yet.
    """

    def __init__(
        self, client: ExpertClient, slots: int, device: torch.device, prepare: Prepare
    ) -> None:
        self._prepare = prepare
        stride = client.record_stride
        places = min(slots, max(2, STAGING_BYTES // stride))
        self.records = torch.empty(slots, stride, dtype=torch.uint8, device=device)
        self._staging = torch.empty(
            places, stride, dtype=torch.uint8, device="cpu", pin_memory=True
        )
        self.region = client.register(self._staging)
        self._copies = torch.cuda.Stream(device)
        # The allocator orders its memory on the current stream only, both before and after us.
        self._copies.wait_stream(torch.cuda.current_stream(device))
        self.records.record_stream(self._copies)
        self._vacate()

    def reserve(self, slot: int) -> int:
        place, copied = self._vacant[0]
        if copied is not None:
            copied.synchronize()
        self._vacant.popleft()
        self._place_of[slot] = place
        return place

    def publish(self, slot: int) -> None:
        place = self._place_of.pop(slot)
        if self._prepare:
            self._prepare(self._staging[place])
        with self._in_turn([slot], self._copies), torch.cuda.stream(self._copies):
            self.records[slot].copy_(self._staging[place], non_blocking=True)
        self._vacant.append((place, self._last_access[slot]))

    def discard(self, slot: int) -> None:
        self._vacant.appendleft((self._place_of.pop(slot), None))

    def using(self, slots: Collection[int]) -> AbstractContextManager[None]:
        return self._in_turn(slots, torch.cuda.current_stream(self.records.device))

    def reset(self) -> None:
        self.region.drain()
        # Waiting for the whole device would spoil a capture on another thread.
        if self._unrecorded is not None:
            self._unrecorded.record_event().synchronize()
        for event in set(self._last_access.values()):
            event.synchronize()
        self._vacate()

    def _vacate(self) -> None:
        self._last_access: dict[int, torch.cuda.Event] = {}
        self._unrecorded: torch.cuda.Stream | None = None  # it may have work that left no event
        self._place_of: dict[int, int] = {}
        self._vacant: deque[tuple[int, torch.cuda.Event | None]] = deque(
            (place, None) for place in range(len(self._staging))
        )

    @contextmanager
    def _in_turn(self, slots: Collection[int], stream: torch.cuda.Stream) -> Iterator[None]:
        for event in {self._last_access[slot] for slot in slots if slot in self._last_access}:
            stream.wait_event(event)
        self._unrecorded = stream
        yield
        self._last_access |= dict.fromkeys(slots, stream.record_event())
        self._unrecorded = None
