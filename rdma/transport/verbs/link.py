"""The verbs transport: one-sided READs, many in flight, spread over the rails that work."""

import logging
import mmap
import time
from collections import deque
from collections.abc import Sequence

from slotwise.rdma import protocol
from slotwise.rdma.errors import LinkLost, NoVerbs
from slotwise.rdma.transport.channel import Channel, Deadline
from slotwise.rdma.transport.link import Read
from slotwise.rdma.transport.memory import Memory, own_pages
from slotwise.rdma.transport.verbs.devices import Device
from slotwise.rdma.transport.verbs.handshake import Regions, RemoteFiles, shake_hands
from slotwise.rdma.transport.verbs.queue_pair import DEPTH, QueuePair

CHUNK_BYTES = 4 << 20  # the server's own limit is not on the wire; 8 MiB is the least we know of
_RAIL_WINDOW_BYTES = 64 << 20
_PROBE_NAP = 0.001
_STATUSES = {5: "the link is down", 10: "the server refused access", 12: "the server is silent"}
log = logging.getLogger("slotwise.rdma")

# One READ, which lies within one region at each end: the read that it is part of, its length,
# its offset in the read's memory, the server's region, and its offset in that.
Chunk = tuple[Read, int, int, int, int]


class _Rail:
    def __init__(self, pair: QueuePair, regions: Regions) -> None:
        self.pair = pair
        self.regions = regions
        self.posted: deque[Chunk] = deque()
        self.load = 0  # bytes posted

    def post(self, chunk: Chunk) -> None:
        read, length, target, region, source = chunk
        self.posted.append(chunk)
        self.load += length
        base, rkey = self.regions[region]
        memory, pair = read.memory, self.pair
        lkey = memory.lkeys[pair.device][target // memory.piece_bytes]
        pair.post_read(memory.address + target, length, lkey, base + source, rkey)


class VerbsLink:
    """`post` and `poll` never block, so any thread may call them, one at a time."""

    def __init__(
        self,
        channel: Channel,
        devices: Sequence[Device | None],
        offer: protocol.Offer | None,
        spans: Sequence[range],
        deadline: Deadline,
    ) -> None:
        self._channel = channel
        self._files = RemoteFiles(spans, offer)
        self.rails = [_Rail(*each) for each in shake_hands(channel, devices, offer, self._files)]
        self._chunk_bytes = min(CHUNK_BYTES, *(rail.pair.port.max_message for rail in self.rails))
        self._backlog: deque[Chunk] = deque()
        self._bytes_due: dict[Read, int] = {}  # of reads in several chunks
        self.heard_at = 0.0
        self._probe(deadline)
        self.window_bytes = _RAIL_WINDOW_BYTES * len(self.rails)
        self.window_reads = DEPTH * len(self.rails)

    def post(self, reads: list[Read]) -> None:
        for read in reads:
            chunk = self._chunk(read, 0)
            self._backlog.append(chunk)
            if (cut := chunk[1]) < read.length:
                self._bytes_due[read] = read.length
                while cut < read.length:
                    self._backlog.append(chunk := self._chunk(read, cut))
                    cut += chunk[1]
        self._dispatch()

    def poll(self) -> list[Read]:
        ended: list[Read] = []
        for rail in tuple(self.rails):
            try:
                if rail.posted:
                    self._collect(rail, ended)
            except NoVerbs as fault:
                self._retire(rail, fault)
        if self._backlog:
            self._dispatch()
        return ended

    def check_peer(self) -> None:
        """A server's end shows on its connection long before a READ gives up."""
        if self._channel.hung_up():
            raise LinkLost("the peer closed the connection")

    def close(self) -> None:
        while self.rails:
            self.rails.pop().pair.close()
        self._channel.close()

    def _chunk(self, read: Read, offset: int) -> Chunk:
        """The longest READ that can start `offset` bytes into `read`."""
        files, ours, target = self._files, read.memory.piece_bytes, read.target + offset
        theirs = files.piece_bytes
        piece, source = divmod(read.source + offset - files.spans[read.region].start, theirs)
        length = min(read.length - offset, self._chunk_bytes, theirs - source, ours - target % ours)
        return read, length, target, files.first_regions[read.region] + piece, source

    def _dispatch(self) -> None:
        backlog, rails = self._backlog, self.rails
        while backlog:
            rail = rails[0] if len(rails) == 1 else min(rails, key=_busyness)
            if len(rail.posted) >= DEPTH:
                return
            try:
                rail.post(backlog.popleft())
            except NoVerbs as fault:
                self._retire(rail, fault)

    def _collect(self, rail: _Rail, ended: list[Read]) -> None:
        if completions := rail.pair.poll():
            self.heard_at = time.monotonic()
        for completion in completions:
            if status := completion.status:
                raise NoVerbs(f"{_STATUSES.get(status, 'a read failed')} (status {status})")
            read, length, _, _, _ = rail.posted.popleft()
            rail.load -= length
            if length < read.length and (due := self._bytes_due.pop(read) - length):
                self._bytes_due[read] = due
            else:
                ended.append(read)

    def _retire(self, rail: _Rail, fault: NoVerbs) -> None:
        """Close a failed rail, and only then hand its chunks to the others."""
        rail.pair.close()
        self.rails.remove(rail)
        if not self.rails:
            raise LinkLost(f"{rail.pair.device.name}: {fault}")
        log.warning("%s: %s; its reads move to the other rails", rail.pair.device.name, fault)
        self._backlog.extendleft(reversed(rail.posted))

    def _probe(self, deadline: Deadline) -> None:
        """Read a byte on each rail: queue pairs connect across a fabric that passes nothing."""
        scratch = None
        try:
            scratch = Memory(own_pages(mmap.PAGESIZE), [rail.pair.device for rail in self.rails])
            self.post([Read(0, self._files.spans[0].start, 1, scratch, 0) for _ in self.rails])
            self.poll()
            while any(rail.posted for rail in self.rails):
                self.check_peer()
                time.sleep(min(deadline.left(), _PROBE_NAP))
                self.poll()
        except BaseException as fault:
            self.close()
            if isinstance(fault, OSError):
                raise NoVerbs(str(fault)) from None
            raise
        finally:
            if scratch:
                scratch.close()


def _busyness(rail: _Rail) -> tuple[bool, int]:
    return len(rail.posted) >= DEPTH, rail.load
