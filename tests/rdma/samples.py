"""Checkpoints and stores written from the formats' descriptions, with no torch."""

import json
import os
import struct

import numpy as np

from slotwise.rdma import pack


def write_safetensors(path, tensors):
    """`tensors` maps a name to (dtype, shape, bytes), and is written in that order."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(data for _, _, data in tensors.values())
    return path.parent


def moe_tensors(layers=2, experts=4, inter=24, hidden=40, seed=0):
    """Named as Qwen3-MoE's are. Model layer 0 is dense, so MoE layer i is model layer i + 1."""
    random = np.random.default_rng(seed)
    tensors = {"model.norm.weight": ("BF16", [hidden], random.bytes(2 * hidden))}
    for layer in range(layers):
        for expert in range(experts):
            for role in ("down", "gate", "up"):
                shape = [hidden, inter] if role == "down" else [inter, hidden]
                name = f"model.layers.{layer + 1}.mlp.experts.{expert}.{role}_proj.weight"
                tensors[name] = ("BF16", shape, random.bytes(2 * inter * hidden))
    return tensors


def floats_model(folder, byte=0x3C, **sizes):
    """Every weight is one number, where random bytes would hold NaNs."""
    tensors = moe_tensors(**sizes).items()
    alike = {name: (*form, bytes([byte]) * len(data)) for name, (*form, data) in tensors}
    return write_safetensors(folder / "model.safetensors", alike)


def make_store(folder, **sizes):
    model = write_safetensors(folder / "model" / "model.safetensors", moe_tensors(**sizes))
    pack(model, folder / "store")
    return folder / "store"


def stored_records(store):
    """Every record's bytes, by (layer, expert), straight from the files."""
    stride = json.loads((store / "manifest.json").read_text())["record_stride"]
    layers = [path.read_bytes() for path in sorted(store.glob("*.xpr"))]
    return {
        (layer, start // stride): data[start : start + stride]
        for layer, data in enumerate(layers)
        for start in range(0, len(data), stride)
    }


NVFP4_MANIFEST = {
    "version": 1,
    "num_moe_layers": 2,
    "num_experts": 3,
    "inter": 64,
    "hidden": 128,
    "group_size": 16,
    "sub_align": 256,
    "fs_block_size": 4096,
    "record_stride": 16384,
    "record_raw_bytes": 14080,
    "file_template": "experts_{:05}.xpr",
    "moe_layer_to_model_layer": [0, 1],
}


def nvfp4_record(layer, expert):
    sizes, scales = (64, 128, 16), (0.5, 0.25, 4.0, 3.0, 0.0, 6.0)
    header = struct.pack("<8I6f200x", 0x58505254, 1, layer, expert, *sizes, 0b101, *scales)
    return (header + np.random.default_rng([layer, expert]).bytes(14080 - 256)).ljust(16384, b"\0")


def make_nvfp4_store(folder):
    folder.mkdir(exist_ok=True)
    (folder / "manifest.json").write_text(json.dumps(NVFP4_MANIFEST, indent=2))
    for layer in range(2):
        records = (nvfp4_record(layer, expert) for expert in range(3))
        (folder / f"experts_{layer:05}.xpr").write_bytes(b"".join(records))
    return folder


def flip_byte(path, offset, bits=0xFF):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ bits]))


def rot(path, offset):
    """Flips one bit as a failing disk would, leaving the modification time."""
    stat = path.stat()
    flip_byte(path, offset % stat.st_size, bits=1)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def drop_source_digests(store):
    """Makes it a store as the first release packed it."""
    manifest = json.loads((store / "manifest.json").read_text())
    del manifest["source_digests"]
    (store / "manifest.json").write_text(json.dumps(manifest))
