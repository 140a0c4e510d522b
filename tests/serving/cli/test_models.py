"""`slotwise generate` on a saved model with each kind of layer, against stock in fp32."""

import json

import pytest
import torch

from tests import sweep
from tests.serving.architectures import VOCAB
from tests.serving.cli.words import save_tokenizer, text_of
from tests.serving.hf.test_features import model_of

MODELS = [
    "deepseek_v2", "deepseek_v3", "gpt_oss", "gemma4_text:shared", "gemma3n_text", "llama4_text",
    "llama4_text:unchunked", "qwen3_next", "granitemoehybrid",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:no prefix sharing")
@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_answers_as_stock_does(name, slotwise, tmp_path):
    model = model_of(name)
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, VOCAB)
    prompts = map(text_of, sweep.PROMPTS)
    options = "--dtype", "float32", "--max-new-tokens", sweep.NEW_TOKENS, "--json", "--logprobs"
    run = slotwise("generate", *prompts, "--model", tmp_path, *options)
    assert run.status == 0, run.err

    outputs, stock = json.loads(run.out)["outputs"], sweep.generate_alone(model)
    assert [output["token_ids"] for output in outputs] == stock.tokens
    logprobs = torch.tensor([output["logprobs"] for output in outputs])
    gap = (logprobs - stock.logits.log_softmax(-1).amax(-1)).abs().max()
    assert gap <= sweep.TOLERANCE * stock.logits.abs().max()
