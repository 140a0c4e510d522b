"""`ExpertCache`, which keeps the hot experts in a fixed number of slots and reads the rest.

A slot is one row of `records`, and holds one record: one expert's weights. `ExpertClient.read`
(client/expert_client.py) fetches records from their servers. On a CPU they arrive in the slots
themselves. On a GPU they arrive in pinned memory, and a side stream copies them to the slots.

Each MoE layer calls `visit` with the experts that its router chose. The cache calls back with each
wave, which is the group of those experts that is resident by then, so compute overlaps the reads.
The caller is `CachedExperts` (serving/moe/cached_experts.py), which runs the MoE kernel on a wave.
"""

import operator
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from slotwise.rdma.client.expert_client import ExpertClient, Key
from slotwise.rdma.client.transfer import Transfer
from slotwise.rdma.errors import PeerError

if TYPE_CHECKING:
    import torch

Compute = Callable[[dict[int, int]], None]  # takes {expert: slot}, valid until it returns
HALF_LIFE = 4  # of a use count, in visits to its layer


class Counters(NamedTuple):
    uses: int  # (token, layer, expert) triples
    reads: int  # records requested from a server, including prefetches that were never used
    demand_misses: int  # uses of an expert that was neither resident nor in flight


class Waits(NamedTuple):
    times: int  # how often a visit had nothing to compute until a record arrived
    seconds: float


class EvictionPolicy:
    """Evicts the expert with the lowest (decayed use count) / (layers until its next use).

    A model visits its layers in a cycle, so LRU would evict exactly what is needed next.
    """

    def __init__(self, num_layers: int, num_experts: int) -> None:
        self._use_counts = np.zeros((num_layers, num_experts), np.float32)
        self._layers = np.arange(num_layers)[:, None]
        self._current = 0

    def visit(self, layer: int, experts: Collection[int]) -> None:
        self._current = layer
        self._use_counts[layer] *= 0.5 ** (1 / HALF_LIFE)
        self._use_counts[layer, list(experts)] += 1

    def scores(self) -> np.ndarray:
        """`[layers, experts]`; the lowest is evicted first."""
        layers_to_go = (self._layers - self._current - 1) % len(self._layers) + 1
        return self._use_counts / layers_to_go


class ExpertCache:
    """Holds `slots` of a client's records in `records`, a uint8 tensor `[slots, record_stride]`.

    `prepare` may rewrite each record in place, in host memory, once it has arrived. Threads may
    share a cache. Closing the client ends it.
    """

    # A slot is free, being read into, or resident. Only a resident one is ever evicted.
    #
    # All bookkeeping runs on the caller's thread, where an exception can come at any line. So
    # `_resident` is the source of truth: an expert is marked last and unmarked first. `_dirty` is
    # set during a call, and if it is still set at the next, all else is rebuilt from those marks.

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
        # The arena (arena.py) owns the memory, and orders a GPU's copies and kernels with events.
        self._arena = make_arena(client, slots, device, prepare)
        self.records = self._arena.records
        self._eviction = EvictionPolicy(*shape)
        self._free = list(reversed(range(slots)))
        self._slot_of: dict[Key, int] = {}  # of the experts that are resident or in flight
        self._in_flight: dict[Key, Transfer] = {}
        self._resident = np.zeros(shape, bool)
        self._needed = np.zeros(shape, bool)  # by this visit, and not yet computed: never evicted
        self._guessed = np.zeros(shape, bool)  # predicted by this visit for a later layer
        self._uses = self._reads = self._demand_misses = 0
        self._waits = Waits(0, 0.0)
        self._dirty = False
        self._lock = threading.RLock()

    def counters(self) -> Counters:
        """Running totals."""
        with self._lock:
            return Counters(self._uses, self._reads, self._demand_misses)

    def waits(self) -> Waits:
        """Running totals of the waits that have ended."""
        return self._waits

    def poll(self) -> None:
        """Collects the reads that have ended, which on a GPU starts their copies."""
        with self._lock:
            self._recover_if_dirty()
            self._dirty = True
            self._collect()
            self._dirty = False

    def visit(
        self, layer: int, uses: Mapping[int, int], compute: Compute, guesses: Iterable[Key] = ()
    ) -> None:
        """Calls `compute({expert: slot})` on waves of the experts in `uses`, as they arrive.

        `uses` maps an expert to its number of tokens, and may hold more experts than there are
        slots. Each is in one wave. On a GPU, `compute` works on the current stream.
        `guesses` are the experts predicted for later layers, best first. They are prefetched
        meanwhile into slots that this layer does not need.
        After an exception, such as `PeerError`, the cache is as usable as before.
        """
        needed, guesses = {expert: (layer, expert) for expert in uses}, list(guesses)
        self._check_keys([(layer, 0), *needed.values(), *guesses])
        with self._lock:
            self._recover_if_dirty()
            self._dirty = True
            self._collect()  # first, so that a needed expert whose prefetch failed is read again
            self._mark_needed(layer, uses)
            self._compute_waves(layer, needed, compute, self._mark_guesses(guesses))
            self._dirty = False

    def _check_keys(self, keys: list[Key]) -> None:
        layers, experts = self._resident.shape
        for layer, expert in keys:
            if not (0 <= layer < layers and 0 <= expert < experts):
                raise ValueError(
                    f"the store has {layers} MoE layers of {experts} experts, "
                    f"so no layer {layer}, expert {expert}"
                )

    def _recover_if_dirty(self) -> None:
        """Keeps the resident experts and frees every other slot. It too can be interrupted."""
        if not self._dirty:
            return
        self._reads -= sum(transfer.cancel() for transfer in self._in_flight.values())
        self._in_flight = {}
        self._arena.reset()
        self._slot_of = {key: slot for key, slot in self._slot_of.items() if self._resident[key]}
        self._free = list(set(range(len(self.records))).difference(self._slot_of.values()))
        self._needed.fill(False)

    def _mark_needed(self, layer: int, uses: Mapping[int, int]) -> None:
        """Marks the layer's experts, promotes their prefetches, and cancels other unsent ones."""
        self._needed[layer, list(uses)] = True
        self._cancel_unneeded()
        self._eviction.visit(layer, uses)
        for expert, tokens in uses.items():
            self._uses += tokens
            if (layer, expert) in self._in_flight:
                self._in_flight[layer, expert].promote()
            elif not self._resident[layer, expert]:
                self._demand_misses += tokens

    def _mark_guesses(self, guesses: Iterable[Key]) -> deque[Key]:
        """Protects the guesses from eviction by prefetches, and returns those to be read."""
        self._guessed.fill(False)
        absent: deque[Key] = deque()
        for key in dict.fromkeys(guesses):
            self._guessed[key] = True
            if key not in self._slot_of and not self._needed[key]:
                absent.append(key)
        return absent

    def _compute_waves(
        self, layer: int, needed: dict[int, Key], compute: Compute, guesses: deque[Key]
    ) -> None:
        """Starts reads and computes on whatever is resident, until no needed expert is left."""
        absent = deque(key for key in needed.values() if key not in self._slot_of)
        while needed:
            self._start_reads(absent, prefetch=False)
            if guesses and not absent:  # prefetches get only the slots that are left over
                self._start_reads(guesses, prefetch=True)
                guesses.clear()
            if ready := [expert for expert, key in needed.items() if self._resident[key]]:
                wave = {expert: self._slot_of[needed.pop(expert)] for expert in ready}
                # On a GPU, this makes the current stream wait for the copies into these slots.
                with self._arena.using(list(wave.values())):
                    compute(wave)
                self._needed[layer, ready] = False  # their slots may now be evicted for the rest
            else:
                self._wait_for_a_read()
            self._collect()

    def _start_reads(self, keys: deque[Key], prefetch: bool) -> None:
        """Pops as many keys as there is room for, and requests them in one call."""
        wanted = min(len(keys), self._arena.max_in_flight - len(self._in_flight))
        if wanted > len(self._free):
            self._evict(wanted - len(self._free), keep_guesses=prefetch)
        if not (taken := [keys.popleft() for _ in range(min(wanted, len(self._free)))]):
            return
        self._slot_of |= {key: self._free.pop() for key in taken}
        # The client's slots are rows of `region`: our own slots on a CPU, pinned staging on a GPU.
        region = self._arena.region
        rows = [self._arena.reserve_row(self._slot_of[key]) for key in taken]
        transfers = self._client.read(taken, region, slots=rows, prefetch=prefetch, each=True)
        self._in_flight |= zip(taken, transfers, strict=True)
        self._reads += len(taken)

    def _evict(self, count: int, keep_guesses: bool) -> None:
        """Frees up to `count` idle slots: the coldest first, and guessed experts last."""
        kept = self._needed | self._guessed if keep_guesses else self._needed
        idle = np.flatnonzero(self._resident & ~kept)
        order = np.lexsort((self._eviction.scores().take(idle), self._guessed.take(idle)))
        for index in idle[order[:count]].tolist():
            key = divmod(index, kept.shape[1])
            self._resident[key] = False
            self._free.append(self._slot_of.pop(key))

    def _wait_for_a_read(self) -> None:
        # If no needed expert is in flight, prefetches hold every slot, and one must end first.
        needed = (key for key in self._in_flight if self._needed[key])
        start = time.perf_counter()
        self._finish(next(needed, None) or next(iter(self._in_flight)))
        waited = time.perf_counter() - start
        self._waits = Waits(self._waits.times + 1, self._waits.seconds + waited)

    def _collect(self) -> None:
        for key in [key for key, transfer in self._in_flight.items() if transfer.done()]:
            self._finish(key)

    def _cancel_unneeded(self) -> None:
        for key, transfer in list(self._in_flight.items()):
            if not self._needed[key] and transfer.cancel():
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
            if self._needed[key]:
                raise
        else:
            del self._in_flight[key]
            self._arena.publish(self._slot_of[key])  # on a GPU, this starts the copy to the slot
            self._resident[key] = True
