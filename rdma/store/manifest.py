"""The manifests of the expert tier: our two formats, and upstream's for NVFP4."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from slotwise.rdma import protocol
from slotwise.rdma.errors import PeerError
from slotwise.rdma.store import records
from slotwise.rdma.store.records import PACKED_HEADER, PACKED_MAGIC, Field, RecordLayout
from slotwise.rdma.store.schemes import DENSE, PROJECTIONS, DenseDtype, Scheme

if TYPE_CHECKING:
    import torch

FORMAT = "slotwise-experts"
MAX_EXPERTS = 1 << 16
MAX_RECORD_BYTES = 1 << 31

U32 = Annotated[int, Meta(ge=0, lt=1 << 32)]
Size = Annotated[int, Meta(ge=1, lt=1 << 32)]
LayerCount = Annotated[int, Meta(ge=1, le=protocol.MAX_REGIONS)]
ExpertCount = Annotated[int, Meta(ge=1, le=MAX_EXPERTS)]


class SourceDigests(msgspec.Struct, frozen=True):
    """Of every byte of the checkpoint's tensors: the store's, and those that are no expert's."""

    experts: str
    others: str


class PackedManifest(msgspec.Struct, frozen=True, dict=True, kw_only=True):
    """A store that `pack` made. It lacks keys that an upstream client needs, on purpose."""

    format: str = FORMAT
    format_version: int
    model: str
    revision: str | None
    fingerprint: str
    dtype: str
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
        _check_stride(self.layout)
        if self.record_stride != self.layout.stride:
            raise ValueError(f"record_stride is {self.record_stride}, not {self.layout.stride}")
        if len(self.moe_layer_to_model_layer) != self.num_moe_layers:
            raise ValueError("moe_layer_to_model_layer must have one entry for each MoE layer")
        if [len(row) for row in self.checksums] != [self.num_experts] * self.num_moe_layers:
            raise ValueError("checksums must have one entry for each layer and expert")

    @property
    def layout(self) -> RecordLayout:
        raise NotImplementedError

    def weights(self, records: Any) -> dict[str, "torch.Tensor"]:
        """Views of the matrices, scales and biases in `records`, named as `Scheme` names them."""
        views = self.layout.views(records)
        views.pop("gate_up", None)
        return views

    def file_name(self, layer: int) -> str:
        return f"experts_{layer:05}.{self.file_tag}.xpr"

    def header(self, layer: int, expert: int) -> bytes:
        """The bytes with which this record must begin."""
        return self.header_with(layer, expert, self.checksums[layer][expert])

    def header_with(self, layer: int, expert: int, checksum: int) -> bytes:
        sizes = self.inter, self.hidden
        fields = PACKED_MAGIC, self.format_version, layer, expert, *sizes, checksum
        return PACKED_HEADER.pack(*fields).ljust(records.HEADER_BYTES, b"\0")


class DenseManifest(PackedManifest, frozen=True, kw_only=True):
    """Format 1, which `pack` no longer writes: gate, up and down matrices of floats."""

    format_version: int = 1
    dtype: DenseDtype

    @property
    def scheme(self) -> Scheme:
        return DENSE

    @property
    def base_fingerprint(self) -> str:
        return self.fingerprint

    @cached_property
    def layout(self) -> RecordLayout:
        wide, tall = (self.inter, self.hidden), (self.hidden, self.inter)
        shapes = {"gate": wide, "up": wide, "down": tall}
        return records.fields_layout({name: (self.dtype, at) for name, at in shapes.items()})


class StatedField(msgspec.Struct, frozen=True):
    offset: U32
    dtype: str
    shape: tuple[Size, ...]


class FieldsManifest(PackedManifest, frozen=True, kw_only=True):
    """Format 2: named fields, which may be quantised, and may have biases or no gate."""

    format_version: int = 2
    scheme: Scheme
    fields: dict[str, StatedField]
    source_interleaved: bool = False
    base_fingerprint: str
    fingerprint_experts: Annotated[int, Meta(ge=0, le=MAX_EXPERTS)]

    def __post_init__(self) -> None:
        shapes = {name: (field.dtype, field.shape) for name, field in self.fields.items()}
        self.scheme.check_fields(shapes, self.inter, self.hidden)
        self.layout.check_spacing()
        super().__post_init__()

    @cached_property
    def layout(self) -> RecordLayout:
        fields = {name: Field(at.offset, at.dtype, at.shape) for name, at in self.fields.items()}
        return RecordLayout(self.record_stride, fields)


class Nvfp4Manifest(msgspec.Struct, frozen=True, dict=True):
    """Upstream's manifest, with its keys in upstream's order."""

    version: Literal[1]
    num_moe_layers: LayerCount
    num_experts: ExpertCount
    inter: Size
    hidden: Size
    group_size: Size
    sub_align: Size
    fs_block_size: Size
    record_stride: int  # upstream recomputes this and the next, and so does `layout`
    record_raw_bytes: int
    file_template: str
    moe_layer_to_model_layer: list[U32]

    def __post_init__(self) -> None:
        if self.sub_align.bit_count() != 1:
            raise ValueError(f"sub_align is {self.sub_align}, not a power of two")
        _check_stride(self.layout)

    @cached_property
    def layout(self) -> RecordLayout:
        return records.nvfp4_layout(
            self.inter, self.hidden, self.group_size, self.sub_align, self.fs_block_size
        )

    @property
    def scheme(self) -> Scheme:
        return Scheme("nvfp4", (1, self.group_size))

    def weights(self, records: Any) -> dict[str, "torch.Tensor"]:
        """As a packed store's, but each matrix is a transposed view."""
        views, weights = self.layout.views(records), {}
        for index, name in enumerate(PROJECTIONS):
            weights[name] = views[f"{name}_packed"].mT
            weights[f"{name}_scale"] = views[f"{name}_scale"].mT
            weights[f"{name}_global_scale"] = views["weight_scale_2"][..., index : index + 1]
        return weights

    def file_name(self, layer: int) -> str:
        return f"experts_{layer:05}.xpr"

    def header(self, layer: int, expert: int) -> bytes:
        """The bytes with which this record must begin."""
        return records.NVFP4_HEADER.pack(records.NVFP4_MAGIC, 1, layer, expert)


StoreManifest = DenseManifest | FieldsManifest
ExpertManifest = StoreManifest | Nvfp4Manifest


class _Kind(msgspec.Struct):
    format: object = None
    format_version: object = None


def decode_expert_manifest(data: bytes) -> ExpertManifest:
    kind = protocol.decode_json(data, _Kind)
    if kind.format != FORMAT:
        return protocol.decode_json(data, Nvfp4Manifest)
    if kind.format_version == 1:
        return protocol.decode_json(data, DenseManifest)
    if kind.format_version == 2:
        return protocol.decode_json(data, FieldsManifest)
    raise PeerError(
        f"the store has format version {kind.format_version!r}, and this slotwise reads 1 and 2"
    )


def _check_stride(layout: RecordLayout) -> None:
    if (stride := layout.stride) > MAX_RECORD_BYTES:
        raise ValueError(f"a record of {stride} bytes is over the limit of {MAX_RECORD_BYTES}")
