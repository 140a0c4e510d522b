"""The page pools behind an attached model."""

import itertools
import threading
from dataclasses import asdict, dataclass

from transformers import PreTrainedModel

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import PagedKvCache
from slotwise.serving.probe import context_length, new_pool

# A pool of fixed size serves every cache that is alive, so it gets slots to spare.
_SHARED_POOL_SLOTS = 256


@dataclass(frozen=True)
class PoolSettings:
    num_pages: int | None
    memory: int | str | None
    page_size: int
    kernels: str

    @property
    def fixed_size(self) -> bool:
        return self.num_pages is not None or self.memory is not None


class Pools:
    """Finds a pool for each `generate` call, and takes back the rows of caches that were dropped.

    With a fixed size there is one pool, which all calls share. Without, each live cache has a pool
    to itself, and the latest is used again once it is idle and large enough.
    """

    def __init__(self, model: PreTrainedModel, settings: PoolSettings) -> None:
        self.model = model
        self.settings = settings
        self.lock = threading.RLock()
        self.ids = itertools.count()
        self._latest: PagedKvCache | None = None
        self._dropped: list[tuple[PagedKvCache, list[int]]] = []

    def __reduce__(self) -> tuple:
        # A copy of the model starts with no pool, and a lock of its own.
        return Pools, (self.model, self.settings)

    @property
    def latest(self) -> PagedKvCache | None:
        self.collect()
        return self._latest

    def take(self, rows: int, length: int) -> PagedKvCache:
        """A pool for that many rows of that length. One of fixed size may yet run out of pages."""
        pool = self.latest
        if pool is not None and (pool.dtype, pool.device) == (self.model.dtype, self.model.device):
            shared = self.settings.fixed_size
            if shared if pool.request_ids else self.holds(pool, rows, length):
                return pool
        # Free the old pool first, since the two may not fit side by side.
        pool = self._latest = None
        self._latest = self._build(rows, length)
        return self._latest

    def holds(self, pool: PagedKvCache, rows: int, length: int) -> bool:
        return (
            pool.max_slots >= 2 * rows
            and pool.max_seq_len >= length
            and (self.settings.fixed_size or pool.num_pages >= self._pages(rows, length))
        )

    def drop(self, pool: PagedKvCache, ids: list[int]) -> None:
        """Only takes a note: the garbage collector may call this in the middle of a step."""
        self._dropped.append((pool, ids))

    def collect(self) -> None:
        with self.lock:
            while self._dropped:
                pool, ids = self._dropped.pop()
                for request_id in ids:
                    pool.release(request_id)

    def _pages(self, rows: int, length: int) -> int:
        # Beam search forks a row before it releases another: a slot and a page more for each.
        return rows * (ceil_div(length, self.settings.page_size) + 1)

    def _build(self, rows: int, length: int) -> PagedKvCache:
        options = asdict(self.settings) | {"max_slots": 2 * rows, "max_seq_len": length}
        if self.settings.fixed_size:
            options["max_slots"] = max(2 * rows, _SHARED_POOL_SLOTS)
            options["max_seq_len"] = max(length, context_length(self.model) or 0)
        else:
            options["num_pages"] = self._pages(rows, length)
        return new_pool(self.model, **options)
