"""`ExpertServer`, which serves the records of one expert store."""

import os
from typing import Unpack

from slotwise.rdma import protocol
from slotwise.rdma.server.base import Served, Server, ServerOptions
from slotwise.rdma.server.exports import Export
from slotwise.rdma.status import Status, printable, store_status
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.rdma.store.shards import Shard
from slotwise.rdma.transport.address import EXPERT_PORT, Address
from slotwise.rdma.transport.channel import Channel


class ExpertServer(Server):
    """Serves one store. By default it listens on a free port of loopback: see `address`.

    With `shard="I/N"` it reads, pins and serves only part I of N of each layer's experts.
    It first reads every such record and refuses a damaged store, unless `verify` is false.
    It keeps the store that it started with, because its clients' caches hold those records.
    """

    _TCP_MODE = protocol.Mode.TCP_RECORDS

    def __init__(
        self,
        store: str | os.PathLike[str],
        listen: str = "127.0.0.1:0",
        *,
        verify: bool = True,
        shard: str | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        address = Address.parse(listen, EXPERT_PORT, "listen")
        self._store = ExpertStore(store, None if shard is None else Shard.parse(shard))
        self._verify = verify
        self._store.check_sizes()
        self.manifest = self._store.manifest
        self.shard, self.experts = str(self._store.shard), self._store.experts
        files = self._store.readers.values()
        self._export = Export(self._store.files, self._store.span, files)
        super().__init__(address, **options)

    def _load(self) -> None:
        if self._verify:
            self._store.check_records()
        self._held = held = self._store.shard_manifest()
        # Checksums identify our own stores, so a copy or a second pack counts as unchanged.
        stamp = "" if self.manifest.is_packed else self._export.stamp
        checksums = self._store.added_checksums() if self._verify else b""
        self._served = Served(self._export, held.encode(), stamp, held.digest, checksums)

    def _exports(self) -> list[Export]:
        return [self._export]

    def _describe(self) -> Status:
        status = store_status(self._held)
        truncated = self._export.truncated_paths()
        status.damage = [printable(f"{path} was cut short") for path in truncated]
        return status

    def _acquire(self, channel: Channel, name: str) -> Served:
        self._export.retain()
        return self._served

    def _serve_tcp(self, channel: Channel, export: Export) -> None:
        layers, stride = self.manifest.num_moe_layers, self.manifest.record_stride
        request, experts, origin = protocol.RECORD_REQUEST, self.experts, self._store.offset(0)
        while (key := request.unpack(channel.read(request.size))) != protocol.GOODBYE:
            layer, expert = key
            offset = origin + expert * stride
            known = layer < layers and expert in experts
            if known and export.has_bytes(layer, offset + stride):
                channel.send_file(protocol.OK, export.descriptors[layer], offset, stride)
                self._counters.sent(stride)
            else:
                what = export.paths[layer] if known else "a record that this server does not hold"
                self._refuse_read(channel, str(what))
