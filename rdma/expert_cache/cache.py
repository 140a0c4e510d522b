"""Keeps some of a server's experts in a fixed arena, and reads the others as they are needed."""

import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slotwise.rdma.client.expert_client import ExpertClient, Key
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import PeerError
from slotwise.rdma.expert_cache.eviction import Eviction

if TYPE_CHECKING:
    import torch

# Takes a wave: some experts, and the slot that holds each for the length of the call.
Compute = Callable[[dict[int, int]], None]


class Counters(NamedTuple):
    uses: int  # each one (token, layer, expert)
    reads: int  # records asked of the server, wrong guesses included
    demand_misses: int  # uses of an expert that was neither resident nor in flight


class Waits(NamedTuple):
    times: int  # when a visit had nothing to compute until a record came
    seconds: float


class ExpertCache:
    """Holds `slots` of a client's records in `records`, a uint8 tensor `[slots, record_stride]`.

    `prepare` may rewrite each record in place, in host memory, once it has landed. Threads may
    share a cache. Closing the client ends it.
    """

    # A slot is free, being read into, or resident. Only a resident one is ever evicted.
    #
    # The client moves the bytes. Everything else happens in the caller's thread, where an
    # exception can come at any line. So an expert is marked resident last and unmarked first, and
    # after an exception all other state is worked out again from those marks.

    def __init__(
        self,
        client: ExpertClient,
        slots: int,
        device: "torch.device | str" = "cpu",
        *,
        prepare: Callable[["torch.Tensor"], None] | None = None,
    ) -> None:
        from slotwise.rdma.expert_cache.arena import make_arena  # a server's host has no torch

        if operator.index(slots) < 1:
            raise ValueError(f"a cache needs at least one slot, not {slots}")
        shape = client.manifest.num_moe_layers, client.manifest.num_experts
        self._client = client
        self._arena = make_arena(client, slots, device, prepare)
        self.records = self._arena.records
        self._eviction = Eviction(*shape)
        self._free = list(reversed(range(slots)))
        self._slot_of: dict[Key, int] = {}
        self._in_flight: dict[Key, Transfer] = {}
        self._resident = np.zeros(shape, bool)
        self._pinned = np.zeros(shape, bool)  # needed by this visit, and not yet computed
        self._guessed = np.zeros(shape, bool)
        self._uses = self._reads = self._demand_misses = 0
        self._waits = Waits(0, 0.0)
        self._cut_short = False
        self._lock = threading.RLock()

    def counters(self) -> Counters:
        """Running totals."""
        with self._lock:
            return Counters(self._uses, self._reads, self._demand_misses)

    def waits(self) -> Waits:
        """Running totals of the waits that have ended."""
        return self._waits

    def poll(self) -> None:
        """Takes in the reads that have ended, which on a GPU starts their copies."""
        with self._lock:
            self._enter()
            self._cut_short = False

    def visit(
        self, layer: int, uses: Mapping[int, int], compute: Compute, guesses: Iterable[Key] = ()
    ) -> None:
        """Calls `compute({expert: slot})` on waves of the experts in `uses`, as they arrive.

        `uses` maps an expert to its number of tokens, and may hold more experts than there are
        slots. Each is in one wave. On a GPU, `compute` works on the current stream.
        `guesses`, best first, are prefetched meanwhile into slots that the layer can spare.
        After an exception, such as `PeerError`, the cache is as usable as before.
        """
        needed, guesses = [(layer, expert) for expert in uses], list(guesses)
        self._check([(layer, 0), *needed, *guesses])
        with self._lock:
            self._enter()
            self._begin(layer, uses)
            self._serve(needed, compute, self._expect(guesses))
            self._cut_short = False

    def _check(self, keys: list[Key]) -> None:
        layers, experts = self._resident.shape
        for layer, expert in keys:
            if not (0 <= layer < layers and 0 <= expert < experts):
                raise ValueError(
                    f"the store has {layers} MoE layers of {experts} experts, "
                    f"so no layer {layer}, expert {expert}"
                )

    def _enter(self) -> None:
        if self._cut_short:
            self._recover()
        self._cut_short = True
        self._collect()  # before pinning, so that an old failure is tried afresh

    def _recover(self) -> None:
        """Keeps the resident experts and frees every other slot. It may itself be cut short."""
        self._reads -= sum(transfer.cancel() for transfer in self._in_flight.values())
        self._in_flight = {}
        self._arena.reset()
        self._slot_of = {key: slot for key, slot in self._slot_of.items() if self._resident[key]}
        self._free = list(set(range(len(self.records))).difference(self._slot_of.values()))
        self._pinned.fill(False)

    def _begin(self, layer: int, uses: Mapping[int, int]) -> None:
        self._pinned[layer, list(uses)] = True
        self._cancel_unpinned()
        self._eviction.visit(layer, uses)
        for expert, tokens in uses.items():
            self._uses += tokens
            if (layer, expert) in self._in_flight:
                self._in_flight[layer, expert].promote()
            elif not self._resident[layer, expert]:
                self._demand_misses += tokens

    def _expect(self, guesses: Iterable[Key]) -> deque[Key]:
        """Shields the guessed experts from other guesses, and returns those to be read."""
        self._guessed.fill(False)
        absent: deque[Key] = deque()
        for key in dict.fromkeys(guesses):
            self._guessed[key] = True
            if key not in self._slot_of and not self._pinned[key]:
                absent.append(key)
        return absent

    def _serve(self, needed: list[Key], compute: Compute, guesses: deque[Key]) -> None:
        absent = deque(key for key in needed if key not in self._slot_of)
        while needed:
            self._start_reads(absent, prefetch=False)
            if guesses and not absent:
                self._start_reads(guesses, prefetch=True)
                guesses.clear()
            if wave := {key[1]: self._slot_of[key] for key in needed if self._resident[key]}:
                done = needed[0][0], list(wave)
                needed = [key for key in needed if key[1] not in wave]
                with self._arena.using(list(wave.values())):
                    compute(wave)
                self._pinned[done] = False
            else:
                self._wait_for_a_read()
            self._collect()

    def _start_reads(self, keys: deque[Key], prefetch: bool) -> None:
        """Takes keys from the front for as long as there is room, and asks for them at once."""
        wanted = min(len(keys), len(self._arena.region) - len(self._in_flight))
        if wanted > len(self._free):
            self._evict(wanted - len(self._free), spare_guesses=prefetch)
        if not (taken := [keys.popleft() for _ in range(min(wanted, len(self._free)))]):
            return
        self._slot_of |= {key: self._free.pop() for key in taken}
        places = [self._arena.reserve(self._slot_of[key]) for key in taken]
        transfers = self._client.read(
            taken, self._arena.region, slots=places, prefetch=prefetch, each=True
        )
        self._in_flight |= zip(taken, transfers, strict=True)
        self._reads += len(taken)

    def _evict(self, count: int, spare_guesses: bool) -> None:
        """Frees up to `count` idle slots: the coldest first, and guessed experts last."""
        kept = self._pinned | self._guessed if spare_guesses else self._pinned
        idle = np.flatnonzero(self._resident & ~kept)
        order = np.lexsort((self._eviction.worth().take(idle), self._guessed.take(idle)))
        for index in idle[order[:count]].tolist():
            key = divmod(index, kept.shape[1])
            self._resident[key] = False
            self._free.append(self._slot_of.pop(key))

    def _wait_for_a_read(self) -> None:
        # With no read of ours in flight, wrong guesses hold every slot, and one must end first.
        ours = (key for key in self._in_flight if self._pinned[key])
        start = time.perf_counter()
        self._finish(next(ours, None) or next(iter(self._in_flight)))
        waited = time.perf_counter() - start
        self._waits = Waits(self._waits.times + 1, self._waits.seconds + waited)

    def _collect(self) -> None:
        for key in [key for key, transfer in self._in_flight.items() if transfer.done()]:
            self._finish(key)

    def _cancel_unpinned(self) -> None:
        for key, transfer in list(self._in_flight.items()):
            if not self._pinned[key] and transfer.cancel():
                self._reads -= 1
                self._finish(key)

    def _finish(self, key: Key) -> None:
        """Waits for a read to end. Its failure matters only if the expert is needed now."""
        try:
            self._in_flight[key].wait()
        except PeerError:
            del self._in_flight[key]
            self._arena.discard(self._slot_of[key])
            self._free.append(self._slot_of.pop(key))
            if self._pinned[key]:
                raise
        else:
            del self._in_flight[key]
            self._arena.publish(self._slot_of[key])
            self._resident[key] = True
