"""Models through FlashInfer: itself on a GPU, its real wrappers over stand-ins on a CPU.

In 16 bits near-ties may flip, so tokens are not compared. A stock fp32 pass scores them instead.
"""

import pytest
import torch

from slotwise.serving import Engine, attach
from tests.kvcache.flashinfer_stand_in import flashinfer
from tests.serving.tiny import assert_nothing_leaked, left_padded, random_prompts, tiny_model

__all__ = ["flashinfer"]
pytestmark = pytest.mark.usefixtures("flashinfer")

PROMPTS = random_prompts(1, 15, 250)
NEW_TOKENS = 12


def bf16_model(device):
    sizes = {"hidden_size": 256, "initializer_range": 0.06, "max_position_embeddings": 512}
    return tiny_model(device=device, **sizes).bfloat16()


def worst_shortfall(outputs, device):
    """How far the logit of any chosen token lies below the best one."""
    reference, worst = bf16_model(device).float(), 0
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        tokens = torch.tensor([prompt + output], device=device)
        logits = reference(tokens[:, :-1]).logits[0, len(prompt) - 1 :]
        chosen = logits.gather(-1, tokens[0, len(prompt) :, None])[:, 0]
        worst = max(worst, (logits.amax(-1) - chosen).max().item())
    return worst


@pytest.mark.parametrize(
    ("decode", "kv_dtype"),
    [
        *((decode, None) for decode in ("device", "once", "each", "xqa")),
        ("auto", torch.float8_e4m3fn),
    ],
)
def test_the_engine(decode, kv_dtype, device):
    settings = {"decode": decode, "kv_dtype": kv_dtype, "num_pages": 32, "prefill_tokens": 200}
    engine = Engine(bf16_model(device), **settings)
    outputs = engine.generate(PROMPTS, NEW_TOKENS)
    assert worst_shortfall(outputs, device) < (0.5 if kv_dtype else 0.1)
    assert "torch" not in engine.cache.attention_backends
    assert_nothing_leaked(engine)


def test_an_attached_model(device):
    model = bf16_model(device)
    attach(model)
    outputs = model.generate(**left_padded(PROMPTS, device), max_new_tokens=NEW_TOKENS)
    assert worst_shortfall(outputs[:, -NEW_TOKENS:].tolist(), device) < 0.1
    backends = model._slotwise.pools.latest.attention_backends
    assert "flashinfer-prefill" in backends
    assert "torch" not in backends
