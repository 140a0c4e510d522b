"""Which request has which slot."""

import heapq

from slotwise.kvcache.checks import whole_number
from slotwise.kvcache.errors import OutOfSlots, UnknownRequest


class SlotIds:
    def __init__(self, max_slots: int, slots: dict[int, int]) -> None:
        self.slots = slots  # by request id, oldest first
        self._vacant = sorted(set(range(max_slots)) - set(slots.values()))  # a heap

    def next_slot(self, request_id: int) -> tuple[int, int]:
        """The id as a plain int, and the slot that `add` would give it: the lowest vacant one."""
        request_id = whole_number("a request id", request_id, 0, 2**64 - 1)
        if request_id in self.slots:
            raise ValueError(f"request {request_id} already has a slot")
        if not self._vacant:
            raise OutOfSlots(f"out of slots: all {len(self.slots):,} are in use (max_slots)")
        return request_id, self._vacant[0]

    def add(self, request_id: int) -> None:
        self.slots[request_id] = heapq.heappop(self._vacant)

    def remove(self, request_id: int) -> None:
        heapq.heappush(self._vacant, self.slots.pop(request_id))

    def slot_of(self, request_id: int) -> int:
        if request_id not in self.slots:
            raise UnknownRequest(f"unknown request id {request_id!r}")
        return self.slots[request_id]

    def request_in(self, slot: int) -> int:
        """A search, for error messages."""
        return next(request_id for request_id, own in self.slots.items() if own == slot)
