"""The verbs transport: one-sided READs, many in flight, striped over the rails that work."""

import logging
import mmap
import time
from collections import deque
from collections.abc import Sequence

from slotwise.rdma.errors import LinkLost, NoVerbs
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.link import Link, Read
from slotwise.rdma.transport.memory import Memory, own_pages
from slotwise.rdma.transport.verbs.devices import Device
from slotwise.rdma.transport.verbs.handshake import Regions, RemoteFiles, connect_rails
from slotwise.rdma.transport.verbs.queue_pair import DEPTH, QueuePair

CHUNK_BYTES = 4 << 20  # the server's own limit is not on the wire; 8 MiB is the least we know of
_RAIL_WINDOW_BYTES = 64 << 20
_PROBE_POLL_SECONDS = 0.001
_STATUSES = {5: "the link is down", 10: "the server refused access", 12: "the server is silent"}
log = logging.getLogger("slotwise.rdma")

# One RDMA READ, which lies within one memory region at each end:
# (its `Read`, length, offset in the local memory, remote region, offset in that region).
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


class VerbsLink(Link):
    """`post` and `poll` never block, so any thread may call them, one at a time."""

    one_sided = True

    def __init__(
        self, channel: Channel, devices: Sequence[Device | None], files: RemoteFiles
    ) -> None:
        self._channel = channel
        self._files = files
        self.rails: list[_Rail] = [_Rail(*each) for each in connect_rails(channel, devices, files)]
        self._chunk_bytes = min(CHUNK_BYTES, *(rail.pair.port.max_message for rail in self.rails))
        self._backlog: deque[Chunk] = deque()
        self._bytes_pending: dict[Read, int] = {}  # for reads of several chunks
        self._probe()
        self.window_bytes = _RAIL_WINDOW_BYTES * len(self.rails)
        self.window_reads = DEPTH * len(self.rails)

    def post(self, reads: list[Read]) -> None:
        for read in reads:
            chunk = self._chunk(read, 0)
            self._backlog.append(chunk)
            if (offset := chunk[1]) < read.length:
                self._bytes_pending[read] = read.length
                while offset < read.length:
                    self._backlog.append(chunk := self._chunk(read, offset))
                    offset += chunk[1]
        self._dispatch()

    def poll(self) -> list[Read]:
        ended: list[Read] = []
        for rail in tuple(self.rails):
            try:
                if rail.posted:
                    self._collect(rail, ended)
            except NoVerbs as error:
                self._retire(rail, error)
        if self._backlog:
            self._dispatch()
        return ended

    def check_peer(self) -> None:
        # A dead server's TCP connection closes long before a READ times out.
        if self._channel.hung_up():
            raise LinkLost("the peer closed the connection")

    def close(self) -> None:
        while self.rails:
            self.rails.pop().pair.close()
        self._channel.close()

    def _chunk(self, read: Read, offset: int) -> Chunk:
        """The longest READ that can start `offset` bytes into `read`."""
        files, local, target = self._files, read.memory.piece_bytes, read.target + offset
        remote = files.piece_bytes
        piece, source = divmod(read.source + offset - files.spans[read.file].start, remote)
        length = min(
            read.length - offset, self._chunk_bytes, remote - source, local - target % local
        )
        return read, length, target, files.first_regions[read.file] + piece, source

    def _dispatch(self) -> None:
        backlog, rails = self._backlog, self.rails
        while backlog:
            rail = rails[0] if len(rails) == 1 else min(rails, key=_rail_load)
            if len(rail.posted) >= DEPTH:
                return
            try:
                rail.post(backlog.popleft())
            except NoVerbs as error:
                self._retire(rail, error)

    def _collect(self, rail: _Rail, ended: list[Read]) -> None:
        if completions := rail.pair.poll():
            self.last_received_at = time.monotonic()
        for completion in completions:
            if status := completion.status:
                raise NoVerbs(f"{_STATUSES.get(status, 'a read failed')} (status {status})")
            read, length, _, _, _ = rail.posted.popleft()
            rail.load -= length
            if length < read.length and (pending := self._bytes_pending.pop(read) - length):
                self._bytes_pending[read] = pending
            else:
                ended.append(read)

    def _retire(self, rail: _Rail, error: NoVerbs) -> None:
        """Closes a failed rail, and only then hands its chunks to the others."""
        rail.pair.close()
        self.rails.remove(rail)
        if not self.rails:
            raise LinkLost(f"{rail.pair.device.name}: {error}")
        log.warning("%s: %s; its reads move to the other rails", rail.pair.device.name, error)
        self._backlog.extendleft(reversed(rail.posted))

    def _probe(self) -> None:
        """Reads a byte on each rail, since queue pairs connect even if no packet can pass."""
        scratch = None
        try:
            scratch = Memory(own_pages(mmap.PAGESIZE), [rail.pair.device for rail in self.rails])
            self.post([Read(0, self._files.spans[0].start, 1, scratch, 0) for _ in self.rails])
            self.poll()
            while any(rail.posted for rail in self.rails):
                self.check_peer()
                time.sleep(min(self._channel.deadline.left(), _PROBE_POLL_SECONDS))
                self.poll()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise NoVerbs(str(error)) from None
            raise
        finally:
            if scratch:
                scratch.close()


def _rail_load(rail: _Rail) -> tuple[bool, int]:
    return len(rail.posted) >= DEPTH, rail.load
