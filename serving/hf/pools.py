"""The page pools behind an attached model."""

import itertools
import weakref
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache
from slotwise.kvcache.checks import MAX_ROWS
from slotwise.kvcache.groups import LayerGroups
from slotwise.serving.hf.attention import inference, lock_of
from slotwise.serving.hf.inspection import kv_shape
from slotwise.serving.hf.pool import new_pool
from slotwise.serving.hf.rope import context_length

# A pool of fixed size serves every cache that is alive, so it starts with slots to spare.
_SHARED_POOL_SLOTS = 256


@dataclass(frozen=True)
class PoolSettings:
    num_pages: int | None
    memory: int | str | None
    page_size: int
    kernels: str
    keep_every_page: bool = True

    @property
    def fixed_size(self) -> bool:
        return self.num_pages is not None or self.memory is not None


class Demand(NamedTuple):
    """What a cache asks of a pool."""

    rows: int
    length: int
    step: int = 1  # the most columns in one pass, which a windowed layer must hold at once


@dataclass(eq=False)
class Lease:
    """A cache's rows. `Pools.collect` releases every slot that no living lease lists."""

    pool: PagedKvCache
    ids: list[int]


class Pools:
    """Finds a pool for each `generate` call, and takes back the rows that nobody holds.

    With a fixed size there is one pool, which all calls share. Without, each live cache has a pool
    to itself, and the latest is used again once it is idle and large enough.
    """

    def __init__(self, model: PreTrainedModel, settings: PoolSettings) -> None:
        self.model = model
        self.settings = settings
        self.ids = itertools.count()
        self._latest: PagedKvCache | None = None
        self._leases: list[weakref.ref[Lease]] = []
        self._built_for = weakref.WeakKeyDictionary[PagedKvCache, Demand]()

    def __reduce__(self) -> tuple:
        return Pools, (self.model, self.settings)  # a copy of the model starts with no pool

    @property
    def latest(self) -> PagedKvCache | None:
        if self._latest is not None:
            self.collect(self._latest)
        return self._latest

    def lease(self, pool: PagedKvCache) -> Lease:
        lease = Lease(pool, [])
        self._leases.append(weakref.ref(lease))
        return lease

    def take(self, demand: Demand) -> PagedKvCache:
        """A pool of fixed size may yet run out of pages."""
        pool = self.latest
        if pool is not None and self._suits_model(pool):
            is_available = self.settings.fixed_size or not pool.request_ids
            if is_available and self.make_room(pool, demand, new_rows=demand.rows):
                return pool
        # Free the old pool first, since the two may not fit side by side.
        pool = self._latest = None
        pool = new_pool(self.model, **asdict(self.settings) | self._sizes(demand))
        self._built_for[pool] = demand
        self._latest = pool
        return pool

    def make_room(self, pool: PagedKvCache, demand: Demand, new_rows: int = 0) -> bool:
        """Whether the pool can serve such a cache. One of fixed size is widened until it can."""
        if not self.settings.fixed_size:
            rows, length, step = self._built_for[pool]
            takes_step = self.settings.keep_every_page or step >= demand.step
            return rows >= demand.rows and length >= demand.length and takes_step
        slots = min(_doubled_to(pool.max_slots, len(pool.request_ids) + new_rows), MAX_ROWS)
        length = _doubled_to(pool.max_seq_len, demand.length)
        if (slots, length) != (pool.max_slots, pool.max_seq_len):
            with inference():
                pool.widen(slots, length)
        return True

    def collect(self, pool: PagedKvCache) -> None:
        """The one way that rows go back, whether their cache was dropped, cut down or broken."""
        with lock_of(self.model.config), inference():
            leases = [lease for reference in self._leases if (lease := reference())]
            self._leases = [weakref.ref(lease) for lease in leases]
            for request_id in set(pool.request_ids).difference(*(each.ids for each in leases)):
                pool.release(request_id)

    def _suits_model(self, pool: PagedKvCache) -> bool:
        wanted = kv_shape(self.model).layers, self.model.dtype, self.model.device
        return (pool.layers, pool.dtype, pool.device) == wanted

    def _sizes(self, demand: Demand) -> dict[str, Any]:
        rows, length, step = demand
        if self.settings.fixed_size:
            longest = max(length, context_length(self.model) or 0)
            return {"max_slots": max(rows, _SHARED_POOL_SLOTS), "max_seq_len": longest}
        sizes = {"max_slots": rows, "max_seq_len": length, "max_step_tokens": rows * step}
        page_size, keep_every_page = self.settings.page_size, self.settings.keep_every_page
        layers = kv_shape(self.model).layers
        groups = LayerGroups(layers, page_size, keep_every_page=keep_every_page, **sizes)
        # A beam that is forked copies its last page.
        whole = rows * (ceil_div(length, page_size) + 1)
        return sizes | {"num_pages": min(whole, groups.most_pages(groups.reaches[0], rows))}


def _doubled_to(size: int, needed: int) -> int:
    """Growing by at least this much keeps a cache that asks at every step from moving at each."""
    return size if size >= needed else max(needed, 2 * size)
