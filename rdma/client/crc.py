"""Checks the bytes of a read that has landed. Only clients import this, and need zlib-ng."""

from collections.abc import Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine

from slotwise.rdma.transport.link import Block, Read


def is_intact(read: Read) -> bool:
    memory, shift = read.memory.bytes, read.target - read.source
    for start, end, checksum in _merge(read.blocks) if len(read.blocks) > 1 else read.blocks:
        if crc32(memory[start + shift : end + shift]) != checksum:
            return False
    return True


def _merge(blocks: Sequence[Block]) -> list[Block]:
    """Neighbouring blocks are checked as one, since each `crc32` must win the GIL back."""
    merged: list[Block] = []
    for start, end, checksum in blocks:
        if merged and merged[-1][1] == start:
            first, _, before = merged[-1]
            merged[-1] = first, end, crc32_combine(before, checksum, end - start)
        else:
            merged.append((start, end, checksum))
    return merged
