"""An expert store on disk: a manifest, and one file of records for each MoE layer."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from slotwise.rdma import wire
from slotwise.rdma.errors import PeerError
from slotwise.rdma.expert_manifest import DenseManifest, ExpertManifest, decode_expert_manifest
from slotwise.rdma.records import HEADER_BYTES

MANIFEST = "manifest.json"


class ExpertStore:
    """A store's manifest and file names. Opening reads no record."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest = _read_manifest(self.folder)
        layers = range(self.manifest.num_moe_layers)
        self.files = [self.folder / self.manifest.file_name(layer) for layer in layers]
        self.layer_bytes = self.manifest.num_experts * self.manifest.layout.stride

    def check_sizes(self) -> None:
        for path in self.files:
            if not path.is_file():
                raise ValueError(f"the store is damaged: {path} is missing")
            if (size := path.stat().st_size) != self.layer_bytes:
                raise ValueError(
                    f"the store is damaged: {path} has {size} bytes, not {self.layer_bytes}"
                )

    def damage(self, layer: int) -> Iterator[tuple[int, str]]:
        """Each damaged expert of a layer, with what is wrong. NVFP4 has headers only to check."""
        manifest, path = self.manifest, self.files[layer]
        if not path.is_file():
            yield from ((e, f"{path.name} is missing") for e in range(manifest.num_experts))
            return
        record = memoryview(bytearray(manifest.layout.stride))
        with path.open("rb") as file:
            for expert in range(manifest.num_experts):
                if file.readinto(record) < len(record):
                    yield expert, f"{path.name} ends early"
                elif fault := _fault(manifest, layer, expert, record):
                    yield expert, fault
            if file.read(1):
                yield manifest.num_experts - 1, f"{path.name} goes on past its last record"


def _fault(manifest: ExpertManifest, layer: int, expert: int, record: memoryview) -> str | None:
    header = manifest.header(layer, expert)
    if isinstance(manifest, DenseManifest):
        header = header.ljust(HEADER_BYTES, b"\0")
        if zlib.crc32(record[HEADER_BYTES:]) != manifest.checksums[layer][expert]:
            return "wrong checksum"
    return None if record[: len(header)] == header else "wrong header"


def _read_manifest(folder: Path) -> ExpertManifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        reason = "it is a file, not a folder" if folder.exists() else "there is no such folder"
        raise ValueError(f"{folder} is not an expert store: {reason}")
    if not path.is_file():
        raise ValueError(
            f"{folder} is not an expert store: it has no {MANIFEST}; `slotwise pack` makes one"
        )
    if path.stat().st_size > wire.MAX_EXPERT_MANIFEST:
        raise ValueError(f"{path} is over the limit of {wire.MAX_EXPERT_MANIFEST} bytes")
    try:
        return decode_expert_manifest(path.read_text(encoding="utf-8-sig").encode())
    except (PeerError, UnicodeDecodeError) as fault:
        raise ValueError(f"{path}: {fault}") from None
