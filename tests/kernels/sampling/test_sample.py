import pytest
import torch
from transformers import TopKLogitsWarper

from slotwise.kernels.sampling.cutoff import find_cutoffs, find_cutoffs_torch
from slotwise.kernels.sampling.sample import NOT_FINITE
from slotwise.serving.engine.sampling import SamplingMode, sample_tokens

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the interpreter
FIND_CUTOFFS = {"triton": find_cutoffs, "torch": find_cutoffs_torch}
SEEDS = torch.tensor([0, 1, 2, 7, 12345, 2**63 - 1, -1, -(2**63)])
POSITIONS = torch.tensor([0, 1, 2, 3, 100, 8191, 2**20, 5], dtype=torch.int32)
WAVE = (torch.arange(5000) * 0.37).sin().mul(4).expand(8, -1)


def sample(logits, mode, kernels, device, temperature=1.0, top_p=1.0, top_k=0):
    rows = len(logits)
    settings = [torch.as_tensor(each).expand(rows) for each in (temperature, top_p, top_k)]
    tensors = (each.to(device) for each in (*settings, SEEDS[:rows], POSITIONS[:rows]))
    return [each.cpu() for each in sample_tokens(logits.to(device), mode, *tensors, kernels)]


@pytest.mark.parametrize(
    ("temperature", "top_p", "released"),
    [
        (1.0, 1.0, [0, 3842, 2143, 259, 4404, 4780, 1245, 3248]),
        (0.7, 0.9, [411, 3842, 2143, 259, 4404, 2822, 1245, 3248]),
        (1.5, 0.3, [2535, 3842, 632, 259, 1465, 2382, 3027, 3248]),
    ],
)
def test_a_released_seed_keeps_its_tokens(temperature, top_p, released, kernels, device):
    mode = SamplingMode.FILTERED if top_p < 1 else SamplingMode.TEMPERATURE
    tokens, logprobs = sample(WAVE, mode, kernels, device, temperature, top_p)
    assert tokens.tolist() == released
    torch.testing.assert_close(logprobs, WAVE[0].log_softmax(0)[tokens])


def check_cutoffs(logits, settings, kernels):
    """Each row has a temperature, a top-k and a top-p, and its cutoff must be that of a sort."""
    expected = []
    for x, (heat, k, p) in zip(logits.double().cpu(), settings, strict=True):
        kept = TopKLogitsWarper(k or len(x))(None, x[None])[0].sort(descending=True).values
        kept = kept[kept > -torch.inf]
        expected.append(kept[((kept / heat).softmax(0).cumsum(0) < p).sum() if p < 1 else -1])
    given = (torch.tensor(each, device=logits.device) for each in zip(*settings, strict=True))
    assert FIND_CUTOFFS[kernels](logits, *given).tolist() == torch.stack(expected).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocabulary", [5, 9001])
def test_cutoffs_are_those_that_a_sort_gives(vocabulary, dtype, kernels, device):
    settings = [(1, 1, 1), (0.7, 40, 0.9), (2, 0, 0.5), (1, 3, 1), (1, 2**40, 0.99), (1, 0, 1e-44)]
    torch.manual_seed(0)
    padded = (3 * torch.randn(len(settings), vocabulary + 3)).to(dtype)
    padded[:, 1], padded[:, 2], padded[:, vocabulary:] = -torch.inf, -3e38, torch.nan
    check_cutoffs(padded.to(device)[:, :vocabulary], settings, kernels)


def ramp(size):
    return -torch.arange(size) / 64


ROWS = {
    "peaked": lambda: 2 * torch.randn(20_000) + 12 * (torch.rand(20_000) < 0.002),
    "flat": lambda: torch.randn(20_000).bfloat16().float(),
    "few values": lambda: torch.randint(4, (20_000,)).float(),
    "one value": lambda: torch.ones(20_000),
    "the best fill their groups": lambda: ramp(20_000),
    "one of the best in each group": lambda: ramp(20_032).view(64, -1).T.flatten(),
    "few allowed": lambda: torch.where(torch.rand(20_000) < 0.001, ramp(20_000) / 50, -torch.inf),
}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.integration
def test_a_cutoff_is_exact_whether_or_not_the_best_groups_hold_it(row, kernels, device):
    settings = [(0.8, 50, 0.9), (1, 128, 1), (1, 129, 0.999), (1, 1500, 0.3), (1, 0, 0.9)]
    torch.manual_seed(0)
    check_cutoffs(ROWS[row]().to(device).expand(len(settings), -1), settings, kernels)


@pytest.mark.parametrize("mode", SamplingMode)
def test_a_cold_row_takes_its_largest_logit_and_a_greedy_one_the_first(mode, kernels, device):
    logits = WAVE[:4].clone()
    logits[:, :2048], logits[:, 2500] = -torch.inf, 5
    logits[0, 2501] = logits[0, 4999] = 5
    tokens, logprobs = sample(logits, mode, kernels, device, [0.0, 0.0, 1e-38, 1e-6], 0.9)
    assert tokens.tolist() == [2500] * 4
    torch.testing.assert_close(logprobs, logits.log_softmax(1)[:, 2500])


@pytest.mark.parametrize("mode", SamplingMode)
def test_a_row_with_no_sound_logits_gets_no_token(mode, kernels, device):
    logits = WAVE[:4].clone()
    logits[0, 4], logits[1, 4999], logits[2], logits[3, 7] = torch.nan, torch.inf, -torch.inf, 50
    tokens, _ = sample(logits, mode, kernels, device, 1.0, 0.9, 7)
    assert tokens.tolist() == [NOT_FINITE] * 3 + [7]


def test_no_heat_draws_a_token_that_is_ruled_out(kernels, device):
    logits = torch.full((8, 5000), -torch.inf)
    logits[:, [3, 4500]] = 1.0
    tokens, _ = sample(logits, SamplingMode.FILTERED, kernels, device, torch.inf, 0.9)
    assert set(tokens.tolist()) == {3, 4500}
