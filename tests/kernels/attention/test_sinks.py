import math

import torch


def test_outputs_shrink_by_the_sinks_share(run, device, guards):
    sums = torch.tensor([[1.0, 3.0, 1e30], [0.0, 0.0, 0.0], [1e-30, 0.5, 2.0]], device=device)
    sinks = torch.tensor([0.0, 9, -math.inf, 9, 1.5], device=device).bfloat16()[::2]
    before = torch.randn(3, 3, 24, device=device).half() * (sums > 0)[..., None]
    out = guards.around(before.clone())
    run.apply_sinks(out, sums.log2(), sinks)
    kept = (sums / (sums + sinks.float().exp())).nan_to_num()
    torch.testing.assert_close(out, (before * kept[..., None]).half())
