"""Prefix caching: keep requests' pages, so that a prompt which starts alike can reuse them."""

import itertools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from slotwise.kernels.paging.fork import share_pages
from slotwise.kernels.paging.release import drop_pages
from slotwise.kvcache.allocator import PageAllocator
from slotwise.kvcache.cache import PagedKvCache
from slotwise.kvcache.transfer import read_back, upload

# A block's parent (a namespace, or the id of the block before it) and its own tokens.
_Key = tuple[Any, bytes]


class PrefixIndex:
    """Maps whole pages of tokens to the pages that hold their K and V.

    Tokens are compared, not only their hashes. K and V also depend on the weights, so give each
    set of weights, such as each version of an adapter, its own `namespace`.

    Indexed pages are out of the pool until evicted, so `clear` an index before you drop it.
    """

    def __init__(self, cache: PagedKvCache) -> None:
        self._allocator = allocator = cache.allocator
        allocator.recover_if_dirty()
        groups = len(allocator.tables)
        self._tree = _PrefixTree(cache.page_size, groups)
        self._groups = [_CachedPages(allocator, group, self._tree) for group in range(groups)]
        for holders, cached in zip(allocator.holders, self._groups, strict=True):
            holders.append(cached)

    def __len__(self) -> int:
        """The number of pages indexed, of the cache's `num_pages`."""
        return len(self._groups[0].handles)

    def reuse(self, request_id: int, tokens: Sequence[int], namespace: Hashable = None) -> int:
        """Start an empty request from the indexed pages of `tokens`, and return its position.

        The last token is always left to compute, since its logits are not kept.
        """
        allocator = self._allocator
        slot = allocator.empty_slot(request_id)
        blocks = self._tree.split(tokens[: min(len(tokens) - 1, allocator.table.max_seq_len)])
        nodes = self._tree.find(blocks, namespace)
        is_hit = np.all([cached.hits(nodes) for cached in self._groups], axis=0)
        del nodes[is_hit.nonzero()[0][-1] :]
        if nodes:
            needed = {cached: cached.in_reach(nodes) for cached in self._groups}
            pages = [cached.pages(list(needed[cached].values())) for cached in self._groups]
            with allocator:
                allocator.fill(slot, pages, len(nodes) * allocator.page_size)
                for cached in self._groups:
                    cached.pin(slot, list(needed[cached].items()))
        return len(nodes) * allocator.page_size

    def publish(self, request_id: int, tokens: Sequence[int], namespace: Hashable = None) -> None:
        """Index the whole pages of `tokens`, whose K and V the request has stored in every layer.

        It may have finished, if it was told to `keep_pages`.
        """
        slot, position = self._allocator.running_slot(request_id, or_kept=True)
        if len(tokens) > position:
            raise ValueError(f"request {request_id} has {position} tokens, not {len(tokens)}")
        blocks = self._tree.split(tokens)
        hash(namespace)  # A TypeError must come before any change.
        with self._allocator:
            nodes = self._tree.find(blocks, namespace, add=True)
            for cached in self._groups:
                cached.add(slot, nodes)
            if nodes:
                self._tree.prune(nodes[-1])

    def evict(self, pages: int) -> bool:
        """Drop pages that no request uses, least recently used first, until there is room.

        Returns whether `has_room(pages)` holds. If it cannot, nothing is dropped.
        """
        allocator = self._allocator
        while not allocator.has_room(pages):
            with allocator:
                for cached in self._groups:
                    cached.unpin_dropped()
            chosen = []
            for cached, missing in zip(self._groups, allocator.bounds.missing(pages), strict=True):
                chosen.append(cached.evictable(missing))
                if len(chosen[-1]) < missing:
                    return False
            with allocator:
                for cached, nodes in zip(self._groups, chosen, strict=True):
                    cached.drop(nodes)
        return True

    def clear(self) -> None:
        with self._allocator:
            for cached in self._groups:
                cached.unpin_all()
                cached.drop(list(cached.handles))


class _PrefixTree:
    """Gives each block of tokens a node id, which stands for it and all the tokens before it.

    The tree keeps only the nodes that lead to a cached one. No id is reused, so no node can
    come to follow a wrong parent.
    """

    def __init__(self, page_size: int, groups: int) -> None:
        self._page_size = page_size
        self.handles: list[dict[int, int]] = [{} for _ in range(groups)]  # of the cached nodes
        self._nodes: dict[_Key, int] = {}  # The rest is rebuilt from this after an interrupt.
        self._keys: dict[int, _Key] = {}
        self._num_children: Counter[Hashable] = Counter()
        self._new_ids = itertools.count()

    def split(self, tokens: Sequence[int]) -> np.ndarray:
        """The whole blocks of `tokens`, one in each row."""
        size = self._page_size
        return np.asarray(tokens, np.int64)[: len(tokens) // size * size].reshape(-1, size)

    def find(self, blocks: np.ndarray, namespace: Hashable, add: bool = False) -> list[int]:
        """The nodes of the leading `blocks` that have one."""
        nodes: list[int] = []
        for block in blocks:
            # The namespace is wrapped, so that it cannot equal a node id.
            key = nodes[-1] if nodes else (namespace,), block.tobytes()
            if key not in self._nodes:
                if not add:
                    break
                self._nodes[key] = node = next(self._new_ids)
                self._keys[node] = key
                self._num_children[key[0]] += 1
            nodes.append(self._nodes[key])
        return nodes

    def prune(self, node: int) -> None:
        """Forget this node and its ancestors, as far as they lead to none that is cached."""
        while node in self._keys and not self._num_children[node]:
            if any(node in cached for cached in self.handles):
                return
            key = self._keys.pop(node)
            del self._nodes[key]
            node = key[0]
            self._num_children[node] -= 1
            if not self._num_children[node]:
                del self._num_children[node]

    def rebuild(self) -> None:
        self._keys = {node: key for key, node in self._nodes.items()}
        self._num_children = Counter(parent for parent, _ in self._nodes)
        for node in list(self._keys):
            self.prune(node)


class _CachedPages:
    """One layer group's cached pages, and the order in which they are evicted.

    The host never learns a page's number. It knows a node's handle, which `_page_of` maps to the
    page on the device. A handle is entered after its page is written, and goes before the page.

    A slot pins the cached pages that it uses, and a page joins the LRU queue when its last pin
    goes, so eviction never has to pass over pages in use. A pin is made after the slot takes the
    page and goes before the slot drops it. So an interrupt can lose a pin but leave no false one,
    and the device's reference counts have the last word.
    """

    @torch.inference_mode(False)
    def __init__(self, allocator: PageAllocator, group: int, tree: _PrefixTree) -> None:
        table = allocator.tables[group]
        # The allocator holds this object, and a cycle would keep a dropped cache's memory.
        self._allocator: PageAllocator = weakref.proxy(allocator)
        self._group, self._tree = group, tree
        self._reach, self._page_size, self._expires = table.reach, table.page_size, table.expires
        self.handles = tree.handles[group]  # by node
        self._vacant_handles = list(range(table.num_pages))
        self._page_of = torch.zeros_like(table.ref_counts)
        self._own_counts = torch.zeros_like(table.ref_counts)  # the index's part of `ref_counts`
        self._lru: OrderedDict[int, None] = OrderedDict()  # the nodes that no slot pins
        self._pins: dict[int, list[tuple[int, int]]] = {}  # by slot: (column, node), sorted
        self._pin_counts: Counter[int] = Counter()
        self._published: dict[int, list[int]] = {}  # by slot: the nodes that it last published

    def pages(self, nodes: list[int]) -> torch.Tensor:
        return self._page_of[upload([self.handles[node] for node in nodes], self._page_of.device)]

    def in_reach(self, nodes: list[int]) -> dict[int, int]:
        """The nodes of a prefix that the tokens after it see, by their page table columns."""
        first = self._reach.first_page(len(nodes) * self._page_size, self._page_size)
        return dict(enumerate(nodes[first:], first))

    def hits(self, nodes: list[int]) -> np.ndarray:
        """For each number of leading nodes from 0 on, whether all in its reach are cached."""
        gaps = np.cumsum([0, *(node not in self.handles for node in nodes)])
        lengths = np.arange(len(gaps)) * self._page_size
        return gaps == gaps[self._reach.first_page(lengths, self._page_size)]

    def add(self, slot: int, nodes: list[int]) -> None:
        """Cache the slot's pages for those of its leading `nodes` that have none."""
        allocator, table = self._allocator, self._allocator.tables[self._group]
        first = allocator.bounds.full_pages(self._group, slot).start
        missing = (pair for pair in enumerate(nodes[first:], first) if pair[1] not in self.handles)
        if new := dict(itertools.islice(missing, len(self._vacant_handles))):
            allocator.mark_shared(slot, max(new) + 1)
            handles = [self._vacant_handles.pop() for _ in new]
            columns, targets = upload([list(new), handles], allocator.device).long()
            pages = self._page_of.new_empty(len(new))
            share_pages.using(allocator.kernels)(table, table.page_table[slot, columns], pages)
            self._page_of.index_copy_(0, targets, pages)
            self._own_counts.index_add_(0, pages, torch.ones_like(pages))
            self.handles.update(zip(new.values(), handles, strict=True))
            self.pin(slot, list(new.items()))
        self._published[slot] = nodes[first:]
        self._touch(self._published[slot])

    def evictable(self, count: int) -> list[int]:
        """Up to `count` nodes whose pages nothing else holds, least recently used first."""
        if len(self._lru) < count:  # This spares a wait for the device.
            return []
        ref_counts = self._allocator.tables[self._group].ref_counts
        found: list[int] = []
        candidates, batch = iter(self._lru), count
        while len(found) < count and (nodes := list(itertools.islice(candidates, batch))):
            pages = self.pages(nodes)
            (others,) = read_back(ref_counts[pages] - self._own_counts[pages])
            found += itertools.compress(nodes, others == 0)
            batch *= 2
        return found[:count]

    def drop(self, nodes: list[int]) -> None:
        if not nodes:
            return
        pages = self.pages(nodes)
        for node in nodes:
            self._vacant_handles.append(self.handles.pop(node))
            del self._lru[node]
            self._tree.prune(node)
        self._own_counts.index_add_(0, pages, torch.full_like(pages, -1))
        drop_pages.using(self._allocator.kernels)(self._allocator.tables[self._group], pages)

    def pin(self, slot: int, pins: list[tuple[int, int]]) -> None:
        self._pins[slot] = sorted(self._pins.get(slot, []) + pins)
        for _, node in pins:
            self._pin_counts[node] += 1
            self._lru.pop(node, None)

    def fork(self, parent: int, slot: int) -> None:
        self.pin(slot, self._pins.get(parent, []))

    def unpin(self, slot: int, kept: range) -> None:
        pins = self._pins.get(slot)
        if pins and not (pins[0][0] in kept and pins[-1][0] in kept):
            self._pins[slot] = [(column, node) for column, node in pins if column in kept]
            for node in self._in_eviction_order([n for column, n in pins if column not in kept]):
                self._pin_counts[node] -= 1
                if not self._pin_counts[node]:
                    del self._pin_counts[node]
                    self._lru[node] = None
            # Where the slot computed a page that was cached already, the index has another copy.
            self._touch(self._published.get(slot, []))
        if not kept:
            self._pins.pop(slot, None)
            self._published.pop(slot, None)

    def unpin_dropped(self) -> None:
        """The device drops pages by itself too, when it retires a slot or moves its window."""
        for slot in list(self._pins):
            self.unpin(slot, self._allocator.bounds.full_pages(self._group, slot))

    def unpin_all(self) -> None:
        for slot in list(self._pins):
            self.unpin(slot, range(0))

    def rebuild(self) -> torch.Tensor:
        """Rebuild all else from the handles and the pins, and return the cached pages."""
        self._vacant_handles = sorted(set(range(len(self._page_of))) - set(self.handles.values()))
        self._pin_counts = Counter(node for pins in self._pins.values() for _, node in pins)
        cached = (node for node in [*self._lru, *self.handles] if node in self.handles)
        self._lru = OrderedDict.fromkeys(node for node in cached if node not in self._pin_counts)
        self._tree.rebuild()
        pages = self.pages(list(self.handles))
        self._own_counts.copy_(pages.bincount(minlength=len(self._own_counts)))
        return pages

    def _touch(self, nodes: list[int]) -> None:
        for node in self._in_eviction_order(nodes):
            if node in self._lru:
                self._lru.move_to_end(node)

    def _in_eviction_order(self, nodes: list[int]) -> list[int]:
        """A prefix is evicted from its end, but under a window its end is all that a hit needs."""
        return nodes if self._expires else nodes[::-1]
