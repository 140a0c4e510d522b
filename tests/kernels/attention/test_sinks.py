import math

import torch

from slotwise.kernels.attention.sinks import apply_sinks


def test_outputs_shrink_by_the_sinks_share(torch_or_triton, device, guards):
    sums = torch.tensor([[1.0, 3.0, 1e30], [0.0, 0.0, 0.0], [1e-30, 0.5, 2.0]], device=device)
    sinks = torch.tensor([0.0, 9, -math.inf, 9, 1.5], device=device).bfloat16()[::2]
    before = torch.randn(3, 3, 24, device=device).half() * (sums > 0)[..., None]
    out = guards.around(before.clone())
    apply_sinks.using(torch_or_triton)(out, sums.log2(), sinks)
    kept = (sums / (sums + sinks.float().exp())).nan_to_num()
    torch.testing.assert_close(out, (before * kept[..., None]).half())
