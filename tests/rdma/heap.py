"""How much glibc's malloc has handed out: finer than the resident size, and it sees C's leaks."""

import ctypes


class _Mallinfo2(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Mallinfo2
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks
