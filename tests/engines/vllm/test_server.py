"""vLLM's server on our attention, with weights from our server, against transformers."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engines import adapter, block_drafter, eagle_head, models
from tests.engines.models import CHAT, NEW_TOKENS, SMOLLM2
from tests.engines.server import Server, Stopped
from tests.engines.vllm.cpu import ON_A_CPU

ENVIRONMENT = ON_A_CPU | {
    "TRITON_INTERPRET": "1",  # the GPU model runner prepares its inputs with Triton kernels
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "HF_HUB_OFFLINE": "1",
}
FLAGS = [
    "--attention-backend=SLOTWISE",
    "--dtype=float32",
    "--block-size=16",
    f"--kv-cache-memory-bytes={64 << 20}",
    "--max-model-len=128",
    "--max-num-seqs=3",  # the fourth prompt waits, and then finds its prefix cached
    "--max-num-batched-tokens=32",  # the long prompts come in chunks, beside decoding rows
    '--kernel-config={"enable_jit_warmup": false}',
]


@pytest.fixture
def serve(tmp_path):
    def serve(
        model, *flags, graph_sizes=(), graph_mode="FULL_DECODE_ONLY", drafts=None, **environment
    ):
        compilation = {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
        if graph_sizes:
            compilation["cudagraph_mode"] = graph_mode
            compilation["cudagraph_capture_sizes"] = graph_sizes
        command = ["-m", "vllm.entrypoints.cli.main", "serve", model.folder, *FLAGS]
        command += [*model.weight_flags, *flags, "--compilation-config", json.dumps(compilation)]
        if drafts:
            command += ["--speculative-config", json.dumps(drafts)]
        return Server(command, ENVIRONMENT | environment, tmp_path)

    return serve


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A model whose hidden states a drafter can have."""
    checkpoint = block_drafter.target(tmp_path_factory.mktemp("checkpoint") / "target")
    with models.served(checkpoint, tmp_path_factory.mktemp("target")) as model:
        yield model


def drafts_by(method, folder, **more):
    drafter = {"method": method, "model": str(folder), "attention_backend": "SLOTWISE"}
    from_files = {"draft_load_config": {"load_format": "auto"}}
    return drafter | from_files | {"num_speculative_tokens": block_drafter.DRAFTS} | more


def generate(server, prompts, **more):
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True} | more
    reply = server.post("/v1/completions", prompt=prompts, return_token_ids=True, **greedy)
    return [choice["token_ids"] for choice in reply.json()["choices"]]


def counters(server):
    families = text_string_to_metric_families(server.get("/metrics"))
    return {x.name.removeprefix("vllm:"): x.samples[0].value for x in families if x.samples}


def expert_counters(server):
    """By name and rank."""
    return {
        (family.name.removeprefix("slotwise_expert_cache_"), int(x.labels["rank"])): x.value
        for family in text_string_to_metric_families(server.get("/metrics"))
        for x in family.samples
        if family.name.startswith("slotwise")
    }


@pytest.mark.ci
def test_smollm2_with_ngram_drafts_in_graphs_a_shared_prefix_and_a_chat(serve, smollm2):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    with serve(smollm2, drafts=drafts, graph_sizes=[4, 12]) as server:
        server.forget_events()
        tokens = generate(server, smollm2.prompts)
        counted = counters(server)
        reply = server.chat(CHAT, NEW_TOKENS)
    assert tokens == smollm2.expected
    assert reply == smollm2.expected_reply
    assert counted["prefix_cache_hits"] >= 16
    assert counted["spec_decode_num_accepted_tokens"] > 0
    assert server.events.keys() >= {"prefill", "mixed", "verify", "replay", "full"}
    assert not server.events["cascade"]


@pytest.mark.ci
def test_windows_soft_caps_and_cascade_on_two_ranks_with_a_draft_model(serve, windowed):
    drafts = {"method": "draft_model", "model": str(windowed.folder), "num_speculative_tokens": 3}
    drafts["attention_backend"] = "SLOTWISE"
    with serve(windowed, "--tensor-parallel-size=2", drafts=drafts, SLOTWISE_CASCADE="1") as server:
        assert server.events["row slices"]
        server.forget_events()
        tokens = generate(server, windowed.prompts)
        counted = counters(server)
    assert tokens == windowed.expected
    for event in "prefill", "decode", "verify", "full", "window", "soft cap", "cascade":
        assert server.events[event] == 2, event
    # A fault in the draft's attention changes no token, but a model must accept its own drafts.
    assert counted["spec_decode_num_accepted_tokens"] == counted["spec_decode_num_draft_tokens"] > 0


def test_eagle_with_mixed_batches_in_full_graphs(serve, target, tmp_path):
    drafts = drafts_by("eagle", eagle_head.eagle(tmp_path / "head", target))
    with serve(target, drafts=drafts, graph_sizes=[3, 12, 32], graph_mode="FULL") as server:
        server.forget_events()
        tokens = generate(server, target.prompts)
        counted = counters(server)
    assert tokens == target.expected
    assert counted["spec_decode_num_accepted_tokens"] == counted["spec_decode_num_draft_tokens"] > 0
    assert server.events.keys() >= {"uneven replay", "decode"}


def test_dflash_with_a_window(serve, target, tmp_path):
    drafts = drafts_by("dflash", block_drafter.dflash(tmp_path / "drafter", target, window=8))
    with serve(target, drafts=drafts, graph_sizes=[4, 12]) as server:
        server.forget_events()
        tokens = generate(server, target.prompts)
        counted = counters(server)
    assert tokens == target.expected
    assert counted["spec_decode_num_accepted_tokens"] == counted["spec_decode_num_draft_tokens"] > 0
    assert server.events.keys() >= {"non-causal", "window", "replay"}


def test_dspark_with_adaptive_verification(serve, target, tmp_path):
    drafter = block_drafter.dspark(tmp_path / "drafter", target)
    drafts = drafts_by("dspark", drafter, enable_adaptive_verification=True)
    count = NEW_TOKENS - block_drafter.DRAFTS  # The drafter knows nothing past the answers' end.
    with serve(target, drafts=drafts, graph_sizes=[4, 12]) as server:
        server.forget_events()
        tokens = generate(server, target.prompts, max_tokens=count)
        counted = counters(server)
    assert tokens == [answer[:count] for answer in target.expected]
    accepted, verified, drafted = (
        counted[f"spec_decode_num_{each}_tokens"] for each in ("accepted", "verified", "draft")
    )
    assert 0 < accepted == verified < drafted
    assert server.events.keys() >= {"non-causal", "uneven replay"}


def test_a_layer_on_each_of_two_pipeline_stages(serve, windowed):
    with serve(windowed, "--pipeline-parallel-size=2") as server:
        server.forget_events()
        tokens = generate(server, windowed.prompts)
    assert tokens == windowed.expected
    assert [server.events[each] for each in ("decode", "window", "full")] == [2, 1, 1]


def test_decode_in_padded_graphs(serve, windowed):
    with serve(windowed, graph_sizes=[3]) as server:
        server.forget_events()
        tokens = generate(server, windowed.prompts)
    assert tokens == windowed.expected
    assert server.events.keys() >= {"decode", "replay", "padding", "window"}


@pytest.mark.ci
def test_latent_attention_with_drafts_and_remote_experts_over_tls(serve, tiny):
    model = tiny("deepseek", remote_experts=True, over_tls=True)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    with serve(model, "--attention-backend=SLOTWISE_MLA", drafts=drafts) as server:
        server.forget_events()
        tokens = generate(server, model.prompts)
    assert tokens == model.expected
    assert server.events.keys() >= {"latent", "verify", "expert read"}


def test_sinks_and_remote_experts_with_biases_and_metrics_on_two_ranks(serve, tiny, tmp_path):
    model = tiny("gpt_oss", remote_experts=True)
    (folder := tmp_path / "metrics").mkdir()
    with serve(model, "--tensor-parallel-size=2", PROMETHEUS_MULTIPROC_DIR=str(folder)) as server:
        server.forget_events()
        before = expert_counters(server)
        tokens = generate(server, model.prompts)
        added = {key: value - before[key] for key, value in expert_counters(server).items()}
        counted = counters(server)
    assert tokens == model.expected
    for event in "sinks", "window", "full", "expert read":
        assert server.events[event] == 2, event
    names = "hits", "misses", "reads", "waits", "wait_seconds"
    assert all(added[name, rank] > 0 for name in names for rank in (0, 1))
    computed = sum(len(prompt) + NEW_TOKENS - 1 for prompt in model.prompts)
    computed -= counted["prefix_cache_hits"]
    uses = sum(added[name, rank] for name in ("hits", "misses") for rank in (0, 1))
    assert uses == computed * 2 * 2  # A token uses two experts in each of two layers.


def test_chunks_and_remote_experts_beside_a_checkpoint_in_files(serve, tiny):
    model = tiny("llama4", remote_experts=True).from_files()
    with serve(model) as server:
        server.forget_events()
        tokens = generate(server, model.prompts)
    assert tokens == model.expected
    assert server.events.keys() >= {"chunk", "full", "expert read"}


def test_heads_of_two_sizes_and_shared_kv_in_graphs(serve, tiny):
    model = tiny("gemma4")
    with serve(model, graph_sizes=[3]) as server:
        server.forget_events()
        tokens = generate(server, model.prompts)
    assert tokens == model.expected
    assert server.events.keys() >= {"head 64", "head 128", "window", "replay"}


def test_an_adapter_from_a_weight_server(serve, windowed, tmp_path):
    with serve(windowed, "--enable-lora", "--max-lora-rank=8") as server:
        server.forget_events()
        expected = adapter.send(windowed, f"{server.url}/v1/load_lora_adapter", tmp_path)
        tokens = generate(server, windowed.prompts, model=adapter.NAME)
    assert tokens == expected
    assert server.events["decode"]


def test_another_models_weights_stop_the_server_with_the_cause(serve, windowed, smollm2):
    other = json.dumps({"address": smollm2.address, "name": SMOLLM2})
    cause = f"{SMOLLM2} at {smollm2.address} does not fit this model"
    with pytest.raises(Stopped, match=cause), serve(windowed, "--model-loader-extra-config", other):
        pass
