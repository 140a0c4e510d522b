"""A proxy on loopback that throttles what a server sends."""

import math
import socket
import threading
import time
from contextlib import ExitStack, suppress

from tests.rdma.raw_peers import dial, scripted_server


class Throttle(ExitStack):
    """`rate` is in bytes a second for each connection, and may be changed at any time."""

    def __init__(self, server, rate=math.inf):
        super().__init__()
        self.rate = rate
        self.relayed = self.connections = 0
        self._server = server.address
        self.address = self.enter_context(scripted_server(self._attend))

    def _attend(self, client):
        self.connections += 1
        with dial(self._server) as server:
            server.settimeout(None)
            for sock in (client, server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=_forward, args=[client, server])
            requests.start()
            with suppress(OSError):
                while server.recv(1, socket.MSG_PEEK):  # the rate may change while it is idle
                    piece = server.recv(int(min((rate := self.rate) / 100, 1 << 20)))
                    time.sleep(len(piece) / rate)
                    self.relayed += len(piece)
                    client.sendall(piece)
                client.shutdown(socket.SHUT_RDWR)
            requests.join()


def _forward(client, server):
    with suppress(OSError):
        while piece := client.recv(4096):
            server.sendall(piece)
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)
