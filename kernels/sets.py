"""The page kernels and their torch twins, as two interchangeable sets."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from slotwise.kernels import append, csr, fork, gather, locate, release, step


class KernelSet(NamedTuple):
    append: Callable[..., None]
    build_csr: Callable[..., csr.Csr]
    drop_pages: Callable[..., None]
    gather: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    locate: Callable[..., torch.Tensor]
    retire: Callable[..., None]
    rollback: Callable[..., None]
    share_pages: Callable[..., None]
    step: Callable[..., None]
    truncate: Callable[..., None]
    unshare_page: Callable[..., None]


KERNEL_SETS = {
    "triton": KernelSet(
        append.append,
        csr.build_csr,
        release.drop_pages,
        gather.gather,
        locate.locate,
        release.retire,
        release.rollback,
        fork.share_pages,
        step.step,
        release.truncate,
        fork.unshare_page,
    ),
    "torch": KernelSet(
        append.append_torch,
        csr.build_csr_torch,
        release.drop_pages_torch,
        gather.gather_torch,
        locate.locate_torch,
        release.retire_torch,
        release.rollback_torch,
        fork.share_pages_torch,
        step.step_torch,
        release.truncate_torch,
        fork.unshare_page_torch,
    ),
}
