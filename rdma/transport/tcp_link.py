"""The TCP transport: pipelined requests, with replies received straight into place."""

import select
import time
from collections import deque
from collections.abc import Callable

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError
from slotwise.rdma.transport.channel import Channel
from slotwise.rdma.transport.link import Link, Read

# These say when `sleep` returns. A socket that carries only requests is always writable.
_NEVER = select.EPOLLONESHOT
_ON_REPLY = select.EPOLLONESHOT | select.EPOLLIN
_AT_ONCE = select.EPOLLONESHOT | select.EPOLLOUT


class TcpLink(Link):
    """Only the thread that has claimed the link may `poll`, and `close` must wait for it.

    All calls but `poll`, `sleep` and `close` must be made under one lock.
    """

    one_sided = False
    window_bytes = 32 << 20
    # All requests in flight fit the smallest socket buffer, so `post` cannot block.
    window_reads = 128

    def __init__(self, channel: Channel, encode_request: Callable[[Read], bytes]) -> None:
        channel.start_streaming()
        self._channel = channel
        self._encode_request = encode_request
        self._in_flight: deque[Read] = deque()
        self._unsent: deque[bytes] = deque()
        self._status = memoryview(bytearray(1))
        self._accepted = False  # whether the oldest read's status byte has arrived
        self._claimed = self._watched = False
        self._descriptor = channel.fileno()
        self._epoll = select.epoll()
        self._epoll.register(self._descriptor, _NEVER)

    def post(self, reads: list[Read]) -> None:
        self._in_flight.extend(reads)
        requests = b"".join(map(self._encode_request, reads))
        if self._channel.plain:
            self._channel.send(requests)
        else:  # two threads cannot share a TLS connection
            self._unsent.append(requests)
            if not self._claimed:
                self._wake()

    def watch(self) -> None:
        if not (self._claimed or self._watched):
            self._watched = True
            self._epoll.modify(self._descriptor, _ON_REPLY)

    def claim(self, by_caller: bool) -> bool:
        # Only the connection's thread receives over TLS.
        if self._claimed or (by_caller and not self._channel.plain):
            return False
        self._claimed = True
        if self._watched:
            self._watched = False
            self._epoll.modify(self._descriptor, _NEVER)
        return True

    def release(self) -> None:
        self._claimed = False
        if self._in_flight:
            self.watch()

    def sleep(self) -> None:
        self._epoll.poll(None, 1)

    def interrupt(self) -> None:
        # `poll` has a timeout, but frequent signals would restart it for ever.
        self._channel.interrupt()
        self._wake()

    def poll(self) -> list[Read]:
        while self._unsent:
            self._channel.send(self._unsent.popleft())
        read = self._in_flight[0]
        if not self._accepted:
            if not self._channel.receive(self._status):
                return []
            if self._status == protocol.REFUSED:
                read.refused = True
                return [self._in_flight.popleft()]
            if self._status != protocol.OK:
                raise PeerError(f"a reply begins with the unknown status {self._status[0]}")
            self._accepted = True
        unfilled = read.memory.bytes[read.target + self.partial_bytes : read.target + read.length]
        if count := self._channel.receive(unfilled):
            self.last_received_at = time.monotonic()
            self.partial_bytes += count
        if self.partial_bytes < read.length:
            return []
        self._accepted, self.partial_bytes = False, 0
        return [self._in_flight.popleft()]

    def close(self) -> None:
        self._epoll.close()
        self._channel.close()

    def _wake(self) -> None:
        self._watched = True
        self._epoll.modify(self._descriptor, _AT_ONCE)
