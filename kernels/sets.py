"""The kernels and their torch twins, as two interchangeable sets."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from slotwise.kernels.attention import sinks
from slotwise.kernels.paging import (
    append,
    chunk_csr,
    csr,
    fork,
    gather,
    locate,
    padding,
    release,
    step,
)
from slotwise.kernels.planning import schedule, work_list
from slotwise.kernels.sampling import accept, draft
from slotwise.kernels.sampling.accept import Accepted


class KernelSet(NamedTuple):
    accept: Callable[..., Accepted]
    append: Callable[..., None]
    apply_sinks: Callable[..., None]
    copy_if_shared: Callable[..., None]
    draft: Callable[..., torch.Tensor]
    drop_pages: Callable[..., None]
    expire: Callable[..., None]
    gather: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    locate: Callable[..., torch.Tensor]
    replace_if_shared: Callable[..., None]
    retire: Callable[..., None]
    rollback: Callable[..., None]
    share_pages: Callable[..., None]
    step: Callable[..., None]
    truncate: Callable[..., None]
    write_chunk_csr: Callable[..., None]
    write_csr: Callable[..., None]
    write_schedule: Callable[..., None]
    write_work_list: Callable[..., None]
    zero_padding: Callable[..., None]


KERNEL_SETS = {
    "triton": KernelSet(
        accept.accept,
        append.append,
        sinks.apply_sinks,
        fork.copy_if_shared,
        draft.draft,
        release.drop_pages,
        release.expire,
        gather.gather,
        locate.locate,
        fork.replace_if_shared,
        release.retire,
        release.rollback,
        fork.share_pages,
        step.step,
        release.truncate,
        chunk_csr.write_chunk_csr,
        csr.write_csr,
        schedule.write_schedule,
        work_list.write_work_list,
        padding.zero_padding,
    ),
    "torch": KernelSet(
        accept.accept_torch,
        append.append_torch,
        sinks.apply_sinks_torch,
        fork.copy_if_shared_torch,
        draft.draft_torch,
        release.drop_pages_torch,
        release.expire_torch,
        gather.gather_torch,
        locate.locate_torch,
        fork.replace_if_shared_torch,
        release.retire_torch,
        release.rollback_torch,
        fork.share_pages_torch,
        step.step_torch,
        release.truncate_torch,
        chunk_csr.write_chunk_csr_torch,
        csr.write_csr_torch,
        schedule.write_schedule_torch,
        work_list.write_work_list_torch,
        padding.zero_padding_torch,
    ),
}
