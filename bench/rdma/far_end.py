"""The serving side of these benchmarks, started on loopback unless you name a remote one.

    there$ python -m bench.rdma.far_end 10.0.0.1:9900
    here$  SLOTWISE_BENCH_HOST=10.0.0.1:9900 pytest bench/rdma

It makes its own data and serves whoever connects, so run it on a network that you trust.
"""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import zlib
from contextlib import ExitStack, contextmanager
from pathlib import Path

from slotwise.rdma import ExpertServer, WeightServer
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import unpace_loopback
from slotwise.rdma.transport.verbs.devices import open_devices
from tests.rdma import samples

EXPERTS = 16
TENSOR_BYTES = 16 << 10
REMOTE = os.environ.get("SLOTWISE_BENCH_HOST")


def resident_bytes():
    """Anonymous memory only: a mapped store is the page cache's, and is shared."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) << 10


def perftest(device, size, count):
    """An `ib_read_bw` command, on the GID that slotwise would choose."""
    options = f"-d {device.name} -x {device.port().gid().number} -s {size} -n {count} -u 16 -F -N"
    return ["ib_read_bw", *options.split(), "--output=bandwidth"]


class Services(ExitStack):
    """Each public method is a request that `FarEnd.ask` can make."""

    def __init__(self, host, connection):
        super().__init__()
        self._listen = str(Address(host, 0))
        self._connection = connection
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._store = functools.cache(self._make_store)

    def experts(self, kib):
        return self.enter_context(ExpertServer(self._store(int(kib)), self._listen)).address

    def checksum(self, kib):
        """Of all the records, in order."""
        return zlib.crc32(self._records(kib).read_bytes())

    def path(self, kib):
        return str(self._records(kib))

    def weights(self, count):
        """A server with the same bytes as `count` tensors and as one, and their checksum."""
        size = TENSOR_BYTES
        data = memoryview(os.urandom(size + count))
        tensors = [data[index : index + size] for index in range(count)]  # no two alike
        whole = b"".join(tensors)
        many = {f"t{index}": ("U8", [size], tensor) for index, tensor in enumerate(tensors)}
        folders = [
            samples.write_safetensors(self._folder / name / "model.safetensors", content)
            for name, content in (("many", many), ("one", {"t0": ("U8", [len(whole)], whole)}))
        ]
        return self.enter_context(WeightServer(folders, self._listen)).address, zlib.crc32(whole)

    def send_bare(self, kib, rounds):
        with self._records(kib).open("rb") as file:
            for _ in range(rounds):
                file.seek(0)
                self._connection.sendfile(file)

    def start_perftest(self, size, count):
        command = perftest(open_devices([])[0], int(size), int(count))
        self.callback(subprocess.Popen(command, stdout=subprocess.DEVNULL).kill)

    def memory(self):
        return resident_bytes()

    def _records(self, kib):
        return next(self._store(int(kib)).glob("*.xpr"))

    def _make_store(self, kib):
        """Records of `kib` KiB, header included."""
        inter = ((kib << 10) - 256) // (3 * 2 * 128)
        sizes = {"layers": 1, "experts": EXPERTS, "inter": inter, "hidden": 128}
        return samples.make_store(self._folder / str(kib), **sizes)


REQUESTS = ("experts", "checksum", "path", "weights", "send_bare", "start_perftest", "memory")


class FarEnd:
    def __init__(self, connection):
        self.connection = connection
        self.host = connection.getpeername()[0]

    def tell(self, *request):
        self.connection.sendall(json.dumps(request).encode() + b"\n")

    def answer(self):
        return json.loads(self.connection.makefile("rb", buffering=0).readline())

    def ask(self, *request):
        self.tell(*request)
        return self.answer()


@contextmanager
def far_end():
    with ExitStack() as stack:
        address = REMOTE
        if not address:
            command = [sys.executable, "-m", "bench.rdma.far_end", "127.0.0.1:0"]
            root = Path(__file__).parents[2]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root)
            stack.enter_context(child)
            stack.callback(child.terminate)
            address = child.stdout.readline()
        connection = stack.enter_context(socket.create_connection(Address.parse(address, 9900)))
        yield FarEnd(connection)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # it hangs up once it has removed its files


def main(listen):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with socket.create_server(Address.parse(listen, 9900)) as listener:
        print(Address(*listener.getsockname()), flush=True)
        while True:
            connection, _ = listener.accept()
            unpace_loopback(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection, Services(connection.getsockname()[0], connection) as services:
                handlers = {name: getattr(services, name) for name in REQUESTS}
                for line in connection.makefile("rb"):
                    name, *arguments = json.loads(line)
                    connection.sendall(json.dumps(handlers[name](*arguments)).encode() + b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
