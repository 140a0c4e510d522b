"""A transformers `Cache` whose rows are slots of a `PagedKvCache`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from transformers.cache_utils import Cache

from slotwise.kvcache import OutOfPages, PagedKvCache, Step
from slotwise.kvcache.cache import parts_of
from slotwise.kvcache.copying import copy_request
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import (
    Attention,
    current_attention,
    inference,
    lock_of,
    run_paged,
)
from slotwise.serving.hf.cache_layers import Columns, StateLayer, new_layers
from slotwise.serving.hf.inspection import kv_shape
from slotwise.serving.hf.masks import Evidence
from slotwise.serving.hf.pools import Demand, Lease, Pools
from slotwise.serving.hf.step_attention import PaddingAttention, StepAttention

Result = TypeVar("Result")


class PagedCache(Cache):
    """What `generate` holds on an attached model. Its pages go with the last reference."""

    def __init__(self, pools: Pools, rows: int) -> None:
        self._columns = Columns(rows)
        self._shape = kv_shape(pools.model)
        super().__init__(layers=new_layers(pools.model.config, self._columns))
        self.model = pools.model
        self._pools = pools
        self._lease: Lease  # from `open`

    @property
    def pool(self) -> PagedKvCache:
        return self._lease.pool

    @property
    def batch_size(self) -> int:
        return len(self._columns.real)

    @property
    def _state_layers(self) -> list[StateLayer]:
        return [layer for layer in self.layers if isinstance(layer, StateLayer)]

    def open(self, demand: Demand) -> None:
        """Takes empty rows in a pool that lets them grow so far."""
        with lock_of(self.model.config), inference():
            pool = self._pools.take(demand._replace(rows=max(demand.rows, self.batch_size)))
            self._lease = self._pools.lease(pool)
            for _ in range(self.batch_size):
                self._lease.ids.append(pool.acquire(next(self._pools.ids)).request_id)

    def run(
        self, forward: Callable[[], Result], rows: int, tokens: int, mask: torch.Tensor | None
    ) -> Result:
        """Takes pages for the next `tokens` columns, and serves the attention of `forward`."""
        self._check_alive()
        real = self._check_mask(rows, tokens, mask)
        return self._safely(partial(self._run, forward, real, tokens))

    def reserve(self, demand: Demand) -> None:
        self._safely(partial(self._reserve, demand))

    def give_up(self) -> None:
        """Frees the pages now, since a traceback may keep the cache alive for long."""
        if hasattr(self, "_lease"):
            self._lease.ids = []
            self._pools.collect(self.pool)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if (attention := current_attention()) is None:
            raise ValueError("a slotwise cache works only in the attached model that made it")
        return attention.update(key_states, value_states, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` columns."""
        change = int(tokens_to_remove)
        self._check_crop(change)
        self._safely(partial(self._crop, change))

    def reset(self) -> None:
        self._safely(self._reset)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(self._row_numbers().repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        parents = self._row_numbers()[torch.as_tensor(indices, device="cpu")]
        self._safely(partial(self._select, parents))

    def __deepcopy__(self, memo: dict) -> "PagedCache":
        self._check_alive()
        twin = PagedCache(self._pools, self.batch_size)
        twin.open(Demand(self.batch_size, self.pool.max_seq_len, self._last_step()))
        twin._columns.real = self._columns.real
        twin.layers = copy.deepcopy(self.layers, {id(self._columns): twin._columns})
        twin._safely(partial(twin._copy_rows, self._lease))
        return twin

    def _safely(self, change: Callable[[], Result]) -> Result:
        """Every change goes through here. One that fails may leave rows or layers half done."""
        self._check_alive()
        with lock_of(self.model.config), inference():
            self._pools.collect(self.pool)
            try:
                return change()
            except BaseException:
                self._lease.ids = []  # before any call, which a second Ctrl-C could stop
                self.give_up()
                raise

    def _check_alive(self) -> None:
        if not self._lease.ids:
            raise ValueError("this cache gave up its pages when an earlier call failed")

    def _run(self, forward: Callable[[], Result], real: torch.Tensor, tokens: int) -> Result:
        self._reserve(Demand(len(real), real.shape[1], tokens))
        attention = self._start_step(real[:, -tokens:])
        result = run_paged(self.model.config, attention, forward, masks=Evidence.VALUES)
        self._columns.real = real
        return result

    def _reserve(self, demand: Demand) -> None:
        """Moves to a larger pool if this one cannot be made to serve."""
        if self._pools.make_room(self.pool, demand, new_rows=demand.rows - self.batch_size):
            return
        length = self.pool.max_seq_len
        if demand.length > length:
            length = max(demand.length, 2 * length)  # a draft model asks again and again
        old = self._lease
        self.open(demand._replace(length=length, step=max(demand.step, self._last_step())))
        self._copy_rows(old)

    def _last_step(self) -> int:
        """The tokens that a crop can still take back, which a row holds beyond its window."""
        with lock_of(self.model.config), inference():
            rows = zip(self._lease.ids, self._columns.real.sum(1).tolist(), strict=True)
            return max(1, *(length - self.pool.shortest_cut(row) for row, length in rows))

    def _taking_pages(self, call: Callable[..., Result], *args: Any) -> Result:
        """Idle rows keep their last step's pages for a crop, but only while the pool has room."""
        try:
            return call(*args)
        except OutOfPages:
            parts_of(self.pool)[0].expire()
        return call(*args)

    def _crop(self, change: int) -> None:
        for layer in self._state_layers:
            if layer.record_past:  # a crop of nothing drops what was recorded
                layer.crop(change)
        if change:
            self._keep_columns(change)

    def _reset(self) -> None:
        self.layers = new_layers(self.model.config, self._columns)
        self._keep_columns(0)

    def _keep_columns(self, end: int) -> None:
        self._columns.real = self._columns.real[:, :end]
        lengths = self._columns.real.sum(1).tolist()
        for request_id, length in zip(self._lease.ids, lengths, strict=True):
            self.pool.truncate(request_id, length)

    def _select(self, parents: torch.Tensor) -> None:
        """A row's first heir takes its slot, and the others fork it."""
        self._reserve(Demand(len(parents), len(self._columns)))
        ids = [self._lease.ids[parent] for parent in parents.tolist()]
        self._lease.ids = ids
        self._pools.collect(self.pool)
        inherited = set()
        for row, parent in enumerate(ids):
            if parent in inherited:
                ids[row] = next(self._pools.ids)
                self._taking_pages(self.pool.fork, parent, ids[row])
            inherited.add(parent)
        self._columns.real = self._columns.real[parents]
        for layer in self._state_layers:
            layer.reorder_cache(cast(torch.LongTensor, parents))

    def _row_numbers(self) -> torch.Tensor:
        return torch.arange(self.batch_size, device="cpu")

    def _copy_rows(self, source: Lease) -> None:
        for old, new in zip(source.ids, self._lease.ids, strict=True):
            if source.pool is self.pool:
                self.pool.release(new)
                self._taking_pages(self.pool.fork, old, new)
            else:
                copy_request(source.pool, old, self.pool, new)

    def _check_crop(self, change: int) -> None:
        """Before anything changes, so that a refusal costs the cache nothing."""
        self._check_alive()
        if change > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {change}")
        if not change:
            return
        if not all(layer.record_past for layer in self._state_layers):
            raise UnsupportedFeature(
                "cropping recurrent state that was not recorded",
                "call the cache's activate_past_recording first",
            )
        lengths = self._columns.real[:, :change].sum(1).tolist()
        with lock_of(self.model.config), inference():
            shortest = list(map(self.pool.shortest_cut, self._lease.ids))
        if any(0 < length < least for length, least in zip(lengths, shortest, strict=True)):
            raise UnsupportedFeature(
                f"a crop of {-change:,} tokens, into pages that a window or chunk has given back",
                "attach with keep_every_page=True",
            )

    def _check_mask(self, rows: int, tokens: int, mask: torch.Tensor | None) -> torch.Tensor:
        """Which columns are real once the new ones are in: [rows, columns] on the host."""
        past = self._columns.real
        if rows != self.batch_size:
            raise ValueError(f"the cache has {self.batch_size} rows, but the input has {rows}")
        shape = (rows, past.shape[1] + tokens)
        if mask is None:
            mask = past.new_ones(shape)
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            raise UnsupportedFeature("a custom attention mask")
        if mask.shape != shape:
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, expected {shape}")
        real = mask.to("cpu", torch.bool, copy=True)
        self._shape.check_length(shape[1])
        if not torch.equal(real[:, :-tokens], past):
            raise UnsupportedFeature("an attention mask that changes for tokens already cached")
        padding_follows_text = real[:, :-1] & ~real[:, 1:]
        if padding_follows_text.any():
            self._check_inner_padding(real)
        return real

    def _check_inner_padding(self, real: torch.Tensor) -> None:
        if (real.any(1) & ~real[:, -1]).any():
            raise UnsupportedFeature("right padding", 'tokenize with padding_side="left"')
        # transformers counts such padding as part of the window, and we do not store it.
        if self._shape.shortest_reach and real.shape[1] > self._shape.shortest_reach:
            raise UnsupportedFeature("padding between tokens under a sliding window or in chunks")

    def _start_step(self, real: torch.Tensor) -> Attention:
        counts = zip(self._lease.ids, real.sum(1).tolist(), strict=True)
        new_tokens = {request_id: count for request_id, count in counts if count}
        if not new_tokens:
            return PaddingAttention()
        real_tokens = None if real.all() else real.flatten().nonzero()[:, 0].to(self.pool.device)
        step = self._taking_pages(self._step, new_tokens)
        return StepAttention(step, self._shape, self.pool.dtype, real_tokens)

    def _step(self, new_tokens: dict[int, int]) -> Step:
        if max(new_tokens.values()) > 1:
            return self.pool.step(new_tokens)
        self.pool.set_decoding(list(new_tokens))
        return self.pool.decode_step()
