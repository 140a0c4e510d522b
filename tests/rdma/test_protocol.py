"""The codecs, against bytes spelled out here, and against anything at all."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.rdma import PeerError, VerbsServerParams, protocol
from slotwise.rdma.client import weight_client
from slotwise.rdma.pack.checkpoint import Checkpoint
from slotwise.rdma.protocol import VerbsClientParams
from slotwise.rdma.store.manifest import MAX_RECORD_BYTES, decode_expert_manifest
from slotwise.rdma.store.weight_manifest import TensorInfo, WeightManifest
from slotwise.rdma.transport.address import Address
from tests.rdma import samples

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
GID = bytes.fromhex("00000000 00000000 0000ffff 0a000007")
PAIR = "2a010000 efbe0d00" + GID.hex()
SERVER = PAIR + "02000000 00100000007f0000 11220000 ffffffffffffffff feffffff"
PARAMS = VerbsServerParams(0x12A, 0xDBEEF, GID, [(0x7F0000001000, 0x2211), (2**64 - 1, 2**32 - 2)])
WEIGHTS = {
    "version": 1,
    "model_id": "/models/m",
    "shard_files": ["model.safetensors"],
    "shard_lens": [120],
    "tensors": [
        {"name": "w", "dtype": "F16", "shape": [2, 5], "offset_in_shard": 100, "len": 20}
        | {"shard_index": 0, "extra": False}
    ],
}
read_two_rails = partial(protocol.read_rails, read_one=VerbsServerParams.read, expected=2)
read_two_lids = partial(protocol.read_lids, count=2)
read_manifest = partial(protocol.read_frame, limit=protocol.MAX_EXPERT_MANIFEST, what="manifest")
decode_weight_manifest = partial(protocol.decode_json, kind=WeightManifest)


def plan_load(tensors):
    """As a client does whose server offers no checksums."""

    def extent_of(tensor):
        return weight_client.Extent(tensor.offset_in_shard, tensor.offset_in_shard + tensor.len)

    return weight_client.plan_load(tensors, extent_of)


def test_server_params():
    assert PARAMS.to_bytes() == bytes.fromhex(SERVER)
    assert VerbsServerParams.from_bytes(bytes.fromhex(SERVER)) == PARAMS
    assert VerbsServerParams(0x12A, 0xDBEEF, bytearray(GID), map(list, PARAMS.layers)) == PARAMS


def test_rails_and_model_request():
    assert protocol.encode_rails([PARAMS] * 2) == bytes.fromhex("02" + SERVER * 2)
    assert protocol.decode(read_two_rails, bytes.fromhex("02" + SERVER * 2)) == [PARAMS] * 2
    assert protocol.encode_rails([VerbsClientParams(0x12A, 0xDBEEF, GID)]) == bytes.fromhex(
        "01" + PAIR
    )
    assert protocol.encode_model_request("naïve") == b"\x06\0\0\0na\xc3\xafve"


def test_lids():
    assert protocol.encode_lids([0x102, 0, 0xBFFF]) == bytes.fromhex("0201 0000 ffbf")
    assert protocol.decode(read_two_lids, bytes.fromhex("0000 ffbf")) == [0, 0xBFFF]


@pytest.mark.parametrize(
    ("decoder", "data", "cause"),
    [
        (VerbsServerParams.read, PAIR + "00000000", "region count is 0"),
        (VerbsServerParams.read, PAIR + "01100000", "region count is 4097"),
        (VerbsServerParams.read, SERVER[:-2], "truncated"),
        (VerbsServerParams.read, SERVER + "00", "stray"),
        (read_two_rails, "00", "rail count is 0"),
        (read_two_rails, "09", "rail count is 9"),
        (read_two_rails, "01" + SERVER, "2 was agreed"),
        (read_two_lids, "0100 00c0", "LID 0xc000 is not a unicast"),
        (protocol.read_ack, "07", "status 7"),
        (protocol.read_model_request, "00000000", "length is 0"),
        (protocol.read_model_request, "01200000", "length is 8193"),
        (protocol.read_model_request, "01000000 ff", "UTF-8"),
        (read_manifest, "ffffffff", "outside 1 to 16777216"),
    ],
)
def test_refusals(decoder, data, cause):
    with pytest.raises(PeerError, match=cause):
        protocol.decode(decoder, bytes.fromhex(data))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ((1, 2, b"short", [(0, 0)]), "16 bytes"),
        ((2**32, 2, GID, [(0, 0)]), "does not fit"),
        ((1, 2, GID, [(-1, 0)]), "does not fit"),
        ((1, 2, GID, []), "1 to 4096"),
        ((1, 2, GID, [(0, 0)] * 4097), "1 to 4096"),
    ],
)
def test_params_that_cannot_be_sent(fields, cause):
    with pytest.raises(ValueError, match=cause):
        VerbsServerParams(*fields).to_bytes()


def test_nvfp4_offsets_are_recomputed_with_padding():
    manifest = samples.NVFP4_MANIFEST | {"inter": 16, "hidden": 48, "record_stride": 1, "new": 0}
    layout = decode_expert_manifest(json.dumps(manifest).encode()).layout
    offsets = [field.offset for field in layout.fields.values() if field.offset >= 256]
    assert (offsets, layout.stride) == ([256, 768, 1024, 1536, 1792, 2304], 4096)


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"group_size": 0},
        {"fs_block_size": 0},
        {"sub_align": 48},
        {"num_experts": 1.0},
        {"num_experts": 65537},
        {"num_moe_layers": 4097},
        {"inter": 2**31, "hidden": 2**31},
        {"file_template": None},
        {"format": "slotwise-experts", "format_version": 2},
        {"format": "slotwise-experts", "format_version": 3},
    ],
    ids=str,
)
def test_bad_expert_manifests(change):
    with pytest.raises(PeerError):
        decode_expert_manifest(json.dumps(samples.NVFP4_MANIFEST | change).encode())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"offset_in_shard": 101}, "outside its shard"),
        ({"shard_index": 1}, "outside its shard"),
        ({"offset_in_shard": -1}, ">= 0"),
        ({"len": 18}, "in 18 bytes"),
        ({"shape": [0, 2**62, 2**62], "len": 0}, "in 0 bytes"),
        ({"dtype": "F3"}, "unknown dtype"),
        ({"name": "other", "offset_in_shard": 90}, "overlaps"),
    ],
)
def test_bad_tensors_are_refused_before_any_allocation(change, cause):
    tensors = [WEIGHTS["tensors"][0] | change, WEIGHTS["tensors"][0]]
    with pytest.raises(PeerError, match=cause):
        plan_load(decode_weight_manifest(json.dumps(WEIGHTS | {"tensors": tensors})).tensors)


def test_neighbours_merge_into_one_run():
    def tensor(start, shard=0):
        return TensorInfo(f"{shard}:{start}", "F32", (4,), start, 16, shard, False)

    plan = plan_load([tensor(24), tensor(8), tensor(104), tensor(9000), tensor(9016, shard=1)])
    runs = [(run.file, run.start, run.end, run.target) for run in plan.runs]
    assert runs == [(0, 8, 120, 0), (0, 9000, 9016, 128), (1, 9016, 9032, 192)]
    assert plan.targets["0:104"] == 96


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("host:1", ("host", 1)),
        (" Host:1\n", ("host", 1)),
        ("10.0.0.1", ("10.0.0.1", 9909)),
        ("[::1]:7", ("::1", 7)),
    ],
)
def test_addresses(text, parsed):
    assert Address.parse(text, 9909) == parsed


@pytest.mark.parametrize(
    "text",
    ["", "9909", ":9909", "h:x", "h:70000", "h:-1", "h 9909", "tcp://h:1", "::1", "a..b:1", "h:1/"],
)
def test_mistyped_addresses(text):
    with pytest.raises(ValueError, match="write HOST:PORT"):
        Address.parse(text, 9909)


u32 = st.integers(0, 2**32 - 1)
regions = st.lists(st.tuples(st.integers(0, 2**64 - 1), u32), min_size=1, max_size=5)
any_params = st.builds(VerbsServerParams, u32, u32, st.binary(min_size=16, max_size=16), regions)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**65) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def mutations(valid):
    """`valid`, with one value somewhere inside it replaced."""
    if isinstance(valid, dict):
        keyed = (mutations(v).map(lambda new, k=k: valid | {k: new}) for k, v in valid.items())
        return st.one_of(*keyed, any_json)
    if isinstance(valid, list) and valid:
        return mutations(valid[0]).map(lambda new: [new, *valid[1:]]) | any_json
    return any_json


def outcome(decode, data):
    """None for a refusal. Any other exception fails the test."""
    try:
        return decode(data)
    except PeerError:
        return None


@quick
@given(any_params)
def test_params_round_trip(params):
    assert VerbsServerParams.from_bytes(params.to_bytes()) == params


@quick
@given(st.lists(any_params, min_size=2, max_size=2), st.integers(0, 200), st.binary(max_size=3))
def test_damaged_rails_are_refused_or_encode_to_the_same_bytes(rails, at, patch):
    data = protocol.encode_rails(rails)
    data = data[:at] + patch + data[at + 2 :]
    decoded = outcome(partial(protocol.decode, read_two_rails), data)
    assert decoded is None or protocol.encode_rails(decoded) == data


@quick
@given(st.binary(max_size=40), st.booleans())
def test_any_bytes_are_refused_or_understood(body, framed):
    data = len(body).to_bytes(4, "little") + body if framed else body
    name = outcome(partial(protocol.decode, protocol.read_model_request), data)
    assert name is None or protocol.encode_model_request(name) == data
    params = outcome(VerbsClientParams.from_bytes, data)
    assert params is None or params.to_bytes() == data
    assert outcome(partial(protocol.decode, read_manifest), data) in (None, data[4:])
    for decode in (decode_expert_manifest, decode_weight_manifest, protocol.decode_offer):
        assert outcome(decode, data) is None


@quick
@given(data=st.data())
def test_an_accepted_expert_manifest_is_safe_to_use(store, data):
    ours = json.loads((store / "manifest.json").read_text())
    mutated = data.draw(mutations(ours) | mutations(samples.NVFP4_MANIFEST))
    if manifest := outcome(decode_expert_manifest, json.dumps(mutated).encode()):
        layout = manifest.layout
        assert max(field.end for field in layout.fields.values()) <= layout.stride
        assert layout.stride <= MAX_RECORD_BYTES
        assert manifest.header(manifest.num_moe_layers - 1, manifest.num_experts - 1)
        assert "/" not in manifest.file_name(0)


@quick
@given(mutations(WEIGHTS | {"slotwise": {"rails": [{"gid": "::1", "mtu": 1024}], "stamp": ""}}))
def test_an_accepted_weight_manifest_reads_inside_its_shards(mutated):
    data = json.dumps(mutated).encode()
    offer = outcome(protocol.decode_offer, data)
    assert offer is None or len(offer.rails) <= protocol.MAX_RAILS
    manifest = outcome(decode_weight_manifest, data)
    if manifest and (plan := outcome(plan_load, manifest.tensors)):
        assert all(0 <= run.start < run.end <= manifest.shard_lens[run.file] for run in plan.runs)


@quick
@given(header=mutations({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}))
def test_an_accepted_safetensors_header_stays_inside_its_file(tmp_path_factory, header):
    shard = tmp_path_factory.getbasetemp() / "fuzzed" / "model.safetensors"
    shard.parent.mkdir(exist_ok=True)
    text = json.dumps(header).encode()
    shard.write_bytes(len(text).to_bytes(8, "little") + text + b"data")
    try:
        tensors = Checkpoint(shard.parent).tensors.values()
    except ValueError as refusal:
        assert str(shard) in str(refusal)  # noqa: PT017
    else:
        assert all(0 <= t.len <= 8 + len(text) + 4 - t.offset_in_shard for t in tensors)
