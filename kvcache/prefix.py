"""Keep the pages of prompts, so that a later prompt which starts alike need not compute them."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from slotwise.kvcache.cache import PagedKvCache
from slotwise.kvcache.transfer import read_back, upload

# What comes before a page (a namespace, or the serial of the page before), and its tokens.
_Key = tuple[Hashable, bytes]


class _Entry(NamedTuple):
    serial: int  # never reused, so nothing can come to follow the wrong page
    handle: int


class PrefixIndex:
    """Maps whole pages of tokens to handles. A table on the device maps handles to pages.

    Tokens are compared, not only their hashes. K and V also depend on the weights, so give each
    set of weights, such as each version of an adapter, its own `namespace`.

    Indexed pages are out of the pool until evicted, so `clear` an index before you drop it.
    """

    @torch.inference_mode(False)
    def __init__(self, cache: PagedKvCache) -> None:
        self._cache = cache
        self._page_of = torch.zeros_like(cache._table.ref_counts)
        self._vacant_handles = list(range(cache.num_pages))
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()  # least recently used first
        self._serials = itertools.count()

    def __len__(self) -> int:
        """The number of pages indexed."""
        return len(self._entries)

    def reuse(self, request_id: int, tokens: Sequence[int], namespace: Hashable = None) -> int:
        """Start an empty request from the indexed pages of `tokens`, and return its position.

        The last token is always left to compute, since its logits are not kept.
        """
        cache = self._cache
        slot, position = cache._running_slot(request_id)
        if position:
            raise ValueError(f"request {request_id} already has {position} tokens")
        keys = self._find(tokens[: min(len(tokens) - 1, cache.max_seq_len)], namespace)
        if keys:
            self._touch(keys)
            handles = upload([self._entries[key].handle for key in keys], cache.device)
            cache._start_from(slot, self._page_of[handles], len(keys) * cache.page_size)
        return len(keys) * cache.page_size

    def publish(self, request_id: int, tokens: Sequence[int], namespace: Hashable = None) -> None:
        """Index the whole pages of `tokens`, whose K and V the request holds in every layer."""
        cache = self._cache
        slot, position = cache._running_slot(request_id)
        if len(tokens) > position:
            raise ValueError(f"request {request_id} has {position} tokens, not {len(tokens)}")
        keys = self._find(tokens, namespace)
        known, handles = len(keys), []
        for block in itertools.islice(
            self._blocks(tokens), known, known + len(self._vacant_handles)
        ):
            keys.append((self._entries[keys[-1]].serial if keys else (namespace,), block))
            handles.append(self._vacant_handles.pop())
            self._entries[keys[-1]] = _Entry(next(self._serials), handles[-1])
        self._touch(keys)
        if handles:
            pages = self._page_of.new_empty(len(handles))
            row = cache._table.page_table[slot]
            cache._kernels.share_pages(cache._table, row[known : len(keys)], pages)
            self._page_of.index_copy_(0, upload(handles, cache.device).long(), pages)
            cache._ledger.share(slot, len(keys))
            cache._epoch += 1  # a rollback must not enter these pages

    def evict(self, pages: int) -> bool:
        """Drop pages that no request uses, least recently used first, until `pages` are free.

        Returns whether that many are. If they cannot be, nothing is dropped.
        """
        while not self._cache.has_room(pages):
            if not self._entries:
                return False
            unused = self._unused_handles()
            victims = (key for key, entry in self._entries.items() if unused[entry.handle])
            missing = pages - self._cache._ledger.free_pages
            keys = list(itertools.islice(victims, missing))
            if len(keys) < missing:
                return False
            self._drop(keys)
        return True

    def clear(self) -> None:
        self._drop(list(self._entries))

    def _blocks(self, tokens: Sequence[int]) -> Iterator[bytes]:
        size = self._cache.page_size
        whole = np.asarray(tokens, np.int64)[: len(tokens) // size * size]
        return (block.tobytes() for block in whole.reshape(-1, size))

    def _find(self, tokens: Sequence[int], namespace: Hashable) -> list[_Key]:
        keys: list[_Key] = []
        before: Hashable = (namespace,)  # wrapped, so that it cannot equal a serial
        for block in self._blocks(tokens):
            if (before, block) not in self._entries:
                break
            keys.append((before, block))
            before = self._entries[before, block].serial
        return keys

    def _touch(self, keys: list[_Key]) -> None:
        """A prefix's first pages count as the more recent, so that it is evicted from its end."""
        for key in reversed(keys):
            self._entries.move_to_end(key)

    def _unused_handles(self) -> np.ndarray:
        cache = self._cache
        is_taken = np.ones(cache.num_pages, np.int32)
        is_taken[self._vacant_handles] = 0
        ours = upload(is_taken, cache.device)
        others = cache._table.ref_counts.index_add(0, self._page_of, ours, alpha=-1)
        return read_back(others[self._page_of])[0] == 0

    def _drop(self, keys: list[_Key]) -> None:
        cache = self._cache
        handles = [self._entries.pop(key).handle for key in keys]
        self._vacant_handles += handles
        if handles:
            cache._kernels.drop_pages(cache._table, self._page_of[upload(handles, cache.device)])
