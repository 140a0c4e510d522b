import pytest
import torch

from slotwise.kernels.checksum import checksum, checksum_torch

KERNELS = [checksum_torch, pytest.param(checksum, marks=pytest.mark.compiled)]


def in_python(words):
    total = 0
    for place, word in enumerate(words):
        x = (word + place * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        total += x ^ x >> 31
    return total % 2**64


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("start", "size"), [(0, 8), (8, 8 * 9000), (0, 1), (0, 4101), (2, 64)])
def test_the_sum_is_the_formulas(kernel, start, size, device, monkeypatch):
    monkeypatch.setattr("slotwise.kernels.checksum._WORDS_AT_ONCE", 1000)
    torch.manual_seed(0)
    raw = torch.randint(256, (start + size + 8,), dtype=torch.uint8).to(device)[start:][:size]
    words = raw if start % 8 or size % 8 else raw.view(torch.int64)
    assert kernel(raw).item() % 2**64 == in_python(words.tolist())


@pytest.mark.parametrize("kernel", KERNELS)
def test_changes_that_cancel_in_a_plain_sum_are_seen(kernel, device):
    torch.manual_seed(0)
    weight = torch.randn(4, 512, device=device)
    scales = torch.tensor(
        [[1, 1, 1, 1], [1, -1, 1, 1], [1, 2, 1, 1], [1, 2, 0.5, 1]], device=device
    )
    versions = [weight.flip(0), *(weight * each[:, None] for each in scales)]
    assert len({kernel(each.view(-1).view(torch.uint8)).item() for each in versions}) == 5
