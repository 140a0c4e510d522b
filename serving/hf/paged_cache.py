"""The transformers `Cache` that `generate` gets on an attached model, and the pools behind it."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from slotwise.kernels.launch import ceil_div
from slotwise.kvcache import OutOfPages, PagedKvCache, Step
from slotwise.kvcache.checks import MAX_ROWS
from slotwise.kvcache.config import LayerGroups
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import (
    Attention,
    StepAttention,
    current_attention,
    empty_layers,
    inference,
    is_recurrent,
    lock_of,
    run_paged,
)
from slotwise.serving.hf.inspection import inspect_model
from slotwise.serving.hf.masks import MaskCheck
from slotwise.serving.hf.modules import Result
from slotwise.serving.hf.pool import new_pool
from slotwise.serving.hf.rope import context_length

# A pool of fixed size serves every cache that is alive, so it starts with slots to spare.
_SHARED_POOL_SLOTS = 256


class Capacity(NamedTuple):
    """Describes what a cache needs of a pool."""

    rows: int
    length: int
    chunk: int = 1  # the most tokens of a row in one pass, which a windowed layer holds at once


@dataclass(eq=False)
class _Lease:
    """Lists a cache's requests. `PoolManager.collect` releases those that no living lease lists."""

    pool: PagedKvCache
    ids: list[int]


@dataclass(eq=False)
class PoolManager:
    """Finds a pool for each `generate` call, and takes back the rows that no cache holds.

    With a fixed size there is one pool, which all calls share. Otherwise each live cache has a pool
    to itself, and the latest pool is reused once it is idle and large enough.
    """

    model: PreTrainedModel
    num_pages: int | None = None
    memory: int | str | None = None
    page_size: int = 16
    kernels: str = "auto"
    keep_every_page: bool = True

    def __post_init__(self) -> None:
        self.request_ids = itertools.count()
        self._has_fixed_size = self.num_pages is not None or self.memory is not None
        self._latest: PagedKvCache | None = None
        self._leases: list[weakref.ref[_Lease]] = []
        self._capacities = weakref.WeakKeyDictionary[PagedKvCache, Capacity]()

    def __reduce__(self) -> tuple:
        """A copy of the model starts without a pool."""
        return PoolManager, tuple(getattr(self, field.name) for field in fields(self))

    @property
    def latest(self) -> PagedKvCache | None:
        if self._latest is not None:
            self.collect(self._latest)
        return self._latest

    def lease(self, capacity: Capacity) -> _Lease:
        lease = _Lease(self.get(capacity), [])
        self._leases.append(weakref.ref(lease))
        return lease

    def get(self, capacity: Capacity) -> PagedKvCache:
        """Returns a pool with this capacity, though one of fixed size may run out of pages."""
        pool, model = self.latest, self.model
        layers = inspect_model(model).layers
        wanted = layers, model.dtype, model.device
        if pool is not None and (pool.layers, pool.dtype, pool.device) == wanted:
            is_available = self._has_fixed_size or not pool.request_ids
            if is_available and self.make_room(pool, capacity, new_rows=capacity.rows):
                return pool
        # The old pool is freed first, because the two may not fit side by side.
        pool = self._latest = None
        rows, length, chunk = capacity
        options: dict[str, Any] = {
            "page_size": self.page_size,
            "keep_every_page": self.keep_every_page,
        }
        if self._has_fixed_size:
            options |= {"num_pages": self.num_pages, "memory": self.memory}
            options["max_slots"] = max(rows, _SHARED_POOL_SLOTS)
            options["max_seq_len"] = max(length, context_length(model) or 0)
        else:
            options |= {"max_slots": rows, "max_seq_len": length, "max_step_tokens": rows * chunk}
            # A beam that is forked copies its last page.
            pages = rows * (ceil_div(length, self.page_size) + 1)
            options["num_pages"] = min(pages, LayerGroups(layers, **options).max_pages(rows))
        pool = new_pool(model, kernels=self.kernels, **options)
        self._capacities[pool] = capacity
        self._latest = pool
        return pool

    def make_room(self, pool: PagedKvCache, capacity: Capacity, new_rows: int) -> bool:
        """Tells whether the pool has this capacity. One of fixed size is widened until it does."""
        if not self._has_fixed_size:
            rows, length, chunk = self._capacities[pool]
            fits_chunk = self.keep_every_page or chunk >= capacity.chunk
            return rows >= capacity.rows and length >= capacity.length and fits_chunk
        slots = min(_grown(pool.max_slots, len(pool.request_ids) + new_rows), MAX_ROWS)
        length = _grown(pool.max_seq_len, capacity.length)
        if (slots, length) != (pool.max_slots, pool.max_seq_len):
            with inference():
                pool.widen(slots, length)
        return True

    def collect(self, pool: PagedKvCache) -> None:
        """Rows go back only through here, whether their cache was dropped, cut down or broken."""
        with lock_of(self.model.config), inference():
            leases = [lease for reference in self._leases if (lease := reference())]
            self._leases = [weakref.ref(lease) for lease in leases]
            for request_id in set(pool.request_ids).difference(*(each.ids for each in leases)):
                pool.release(request_id)


def _grown(size: int, needed: int) -> int:
    """A size at least doubles, so that a growing cache does not move at every step."""
    return size if size >= needed else max(needed, 2 * size)


@dataclass(eq=False)
class _PaddingMask:
    """A cache and its layers share this. It counts padding, as transformers does."""

    is_real: Tensor  # [rows, columns] on the host


class _PagedLayer(CacheLayerMixin):
    """Stores nothing, because the attention function appends keys and values as it attends."""

    is_croppable = True
    is_sliding = False

    def __init__(self, mask: _PaddingMask) -> None:
        super().__init__()
        self._mask = mask

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_seq_length(self) -> int:
        return self._mask.is_real.shape[1]

    def get_max_length(self) -> int:
        return -1


class _RecurrentLayer(LinearAttentionLayer, _PagedLayer):
    """Keeps state by row, as transformers does. The model's layer may attend as well."""

    is_compileable = False
    get_seq_length = _PagedLayer.get_seq_length

    def __init__(self, mask: _PaddingMask, number_of_states: int) -> None:
        _PagedLayer.__init__(self, mask)
        LinearAttentionLayer.__init__(self, number_of_states)


class PagedCache(Cache):
    """Each row is a request in a `PagedKvCache`.

    The cache has no dense keys or values, and holds its pages until its last reference is dropped.
    """

    def __init__(self, pools: PoolManager, rows: int) -> None:
        self.model = pools.model
        self._info = inspect_model(pools.model)
        self._mask = _PaddingMask(torch.ones(rows, 0, dtype=torch.bool, device="cpu"))
        super().__init__(layers=self._new_layers())
        self._pools = pools
        self._lease: _Lease  # `open` sets it.
        self._dirty = False

    @property
    def pool(self) -> PagedKvCache:
        return self._lease.pool

    @property
    def batch_size(self) -> int:
        return len(self._mask.is_real)

    def open(self, capacity: Capacity) -> None:
        """Takes empty rows in a pool with this capacity."""
        with lock_of(self.model.config), inference():
            rows = max(capacity.rows, self.batch_size)
            self._lease = self._pools.lease(capacity._replace(rows=rows))
            for _ in range(self.batch_size):
                self._lease.ids.append(self.pool.acquire(next(self._pools.request_ids)).request_id)

    def reserve(self, capacity: Capacity) -> None:
        with lock_of(self.model.config), self._changing():
            self._reserve(capacity)

    def release(self) -> None:
        """Frees the pages now, because a traceback may keep the cache alive for long."""
        if hasattr(self, "_lease"):
            self._lease.ids = []
            self._pools.collect(self.pool)

    def run(
        self,
        forward: Callable[[], Result],
        rows: int,
        tokens: int,
        mask: Tensor | None,
        linears: Sequence[torch.nn.Linear],
    ) -> Result:
        """Takes pages for the next `tokens` columns, and serves the attention of `forward`."""
        self._check_alive()
        is_real = self._checked_mask(rows, tokens, mask)
        with lock_of(self.model.config), self._changing():
            self._reserve(Capacity(rows, is_real.shape[1], tokens))
            attention = self._start_step(is_real[:, -tokens:])
            config, check = self.model.config, MaskCheck.VALUES
            result = run_paged(config, attention, forward, mask_check=check, linears=linears)
            self._mask.is_real = is_real
        return result

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if (attention := current_attention()) is None:
            raise ValueError("a slotwise cache works only in the attached model that made it")
        return attention.update(key_states, value_states, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` columns."""
        change = int(tokens_to_remove)
        self._check_crop(change)
        with lock_of(self.model.config), self._changing():
            for layer in self._recurrent_layers():
                if layer.record_past:  # Even a crop of nothing drops what was recorded.
                    layer.crop(change)
            if change:
                self._truncate(change)

    def reset(self) -> None:
        with lock_of(self.model.config), self._changing():
            self.layers = self._new_layers()
            self._truncate(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(self.batch_size, device="cpu")
        self.batch_select_indices(rows.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        """A row's first child takes over its slot, and the others fork it."""
        rows = torch.arange(self.batch_size, device="cpu")
        parents = rows[torch.as_tensor(indices, device="cpu")]
        with lock_of(self.model.config), self._changing():
            self._reserve(Capacity(len(parents), self._mask.is_real.shape[1]))
            self._lease.ids = ids = [self._lease.ids[parent] for parent in parents.tolist()]
            self._pools.collect(self.pool)
            taken = set()
            for row, parent in enumerate(ids):
                if parent in taken:
                    ids[row] = next(self._pools.request_ids)
                    self._allocating(self.pool.fork, parent, ids[row])
                taken.add(parent)
            self._mask.is_real = self._mask.is_real[parents]
            for layer in self._recurrent_layers():
                layer.reorder_cache(cast(torch.LongTensor, parents))

    def __deepcopy__(self, memo: dict) -> "PagedCache":
        if current_attention() is None:  # A hook may copy the cache in a pass, while it is dirty.
            self._check_alive()
        twin = PagedCache(self._pools, self.batch_size)
        twin.open(Capacity(self.batch_size, self.pool.max_seq_len, self._croppable_tokens()))
        twin._mask.is_real = self._mask.is_real
        twin.layers = copy.deepcopy(self.layers, {id(self._mask): twin._mask})
        with lock_of(self.model.config), twin._changing():
            twin._copy_rows(self._lease)
        return twin

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """The caller takes the lock, because Ctrl-C can stop a generator from releasing it."""
        self._check_alive()
        self._pools.collect(self.pool)
        try:
            self._dirty = True
            with inference():
                yield
            self._dirty = False
        finally:
            self._recover_if_dirty()

    def _recover_if_dirty(self) -> None:
        """Half-changed rows cannot be recomputed here, so only the pool is recovered."""
        if self._dirty:
            self.release()

    def _check_alive(self) -> None:
        with lock_of(self.model.config):
            self._recover_if_dirty()
        if not self._lease.ids:
            raise ValueError("this cache gave up its pages when an earlier call failed")

    def _new_layers(self) -> list[Any]:
        mask = self._mask
        return [
            _RecurrentLayer(mask, each.number_of_states)
            if is_recurrent(each)
            else _PagedLayer(mask)
            for each in empty_layers(self.model.config)
        ]

    def _recurrent_layers(self) -> list[_RecurrentLayer]:
        return [layer for layer in self.layers if isinstance(layer, _RecurrentLayer)]

    def _reserve(self, capacity: Capacity) -> None:
        """Moves the rows to a larger pool if this one cannot be given the capacity."""
        if self._pools.make_room(self.pool, capacity, new_rows=capacity.rows - self.batch_size):
            return
        old, length = self._lease, _grown(self.pool.max_seq_len, capacity.length)
        self.open(Capacity(capacity.rows, length, max(capacity.chunk, self._croppable_tokens())))
        self._copy_rows(old)

    def _croppable_tokens(self) -> int:
        """Counts the tokens that a crop can take back, which a row holds beyond its window."""
        with lock_of(self.model.config), inference():
            rows = zip(self._lease.ids, self._mask.is_real.sum(1).tolist(), strict=True)
            return max(1, *(length - self.pool.shortest_cut(row) for row, length in rows))

    def _allocating(self, call: Callable[..., Result], *args: Any) -> Result:
        """Idle rows keep their last step's pages for a crop, but only while the pool has room."""
        try:
            return call(*args)
        except OutOfPages:
            self.pool.free_expired_pages()
        return call(*args)

    def _start_step(self, is_real: Tensor) -> Attention:
        counts = zip(self._lease.ids, is_real.sum(1).tolist(), strict=True)
        new_tokens = {request_id: count for request_id, count in counts if count}
        if not new_tokens:
            return Attention()
        real = None if is_real.all() else is_real.flatten().nonzero()[:, 0].to(self.pool.device)
        step = self._allocating(self._step, new_tokens)
        return StepAttention(step, self._info.layers, self._info.expansions, self.pool.dtype, real)

    def _step(self, new_tokens: dict[int, int]) -> Step:
        if max(new_tokens.values()) > 1:
            return self.pool.step(new_tokens)
        self.pool.set_decoding(list(new_tokens))
        return self.pool.decode_step()

    def _truncate(self, end: int) -> None:
        self._mask.is_real = self._mask.is_real[:, :end]
        lengths = self._mask.is_real.sum(1).tolist()
        for request_id, length in zip(self._lease.ids, lengths, strict=True):
            self.pool.truncate(request_id, length)

    def _copy_rows(self, source: _Lease) -> None:
        for old, new in zip(source.ids, self._lease.ids, strict=True):
            if source.pool is self.pool:
                self.pool.release(new)
                self._allocating(self.pool.fork, old, new)
            else:
                self.pool.copy_request(source.pool, old, new)

    def _check_crop(self, change: int) -> None:
        """This runs before anything changes, so that the cache survives a refusal."""
        self._check_alive()
        if change > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {change}")
        if not change:
            return
        if not all(layer.record_past for layer in self._recurrent_layers()):
            raise UnsupportedFeature(
                "cropping recurrent state that was not recorded",
                "call the cache's activate_past_recording first",
            )
        lengths = self._mask.is_real[:, :change].sum(1).tolist()
        with lock_of(self.model.config), inference():
            shortest = list(map(self.pool.shortest_cut, self._lease.ids))
        if any(0 < length < least for length, least in zip(lengths, shortest, strict=True)):
            raise UnsupportedFeature(
                f"a crop of {-change:,} tokens, into pages that a window or chunk has given back",
                "attach with keep_every_page=True",
            )

    def _checked_mask(self, rows: int, tokens: int, mask: Tensor | None) -> Tensor:
        """Returns what `is_real` will be once the new columns are in."""
        past = self._mask.is_real
        if rows != self.batch_size:
            raise ValueError(f"the cache has {self.batch_size} rows, but the input has {rows}")
        shape = (rows, past.shape[1] + tokens)
        if mask is None:
            mask = past.new_ones(shape)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise UnsupportedFeature("a custom attention mask")
        if mask.shape != shape:
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, expected {shape}")
        is_real = mask.to("cpu", torch.bool, copy=True)
        self._info.check_length(shape[1])
        if not torch.equal(is_real[:, :-tokens], past):
            raise UnsupportedFeature("an attention mask that changes for tokens already cached")
        if not (is_real[:, :-1] & ~is_real[:, 1:]).any():  # No padding follows a real token.
            return is_real
        if (is_real.any(1) & ~is_real[:, -1]).any():
            raise UnsupportedFeature("right padding", 'tokenize with padding_side="left"')
        # transformers counts such padding as part of the window, and we do not store it.
        if any(layer.reach and layer.reach < shape[1] for layer in self._info.layers):
            raise UnsupportedFeature("padding between tokens under a sliding window or in chunks")
        return is_real
