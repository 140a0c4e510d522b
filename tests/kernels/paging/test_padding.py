import pytest
import torch

from slotwise.kernels.paging import padding
from slotwise.kernels.paging.padding import zero_padding


@pytest.mark.parametrize("live", [0, 3, 9])
@pytest.mark.parametrize("has_lse", [True, False])
def test_only_tokens_past_the_live_ones_are_written(
    torch_or_triton, device, guards, monkeypatch, live, has_lse
):
    monkeypatch.setattr(padding, "_BLOCK", 16)
    monkeypatch.setattr(padding, "_MOST_PROGRAMS", 4)
    out = guards.around(torch.ones(9, 20, 6, dtype=torch.half, device=device))
    lse = guards.around(torch.ones(20, 9, device=device)).T
    zero_padding.using(torch_or_triton)(
        out, lse if has_lse else None, torch.tensor([live], device=device).int()
    )
    assert out.flatten(1).unique(dim=1).flatten().tolist() == [1] * live + [0] * (9 - live)
    padded = -torch.inf if has_lse else 1
    assert lse.unique(dim=1).flatten().tolist() == [1] * live + [padded] * (9 - live)
