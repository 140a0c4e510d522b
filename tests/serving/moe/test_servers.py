"""A model on several servers."""

from contextlib import ExitStack

import pytest
import torch
from transformers import StoppingCriteriaList

from slotwise.rdma import ExpertServer, PeerError, WeightServer
from slotwise.serving import load_model
from tests.rdma.hosts import ServerProcess
from tests.serving.tiny import left_padded, random_prompts
from tests.serving.tiny_moe import save_moe

PROMPTS = random_prompts(9, 4)


@pytest.mark.integration
def test_killing_a_replica_changes_no_token(tmp_path, device):
    moe, inputs = save_moe(tmp_path), left_padded(PROMPTS, device)
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    with ExitStack() as stack:
        doomed = stack.enter_context(ServerProcess("serve-experts", moe.store, "--shard", "0/2"))
        zero, one = (stack.enter_context(ExpertServer(moe.store, shard=s)) for s in ("0/2", "1/2"))
        weights = ",".join(stack.enter_context(WeightServer(moe.folder)).address for _ in range(2))
        with pytest.raises(PeerError, match="missing shard 1/2"):
            load_model(moe.folder, experts=f"{doomed.address},{zero.address}")
        experts = [one.address, doomed.address, zero.address]
        model = load_model(moe.folder, experts=experts, weights=weights, device=device)
        stack.callback(model.streamed_experts.close)

        def kill_at_the_fourth_token(tokens, scores):
            if tokens.shape[1] == inputs["input_ids"].shape[1] + 4:
                doomed.kill()
            return torch.zeros(len(tokens), dtype=torch.bool, device=device)

        killing = StoppingCriteriaList([kill_at_the_fourth_token])
        tokens = model.generate(**inputs, **options, stopping_criteria=killing)
        assert doomed.process.poll() is not None
    assert torch.equal(tokens, moe.stock(device).generate(**inputs, **options))
