"""Turns one expert's tensors into a record's fields: untransposed, and gate apart from up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from slotwise.rdma.arrays import Array
from slotwise.rdma.pack.forms import Parts
from slotwise.rdma.pack.moe_tensors import Matrix, MoeTensors, ReadRows, matrices_of
from slotwise.rdma.pack.quantize import quantize
from slotwise.rdma.store.schemes import DENSE, Scheme


class ExpertReader:
    """`scheme` describes the fields that it gives."""

    def __init__(self, moe: MoeTensors, read: ReadRows, quantize_to: Scheme | None = None) -> None:
        if quantize_to and moe.form.scheme != DENSE:
            raise ValueError(
                f"the experts are {moe.form.scheme.name} already: pack them as they are"
            )
        self.moe, self._read, self._quantize_to = moe, read, quantize_to
        first = matrices_of(next(iter(moe.layers.values())), 0)
        # gpt-oss's layout, which shapes cannot tell. The manifest records the guess, and a model
        # that disagrees is refused.
        self.interleaved = first[0].is_fused_stack and "bias" in first[0].tensors
        self.scheme = quantize_to or self._common_scheme()

    def fields(self, layer: int, expert: int) -> dict[str, Array]:
        """In a record's order. `layer` is the model's number."""
        fields: dict[str, Array] = {}
        for matrix, shipped, whole in self._converted(layer, expert):
            with _naming(matrix):
                shares = self._parted(whole, shipped, len(matrix.projections))
                for name, parts in zip(matrix.projections, shares, strict=True):
                    if self._quantize_to:
                        parts |= quantize(parts[""], self._quantize_to)
                    fields |= {name + key: parts[key] for key in sorted(parts)}
        return fields

    def _converted(self, layer: int, expert: int) -> Iterator[tuple[Matrix, Scheme, Parts]]:
        """Each of the expert's matrices, in the blocks that it was shipped in."""
        matrices = matrices_of(self.moe.layers[layer], expert)
        transposed = self._is_transposed(matrices)
        for matrix in matrices:
            tensors = {}
            for suffix, tensor, rows in matrix.pieces(expert):
                shape = tensor.shape[1:] if rows and rows.stop else tensor.shape
                array = Array.of(self._read(tensor.name, rows), tensor.dtype, shape)
                tensors[suffix] = array.transposed() if transposed else array
            with _naming(matrix):
                scheme, parts = self.moe.shipped.convert(tensors, "_".join(matrix.projections))
            yield matrix, scheme, parts

    def _is_transposed(self, matrices: list[Matrix]) -> bool:
        """Stacks made for `bmm` are `[hidden, 2 * inter]` and `[inter, hidden]`."""
        if not matrices[0].is_fused_stack:
            return False
        gate_up, down = (matrix.tensors[self.moe.form.codes].shape for matrix in matrices)
        packed = self.moe.form.scheme.per_element
        return (gate_up[1] * packed, *gate_up[2:]) == (down[-1], 2 * packed * down[-2])

    def _common_scheme(self) -> Scheme:
        """Its blocks divide those of every matrix, and gate and up share none of them."""
        if self.moe.form.scheme == DENSE:
            return DENSE
        layers = list(self.moe.layers)
        rows = columns = 0
        for layer in layers if len(self.moe.shipped.forms) > 1 else layers[:1]:
            for matrix, scheme, parts in self._converted(layer, 0):
                assert scheme.block
                height = scheme.block[0]
                if self.interleaved:
                    height = 1 if height % 2 else height // 2
                elif len(matrix.projections) == 2:
                    height = math.gcd(height, len(parts[""].bits) // 2)
                rows, columns = math.gcd(rows, height), math.gcd(columns, scheme.block[1])
        return Scheme(self.moe.form.scheme.name, (rows, columns))

    def _parted(self, parts: Parts, shipped: Scheme, shares: int) -> list[Parts]:
        """Each projection's share, with a scale for each of the store's blocks."""
        rows, columns = parts[""].bits.shape
        if rows % shares:
            raise ValueError(f"{rows} rows are no gate and up")
        if shipped.block and self.scheme.block and shipped != self.scheme:
            height, width = self.scheme.block
            down = np.arange(shares * -(-rows // (shares * height))) * height // shipped.block[0]
            across = np.arange(0, columns * shipped.per_element, width) // shipped.block[1]
            for key in parts.keys() & {"_scale", "_zero"}:
                parts[key] = parts[key].holding(parts[key].bits[np.ix_(down, across)])
        if shares == 1:
            return [parts]
        return [{key: self._half(key, array, i) for key, array in parts.items()} for i in (0, 1)]

    def _half(self, key: str, array: Array, half: int) -> Array:
        if key == "_global_scale" and array.bits.size == 1:
            return array
        bits = array.bits[half::2] if self.interleaved else np.split(array.bits, 2)[half]
        return array.holding(bits)


@contextmanager
def _naming(matrix: Matrix) -> Iterator[None]:
    try:
        yield
    except ValueError as fault:
        raise ValueError(f"cannot pack {matrix}: {fault}") from None
