"""The stateless kernels as `torch.library` operators, so that `torch.compile` can trace them.

They check no shapes, and run on the current stream of their tensors' device.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from slotwise.kernels.launch import Arguments, Result, choose
from slotwise.kernels.paging.append import append as append_launcher
from slotwise.kernels.paging.csr import Csr, DenseRows, empty_csr, write_csr
from slotwise.kernels.paging.locate import locate as locate_launcher


def _operator(
    fake: Callable[..., Any], mutates_args: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Only a trace calls the operator, since torch's dispatch takes longer than a launch."""

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = f"slotwise::{function.__name__}"
        operator = torch.library.custom_op(name, function, mutates_args=mutates_args)
        operator.register_fake(fake)

        @wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            is_traced = torch.compiler.is_compiling() or is_in_torch_dispatch_mode()
            return (operator if is_traced else function)(*args, **kwargs)

        return call

    return register


def _fake_csr(page_table: torch.Tensor, *_: Any) -> Csr:
    return empty_csr(page_table.shape[0], page_table.numel(), page_table.device)


def _fake_slot_mapping(qo_indptr: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, num_tokens, _ = rest
    return qo_indptr.new_empty(num_tokens, dtype=torch.int64)


@_operator(_fake_csr)
def build_csr(
    page_table: torch.Tensor, lengths: torch.Tensor, page_size: int, kernels: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Lengths on the host are checked. On a GPU that would need a sync, so they are clamped."""
    capacity = page_table.shape[1] * page_size
    if lengths.is_cpu and (wrong := lengths[(lengths < 0) | (lengths > capacity)]).numel():
        raise ValueError(f"a length is {int(wrong[0])}, but a row holds 0 to {capacity} tokens")
    if lengths.is_cpu and page_table.is_cuda:
        lengths = lengths.clone().pin_memory().to(page_table.device, non_blocking=True)
    csr = empty_csr(len(page_table), page_table.numel(), page_table.device)
    rows = DenseRows(page_table, lengths, page_size, capacity)
    write_csr.using(choose(kernels, page_table.device))(rows, csr)
    return csr


@_operator(_fake_slot_mapping)
def locate(
    qo_indptr: torch.Tensor,
    indptr: torch.Tensor,
    indices: torch.Tensor,
    last_page_len: torch.Tensor,
    page_size: int,
    num_tokens: int,
    kernels: str,
) -> torch.Tensor:
    if not len(last_page_len):
        raise ValueError("there are no rows")
    csr = indptr.contiguous(), indices.contiguous(), last_page_len.contiguous()
    find = locate_launcher.using(choose(kernels, indices.device))
    return find(qo_indptr.contiguous(), csr, page_size, num_tokens)


@_operator(lambda *_: None, mutates_args=("k_pages", "v_pages"))
def append(
    k: torch.Tensor,
    v: torch.Tensor | None,
    places: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    k_scale: float,
    v_scale: float,
    kernels: str,
) -> None:
    """`places` is the slot mapping. `v` and `v_pages` are None for MLA.

    Pools are indexed `[page, offset, head, dim]`, so an HND pool must be transposed.
    """
    write = append_launcher.using(choose(kernels, k.device))
    write(k, v, places.contiguous(), k_pages, v_pages, k_scale, v_scale)
