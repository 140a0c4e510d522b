"""What people do to a model, short of running their own code in it, must cost it no prefix."""

import logging
from pathlib import Path

import pytest

from slotwise.serving import Engine, load_model
from slotwise.serving.engine.model_watch import Inventory
from tests.serving.tiny import random_prompts, tiny_model


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe", "gpt_neox"])
def test_a_model_that_was_loaded_from_files_reuses_its_prefixes(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    engine = Engine(load_model(tmp_path))
    for _ in range(2):
        engine.generate(random_prompts(33), 2)
    assert engine.stats.prefix_hit_tokens == 32


def test_a_model_that_is_ready_for_training_is_not_opaque():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.run = {"folder": Path("runs"), "log": logging.getLogger(__name__)}
    model.run["itself"] = model.run
    inventory = Inventory(model)
    assert (inventory.opaque, inventory.hooks) == (None, [])


def test_an_offloaded_weight_is_named():
    model = tiny_model()
    model.lm_head.to("meta")
    assert Inventory(model).opaque == "model.lm_head.weight is offloaded or sparse"
