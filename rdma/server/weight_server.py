"""The server of the weight and LoRA tiers."""

import json
import os
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

import msgspec

from slotwise.rdma.errors import NoVerbs, PeerError
from slotwise.rdma.formats import wire
from slotwise.rdma.formats.checkpoint import Checkpoint, folder_stamp
from slotwise.rdma.formats.shards import sample_digest
from slotwise.rdma.formats.weight_manifest import Source, WeightManifest
from slotwise.rdma.server.base import Served, Server, ServerOptions
from slotwise.rdma.server.exports import Export, make_room_for_files
from slotwise.rdma.transport.address import WEIGHT_PORT, Address
from slotwise.rdma.transport.channel import Channel

Folder = str | os.PathLike[str]


class WeightServer(Server):
    """Serves safetensors folders. By default it listens on a free port of loopback.

    `names` lists what each folder is served as: its own name or, where two share one, as much of
    its path as tells them apart. A request is only ever looked up among them.

    A client gets a folder as it is when that client connects, and keeps those files.
    """

    def __init__(
        self,
        folders: Folder | Iterable[Folder],
        listen: str = "127.0.0.1:0",
        **options: Unpack[ServerOptions],
    ) -> None:
        address = Address.parse(listen, WEIGHT_PORT, "listen")
        given = [folders] if isinstance(folders, str | os.PathLike) else folders
        checkpoints = list({each.folder: each for each in map(Checkpoint, given)}.values())
        if not checkpoints:
            raise ValueError("there is no folder to serve")
        self._places = _assign_names(checkpoints)
        self.names = [
            next(name for name, at in self._places.items() if at == place)
            for place in range(len(checkpoints))
        ]
        self._checkpoints = checkpoints
        self._locks = [threading.Lock() for _ in checkpoints]
        super().__init__(address, [checkpoint.shards for checkpoint in checkpoints], **options)

    def _check_files(self) -> None:
        self._served = list(map(_describe, self._checkpoints, self._exports))

    def _choose(self, channel: Channel) -> Served:
        name = wire.read_model_request(channel.read)
        place = self._places.get(name.rstrip("/"))
        if place is None:
            raise PeerError(f"it asked for {name[:200]!r}, which is not served here")
        with channel.pause_deadline(), self._locks[place]:
            try:
                self._follow_folder(place)
            except (OSError, ValueError, NoVerbs) as fault:
                raise PeerError(f"{name!r} has changed, and cannot be served: {fault}") from None
            self._served[place].export.retain()
            return self._served[place]

    def _follow_folder(self, place: int) -> None:
        """Opens the folder again if it was saved again. One that is gone has nothing newer."""
        folder = self._checkpoints[place].folder
        if not folder.exists() or folder_stamp(folder) == self._checkpoints[place].stamp:
            return
        checkpoint = Checkpoint(folder)
        make_room_for_files(len(checkpoint.shards), wanted=4 * len(checkpoint.shards))
        with ExitStack() as on_failure:
            export = Export(checkpoint.shards)
            on_failure.callback(export.release)
            served = _describe(checkpoint, export)
            if self._devices:
                export.register(self._devices, len(self._devices) * sum(export.sizes))
            on_failure.pop_all()
        self._exports[place].release()
        self._checkpoints[place], self._exports[place] = checkpoint, export
        self._served[place] = served

    def _serve_tcp(self, channel: Channel, mode: int, export: Export) -> None:
        if mode != wire.Mode.TCP_SPANS:
            raise PeerError(f"it asked for the unknown mode {mode}")
        channel.end_handshake()
        while True:
            shard, offset, length = wire.SPAN_REQUEST.unpack(channel.read(wire.SPAN_REQUEST.size))
            known = shard < len(export.sizes) and 0 < length <= export.sizes[shard] - offset
            # A client that takes no checksums could not tell other bytes.
            if known and export.reaches(shard, offset + length) and not export.rewritten(shard):
                channel.send_file(wire.OK, export.descriptors[shard], offset, length)
            else:
                channel.send(wire.REFUSED)


def _assign_names(checkpoints: list[Checkpoint]) -> dict[str, int]:
    """Hub name, folder name and full path; an upstream client asks by one of the last two."""
    usual = [dict.fromkeys((each.name, each.folder.name)) for each in checkpoints]
    tails = [_tails(checkpoint.folder) for checkpoint in checkpoints]
    claims = Counter(name for names in usual for name in names)
    sharers = Counter(tail for some in tails for tail in some)
    places: dict[str, int] = {}
    for place, checkpoint in enumerate(checkpoints):
        names = [name for name in usual[place] if claims[name] == 1]
        names = names or [
            tail for tail in tails[place] if sharers[tail] == 1 and tail not in claims
        ]
        places |= dict.fromkeys([*names, str(checkpoint.folder)], place)
    return places


def _tails(folder: Path) -> list[str]:
    """Of /a/b/c: b/c and a/b/c."""
    return ["/".join(folder.parts[-count:]) for count in range(2, len(folder.parts))]


def _describe(checkpoint: Checkpoint, export: Export) -> Served:
    if len(checkpoint.shards) > wire.MAX_REGIONS:
        raise ValueError(f"{checkpoint.folder} is over the limit of {wire.MAX_REGIONS} shards")
    adapter = checkpoint.adapter_config()
    manifest = WeightManifest(
        version=1,
        model_id=str(checkpoint.folder),
        shard_files=[shard.name for shard in checkpoint.shards],
        shard_lens=export.sizes,
        tensors=list(checkpoint.tensors.values()),
        slotwise_source=Source(
            checkpoint.name,
            checkpoint.revision,
            checkpoint.fingerprint,
            adapter,
            None if adapter is None else json.dumps(adapter),
        ),
    )
    body, checksums = msgspec.json.encode(manifest), b"".join(checkpoint.checksums().values())
    in_base64 = len(checksums) * 4 // 3
    if len(body) + in_base64 + wire.MAX_OFFER > wire.MAX_WEIGHT_MANIFEST:
        raise ValueError(
            f"{checkpoint.folder} needs a manifest of over {wire.MAX_WEIGHT_MANIFEST >> 20} MiB"
        )
    served = Served(export, body, export.stamp, sample_digest(checkpoint.shards), checksums)
    checkpoint.check_unchanged()  # so all of this is of the files that `export` has open
    return served
