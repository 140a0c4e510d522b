"""`WeightServer`, which serves safetensors models and LoRA adapters as they are on disk."""

import json
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Unpack

import msgspec

from slotwise.rdma import protocol
from slotwise.rdma.errors import NotServed, NoVerbs
from slotwise.rdma.pack.checkpoint import MODEL_FILES, Checkpoint, folder_stamp
from slotwise.rdma.server.base import Served, Server, ServerOptions
from slotwise.rdma.server.exports import Export
from slotwise.rdma.status import Model, Status, list_names, printable
from slotwise.rdma.store.checksums import sample_digest
from slotwise.rdma.store.expert_store import make_room_for_files
from slotwise.rdma.store.weight_manifest import Source, WeightManifest
from slotwise.rdma.transport.address import WEIGHT_PORT, Address
from slotwise.rdma.transport.channel import Channel

Folder = str | os.PathLike[str]
log = logging.getLogger("slotwise.rdma")
_UNSERVABLE = (OSError, ValueError, NoVerbs)


class _SavedModel(NamedTuple):
    """A folder as it was when it was last read."""

    checkpoint: Checkpoint
    served: Served


class WeightServer(Server):
    """Serves safetensors folders, and each one in a parent folder that holds no model itself.

    By default it listens on a free port of loopback. A client gets a folder as it is when that
    client connects, and keeps those files. So a save must replace files, as `save_pretrained` does:
    a write in place gives connected clients a `PeerError`.
    """

    _TCP_MODE = protocol.Mode.TCP_SPANS

    def __init__(
        self,
        folders: Folder | Iterable[Folder],
        listen: str = "127.0.0.1:0",
        **options: Unpack[ServerOptions],
    ) -> None:
        address = Address.parse(listen, WEIGHT_PORT, "listen")
        given = [folders] if isinstance(folders, str | os.PathLike) else folders
        self._given = [Path(os.path.abspath(Path(folder).expanduser())) for folder in given]
        if not self._given:
            raise ValueError("there is no folder to serve")
        self._parents = set(filter(_is_parent, self._given))
        self._saves: dict[Path, _SavedModel] = {}
        self._skipped: dict[Path, str] = {}
        self._folders: dict[str, Path] = {}  # by each of their names
        self._locks: dict[Path, threading.Lock] = {}
        self._scanning = threading.Lock()
        self._is_closed = False
        super().__init__(address, **options)

    @property
    def names(self) -> list[str]:
        """Each folder's own name or, where two share one, the path's end that tells them apart.

        A requested name is only looked up among the known names, and never opened as a path.
        """
        return list(self._named_saves())

    def rescan(self) -> None:
        """Serves the folders that have appeared, and drops those that have gone.

        One that cannot be read is logged and skipped. Connected clients keep their files.
        A parent that cannot be listed raises `OSError`, and nothing changes.
        """
        with self._scanning:
            if self._is_closed:
                raise ValueError("the server is closed")
            found = list(filter(os.path.isdir, self._find_folders()))
            for folder in self._locks.keys() - set(found):
                with self._locks[folder]:
                    self._skipped.pop(folder, None)
                    if save := self._saves.pop(folder, None):
                        save.served.export.release()
                    del self._locks[folder]
            self._scan(found)

    def close(self) -> None:
        with self._scanning:
            self._is_closed = True
            super().close()

    def _load(self) -> None:
        """Each named folder must load, and so must one subfolder of each parent that has any."""
        named = [folder for folder in dict.fromkeys(self._given) if folder not in self._parents]
        checkpoints = list(map(Checkpoint, named))
        make_room_for_files(sum(len(checkpoint.shards) for checkpoint in checkpoints))
        for checkpoint in checkpoints:
            self._open(checkpoint)
        for parent in self._parents:
            self._check_parent(parent)
        self._scan(self._find_folders())

    def _check_parent(self, parent: Path) -> None:
        errors = []
        for folder in _subfolders(parent):
            try:
                self._refresh(folder)
                return
            except _UNSERVABLE as error:
                errors.append(error)
        if errors:
            raise ValueError(f"{parent} holds no model, nor does a folder in it: {errors[0]}")

    def _find_folders(self) -> list[Path]:
        groups = (_subfolders(each) if each in self._parents else [each] for each in self._given)
        return list(dict.fromkeys(folder for group in groups for folder in group))

    def _scan(self, folders: list[Path]) -> None:
        for folder in folders:
            with self._locks.setdefault(folder, threading.Lock()):
                try:
                    self._refresh(folder)
                except _UNSERVABLE:
                    log.warning("skipped %s", self._skipped[folder])
        saves = dict(self._saves)
        # A newcomer takes no name from a folder that clients know by it.
        kept = {name: folder for name, folder in self._folders.items() if folder in saves}
        fresh = _assign_names([saves[folder].checkpoint for folder in folders if folder in saves])
        self._folders = kept | {name: at for name, at in fresh.items() if name not in kept}

    def _refresh(self, folder: Path) -> None:
        """Reads a folder that is new, or was saved again. A deleted one is served as it was."""
        save = self._saves.get(folder)
        try:
            if not save or (folder.exists() and folder_stamp(folder) != save.checkpoint.stamp):
                self._open(Checkpoint(folder))
        except _UNSERVABLE as error:
            self._skipped[folder] = printable(f"{folder.name}: {error}")
            raise
        self._skipped.pop(folder, None)

    def _open(self, checkpoint: Checkpoint) -> None:
        make_room_for_files(len(checkpoint.shards), self._listener.capacity)
        with ExitStack() as on_failure:
            export = Export(checkpoint.shards)
            on_failure.callback(export.release)
            served = _make_served(checkpoint, export)
            if self._devices:
                export.register(self._devices, len(self._devices) * export.size)
            on_failure.pop_all()
        earlier = self._saves.get(checkpoint.folder)
        self._saves[checkpoint.folder] = _SavedModel(checkpoint, served)
        if earlier:
            earlier.served.export.release()

    def _named_saves(self) -> dict[str, _SavedModel]:
        saves = dict(self._saves)  # a rescan may change them meanwhile
        return {name: saves.pop(at) for name, at in self._folders.items() if at in saves}

    def _exports(self) -> list[Export]:
        return [save.served.export for save in self._saves.values()]

    def _describe(self) -> Status:
        models = [
            Model(name, checkpoint.revision, served.export.size)
            for name, (checkpoint, served) in self._named_saves().items()
        ]
        return Status(kind="weights", models=models, skipped=list(self._skipped.values()))

    def _acquire(self, channel: Channel, name: str) -> Served:
        folder = self._folders.get(name.rstrip("/"))
        if folder and (lock := self._locks.get(folder)):
            with channel.pause_deadline(), lock:
                if self._locks.get(folder) is lock:  # or else a rescan has just removed it
                    return self._retain(folder, name)
        listed = list_names(self.names)
        raise NotServed(f"{name[:200]!r} is not served here; the server has {listed}")

    def _retain(self, folder: Path, name: str) -> Served:
        try:
            self._refresh(folder)
        except _UNSERVABLE as error:
            raise NotServed(f"{name!r} has changed, and cannot be served: {error}") from None
        served = self._saves[folder].served
        served.export.retain()
        return served

    def _serve_tcp(self, channel: Channel, export: Export) -> None:
        request = protocol.SPAN_REQUEST
        while True:
            shard, offset, length = request.unpack(channel.read(request.size))
            known = shard < len(export.sizes) and 0 < length <= export.sizes[shard] - offset
            present = known and export.has_bytes(shard, offset + length)
            # A client that takes no checksums could not detect a rewritten file.
            if present and not export.was_rewritten(shard):
                channel.send_file(protocol.OK, export.descriptors[shard], offset, length)
                self._counters.sent(length)
            else:
                what = export.paths[shard] if known else "bytes that this server does not hold"
                self._refuse_read(channel, str(what))


def _make_served(checkpoint: Checkpoint, export: Export) -> Served:
    folder, shards = checkpoint.folder, checkpoint.shards
    if len(shards) > protocol.MAX_REGIONS:
        raise ValueError(f"{folder} is over the limit of {protocol.MAX_REGIONS} shards")
    adapter = checkpoint.adapter_config()
    manifest = WeightManifest(
        version=1,
        model_id=str(folder),
        shard_files=[shard.relative_to(folder).as_posix() for shard in shards],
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
    if len(body) + in_base64 + protocol.MAX_OFFER > protocol.MAX_WEIGHT_MANIFEST:
        raise ValueError(
            f"{folder} needs a manifest of over {protocol.MAX_WEIGHT_MANIFEST >> 20} MiB"
        )
    served = Served(export, body, export.stamp, sample_digest(shards), checksums)
    checkpoint.check_unchanged()  # so all of this is of the files that `export` has open
    return served


def _is_parent(folder: Path) -> bool:
    """Whether it is a folder of models and not a model itself. An empty folder counts."""
    if not folder.is_dir() or any(any(folder.glob(name)) for name in MODEL_FILES):
        return False
    entries = [path for path in folder.iterdir() if _is_visible(path)]
    return not entries or any(map(os.path.isdir, entries))


def _subfolders(parent: Path) -> list[Path]:
    """Unlike `glob`, this raises for an unreadable parent, and skips broken links."""
    try:
        return sorted(filter(os.path.isdir, filter(_is_visible, parent.iterdir())))
    except FileNotFoundError:
        return []


def _assign_names(checkpoints: list[Checkpoint]) -> dict[str, Path]:
    """Each folder's hub name, folder name and full path. Metrale's clients use the last two."""
    usual = {each.folder: dict.fromkeys((each.name, each.folder.name)) for each in checkpoints}
    claims = Counter(name for names in usual.values() for name in names)
    sharers = Counter(suffix for folder in usual for suffix in _path_suffixes(folder))
    folders: dict[str, Path] = {}
    for folder, wanted in usual.items():
        names = [name for name in wanted if claims[name] == 1]
        suffixes = [end for end in _path_suffixes(folder) if sharers[end] == 1 and not claims[end]]
        folders |= dict.fromkeys([*(names or suffixes), str(folder)], folder)
    return folders


def _path_suffixes(folder: Path) -> list[str]:
    """For /a/b/c these are b/c and a/b/c."""
    return ["/".join(folder.parts[-count:]) for count in range(2, len(folder.parts))]


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "lost+found"
