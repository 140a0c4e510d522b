"""Peers made of bare sockets, for tests that spell out the bytes."""

import json
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress


def dial(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=20)


def probe(address):
    """Two health probes: one closes its connection, and one resets it, as HAProxy's does."""
    for resets in (0, 1):
        with dial(address) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def receive(sock, count):
    """Fewer than `count` bytes only if the peer hung up."""
    data = b""
    with suppress(ConnectionResetError):
        while len(data) < count and (piece := sock.recv(count - len(data))):
            data += piece
    return data


def frame(value):
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    return struct.pack("<I", len(body)) + body


def receive_frame(sock):
    return receive(sock, struct.unpack("<I", receive(sock, 4))[0])


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


@contextmanager
def scripted_server(script):
    """Runs `script(sock)` on a thread for each connection, and yields the address."""

    def attend(sock):
        with sock, suppress(OSError):
            script(sock)

    def accept():
        with suppress(OSError):
            while True:
                threads.append(threading.Thread(target=attend, args=[listener.accept()[0]]))
                threads[-1].start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threads = [threading.Thread(target=accept)]
        threads[0].start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()
