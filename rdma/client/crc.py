"""Checks the bytes of a read that has landed. Only clients import this, and need zlib-ng."""

from zlib_ng.zlib_ng import crc32, crc32_combine

from slotwise.rdma.transport.link import Read


def is_intact(read: Read) -> bool:
    """Neighbouring blocks are checked as one, since each `crc32` must win the GIL back."""
    merged: list[tuple[int, int, int]] = []
    for start, end, checksum in read.blocks:
        if merged and merged[-1][1] == start:
            first, _, before = merged[-1]
            merged[-1] = first, end, crc32_combine(before, checksum, end - start)
        else:
            merged.append((start, end, checksum))
    memory, shift = read.memory.bytes, read.target - read.source
    return all(crc32(memory[start + shift : end + shift]) == crc for start, end, crc in merged)
