"""This machine's devices, and servers in processes of their own."""

import functools
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from slotwise.rdma import PeerError
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.verbs.devices import open_devices

IN_GUEST = Path("/run/soft-roce").is_dir()
SLOTWISE = [sys.executable, "-c", "from slotwise.serving.cli import main; main()"]


@functools.cache
def device_names():
    try:
        devices = open_devices([])
    except PeerError:
        return []
    for device in devices:
        device.close()
    return [device.name for device in devices]


def need_verbs():
    if not device_names():
        pytest.skip("needs an RDMA device: tests/run-verbs provides one")


def two_rails():
    """The server's and the client's rails. In the guest they cross, so that packets really go."""
    rails = (device_names() * 2)[:2]
    return rails, rails[::-1] if IN_GUEST else rails


def slotwise(*arguments, **options):
    command = [*SLOTWISE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def reserve_port():
    """A server may listen on this socket's port, and no other test is given it when that stops."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def address_of(sock):
    return str(Address(*sock.getsockname()))


class ServerProcess:
    """`slotwise serve-... ARGUMENTS`, which can be killed and started again on the same port."""

    def __init__(self, *arguments, launcher=SLOTWISE, listen=None, **options):
        self._command = [*launcher, *map(str, arguments)]
        self._options = options
        self._port = reserve_port()
        self.address = listen or address_of(self._port)
        self.start()

    def start(self):
        command = [*self._command, "--listen", self.address]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **self._options)
        self.banner = self.process.stdout.readline()
        self.address = re.search(r" on (\S+) over ", self.banner)[1]

    def pause(self):
        """A signal takes a moment to stop every thread, and one of them could still answer."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._port.close()
