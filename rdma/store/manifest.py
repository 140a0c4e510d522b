"""What an expert store holds: its sizes, its quantisation scheme and the layout of a record.

A *record* is one expert's weights as one run of bytes: a 256-byte header, and then the named fields
(matrices, scales and biases) that records.py places. The same bytes lie in the store's files, cross
the network, and fill a slot on the GPU. Expert `e` lies at `e * record_stride` in its layer's file.

`ExpertServer` sends a client this manifest, and then serves those files as they are. Next,
`ExpertClient` in rdma/client/expert_client.py reads records into registered memory.

`manifest.json` has three formats, which docs/formats.md describes. Each decodes to a `Manifest`.
"""

import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import asdict

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store.records import (
    DENSE,
    HEADER_BYTES,
    PROJECTIONS,
    U32,
    DenseDtype,
    Field,
    RecordLayout,
    Scheme,
    Size,
    fields_layout,
    matrix_shapes,
    nvfp4_layout,
)

if TYPE_CHECKING:
    import torch

FORMAT = "slotwise-experts"
MAX_EXPERTS = 1 << 16
MAX_RECORD_BYTES = 1 << 31

_HEADER = struct.Struct("<4s6I")  # magic, version, layer, expert, inter, hidden, checksum
_NVFP4_HEADER = struct.Struct("<4s3I")  # magic, version, layer, expert; the rest is not checked

LayerCount = Annotated[int, Meta(ge=1, le=protocol.MAX_REGIONS)]
ExpertCount = Annotated[int, Meta(ge=1, le=MAX_EXPERTS)]


class SourceDigests(msgspec.Struct, frozen=True):
    """Digests of the checkpoint that was packed: of the packed experts, and of the non-experts."""

    experts: str
    others: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The manifest of a store in any format. A key that the format lacks has its default."""

    num_moe_layers: int
    num_experts: int
    inter: int
    hidden: int
    moe_layer_to_model_layer: list[int]
    record_stride: int  # For Metrale's store this is computed, whatever its manifest states.
    scheme: Scheme
    fields: dict[str, Field]
    layout: RecordLayout = field(repr=False)
    document: dict[str, Any] = field(repr=False)  # the format's own keys, which a server sends

    # Only a store from `pack` has these.
    format: str = ""
    format_version: int | None = None
    model: str = ""
    revision: str | None = None
    dtype: str = ""
    file_tag: str = ""
    checksums: list[list[int]] = field(default_factory=list)  # by layer and expert
    source_tensors: list[str] = field(default_factory=list)
    source_interleaved: bool = False
    source_digests: SourceDigests | None = None
    base_fingerprint: str = ""
    fingerprint: str = ""
    fingerprint_experts: int = 0

    # Only Metrale's NVFP4 store has these.
    version: int | None = None
    group_size: int = 0
    sub_align: int = 0
    fs_block_size: int = 0
    record_raw_bytes: int = 0
    file_template: str = ""

    @property
    def is_packed(self) -> bool:
        """Whether `pack` made the store. Metrale's names no model and carries no checksums."""
        return self.format == FORMAT

    def file_name(self, layer: int) -> str:
        tag = f".{self.file_tag}" if self.file_tag else ""
        return f"experts_{layer:05}{tag}.xpr"

    def header(self, layer: int, expert: int) -> bytes:
        """The bytes with which this record must begin."""
        if not self.checksums:
            return _NVFP4_HEADER.pack(b"TRPX", 1, layer, expert)
        rest = self.inter, self.hidden, self.checksums[layer][expert]
        header = _HEADER.pack(b"SWXR", self.format_version, layer, expert, *rest)
        return header.ljust(HEADER_BYTES, b"\0")

    def weights(self, records: Any) -> dict[str, "torch.Tensor"]:
        """Views of the matrices, scales and biases in `records`, named as `Scheme` names them."""
        views = self.layout.views(records)
        if self.is_packed:
            views.pop("gate_up", None)
            return views
        weights = {}
        for index, name in enumerate(PROJECTIONS):  # Metrale stores each matrix transposed.
            weights[name] = views[f"{name}_packed"].mT
            weights[f"{name}_scale"] = views[f"{name}_scale"].mT
            weights[f"{name}_global_scale"] = views["weight_scale_2"][..., index : index + 1]
        return weights


class Format1(msgspec.Struct, frozen=True, kw_only=True):
    """Gate, up and down matrices of floats. `pack` no longer writes this format."""

    format: str = FORMAT
    format_version: int = 1
    model: str
    revision: str | None
    fingerprint: str
    dtype: DenseDtype
    num_moe_layers: LayerCount
    num_experts: ExpertCount
    inter: Size
    hidden: Size
    record_stride: Size
    moe_layer_to_model_layer: list[U32]
    file_tag: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    source_tensors: list[str]
    checksums: list[list[U32]]
    source_digests: SourceDigests | None = None

    def __post_init__(self) -> None:
        if len(self.moe_layer_to_model_layer) != self.num_moe_layers:
            raise ValueError("moe_layer_to_model_layer must have one entry for each MoE layer")
        if [len(row) for row in self.checksums] != [self.num_experts] * self.num_moe_layers:
            raise ValueError("checksums must have one entry for each layer and expert")

    def to_manifest(self) -> Manifest:
        matrices = matrix_shapes(self.inter, self.hidden)
        layout = fields_layout({name: (self.dtype, shape) for name, shape in matrices.items()})
        if self.record_stride != layout.stride:
            raise ValueError(f"record_stride is {self.record_stride}, not {layout.stride}")
        return _manifest(self, layout, scheme=DENSE, base_fingerprint=self.fingerprint)


class Format2(Format1, frozen=True, kw_only=True):
    """Named fields, which may be quantised, and may have biases or no gate.

    Our formats lack `version` and `group_size`, so that Metrale's client cannot misread them.
    """

    format_version: int = 2
    dtype: str  # type: ignore[assignment]
    scheme: Scheme
    fields: dict[str, Field]
    source_interleaved: bool = False
    base_fingerprint: str
    fingerprint_experts: Annotated[int, Meta(ge=0, le=MAX_EXPERTS)]

    def to_manifest(self) -> Manifest:
        shapes = {name: (field.dtype, field.shape) for name, field in self.fields.items()}
        self.scheme.check_fields(shapes, matrix_shapes(self.inter, self.hidden, "gate" in shapes))
        layout = RecordLayout(self.record_stride, self.fields)
        layout.check_spacing()
        return _manifest(self, layout)


class MetraleFormat(msgspec.Struct, frozen=True):
    """The manifest of Metrale Engine's NVFP4 store, with its keys in Metrale's order."""

    version: Literal[1]
    num_moe_layers: LayerCount
    num_experts: ExpertCount
    inter: Size
    hidden: Size
    group_size: Size
    sub_align: Size
    fs_block_size: Size
    record_stride: int  # Metrale ignores this key and the next, and so do we.
    record_raw_bytes: int
    file_template: str
    moe_layer_to_model_layer: list[U32]

    def to_manifest(self) -> Manifest:
        if self.sub_align.bit_count() != 1:
            raise ValueError(f"sub_align is {self.sub_align}, not a power of two")
        sizes = self.inter, self.hidden, self.group_size, self.sub_align, self.fs_block_size
        return _manifest(self, nvfp4_layout(*sizes), scheme=Scheme("nvfp4", (1, self.group_size)))


def _manifest(stated: msgspec.Struct, layout: RecordLayout, **implied: Any) -> Manifest:
    if (stride := layout.stride) > MAX_RECORD_BYTES:
        raise ValueError(f"a record of {stride} bytes is over the limit of {MAX_RECORD_BYTES}")
    document = asdict(stated)
    implied.update(record_stride=stride, fields=layout.fields)
    return Manifest(layout=layout, document=document, **(document | implied))


class FormatKeys(msgspec.Struct):
    """The keys that say how to decode the rest."""

    format: object = None
    format_version: object = None


def decode_expert_manifest(data: bytes) -> Manifest:
    keys = protocol.decode_json(data, FormatKeys)
    decoder: type[Format1 | MetraleFormat]
    if keys.format != FORMAT:
        decoder = MetraleFormat
    elif keys.format_version in (1, 2):
        decoder = Format1 if keys.format_version == 1 else Format2
    else:
        raise PeerError(
            f"the store has format version {keys.format_version!r}, and this slotwise reads 1 and 2"
        )
    try:
        return protocol.decode_json(data, decoder).to_manifest()
    except ValueError as fault:
        raise PeerError(f"the manifest is not valid: {fault}") from None
