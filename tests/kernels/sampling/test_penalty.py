import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from slotwise.kernels.sampling.penalty import Penalties, penalize, penalize_torch

VOCABULARY = 3001
KERNELS = [penalize_torch, pytest.param(penalize, marks=pytest.mark.compiled)]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("draws", [1, 3])
@pytest.mark.parametrize("lanes", [1, 3])
def test_each_draw_has_transformers_bits(kernel, dtype, draws, lanes, device, guards, monkeypatch):
    monkeypatch.setattr("slotwise.kernels.sampling.penalty.lanes_per_row", lambda *_: lanes)
    torch.manual_seed(0)
    penalties, req_index, lengths = [1.1, 1.0, 0.6, 2.0], [4, 0, 2, 1], [1100, 9, 1, 512]
    history = torch.randint(VOCABULARY + 20, (5, 1100))  # Some tokens have no logit.
    inputs = torch.randint(VOCABULARY + 20, (4, 4))
    logits = torch.randn(4 * draws, VOCABULARY + 7).to(dtype)
    expected = []
    for index, row in enumerate(logits[:, :VOCABULARY].float()):
        request, nth = divmod(index, draws)
        text = torch.cat(
            [history[req_index[request], : lengths[request]], inputs[request, 1 : 1 + nth]]
        )
        stock = RepetitionPenaltyLogitsProcessor(penalties[request])
        expected.append(stock(text[text < VOCABULARY][None], row[None]))

    columns = (
        torch.tensor(penalties),
        history.int(),
        *torch.tensor([req_index, lengths]).int(),
        inputs,
    )
    given, *others = (guards.around(each.to(device)) for each in (logits, *columns))
    assert torch.equal(kernel(given[:, :VOCABULARY], Penalties(*others)).cpu(), torch.cat(expected))
    assert torch.equal(given.cpu(), logits)
