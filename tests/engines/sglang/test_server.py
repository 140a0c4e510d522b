"""SGLang's server on our attention, with weights from our server, against transformers."""

import json

import pytest

from tests.engines import adapter, block_drafter, eagle_head, models
from tests.engines.models import CHAT, NEW_TOKENS
from tests.engines.server import Server, Stopped

ENVIRONMENT = {
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",  # it would spend a minute compiling a few small functions
    "HF_HUB_OFFLINE": "1",
}
FLAGS = [
    "--attention-backend=slotwise",
    "--device=cpu",
    "--dtype=float32",
    "--context-length=128",
    "--max-total-tokens=1024",
    "--max-running-requests=3",  # the fourth prompt waits, and then finds its prefix cached
    "--chunked-prefill-size=32",
    "--skip-server-warmup",
]
NGRAMS = [
    "--speculative-algorithm=NGRAM",
    "--speculative-ngram-max-bfs-breadth=1",
    "--speculative-num-draft-tokens=4",
]
CHAIN = [
    "--speculative-num-steps=3",
    "--speculative-eagle-topk=1",
    "--speculative-num-draft-tokens=4",
]
FEWEST_STEPS = NEW_TOKENS // 4  # of verification, if every draft is accepted
GRAPHS = "--cuda-graph-backend-decode=full"  # SGLang's CUDA graph runners, on a recorder
PREFILL_GRAPHS = [
    "--cuda-graph-backend-prefill=full",
    '--cuda-graph-config={"prefill": {"full_prefill_max_req": 3}}',
]
NO_PREFILL_GRAPHS = "--cuda-graph-backend-prefill=disabled"
PAGED_EXPERTS = [
    "--enable-paged-experts",
    "--paged-experts-num-resident=2",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
]
FEW_HOST_ROWS = "--paged-experts-host-memory-gb=0.002"


@pytest.fixture
def serve(tmp_path):
    def serve(model, *flags, **environment):
        launch = ["-m", "tests.engines.sglang.launch_server", "--model-path", model.folder]
        command = [*launch, *FLAGS, *model.weight_flags, *flags]
        return Server(command, ENVIRONMENT | environment, tmp_path)

    return serve


@pytest.fixture
def target(tmp_path):
    """With no weight server: see `from_files`."""
    checkpoint = block_drafter.target(tmp_path / "target")
    return models.ServedModel(checkpoint, checkpoint, address=None, options={})


def generate(server, prompts, **more):
    """The tokens, and SGLang's report on each request."""
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    results = server.post("/generate", input_ids=prompts, sampling_params=greedy, **more).json()
    return [x["output_ids"] for x in results], [x["meta_info"] for x in results]


def from_files(algorithm, folder):
    return [
        f"--speculative-algorithm={algorithm}",
        f"--speculative-draft-model-path={folder}",
        "--load-format=auto",
        "--model-loader-extra-config={}",
    ]


def drafting(model):
    return [
        "--speculative-algorithm=STANDALONE",
        f"--speculative-draft-model-path={model.folder}",
        *CHAIN,
    ]


@pytest.mark.ci
def test_smollm2_with_pages_mixed_batches_a_shared_prefix_and_a_chat(serve, smollm2):
    with serve(smollm2, "--page-size=16", "--enable-mixed-chunk") as server:
        tokens, reports = generate(server, smollm2.prompts)
        reply = server.chat(CHAT, NEW_TOKENS)
    assert tokens == smollm2.expected
    assert reply == smollm2.expected_reply
    assert reports[-1]["cached_tokens"] >= 16
    assert server.events.keys() >= {"prefill", "mixed", "decode", "full"}
    assert not server.events["cascade"]


@pytest.mark.ci
def test_windows_soft_caps_and_cascade_on_two_ranks_with_a_draft_model(serve, windowed):
    flags = "--tp-size=2", "--disable-hybrid-swa-memory", *drafting(windowed)
    with serve(windowed, *flags, SLOTWISE_CASCADE="1") as server:
        tokens, reports = generate(server, windowed.prompts)
    assert tokens == windowed.expected
    for event in "prefill", "decode", "verify", "full", "window", "soft cap", "cascade":
        assert server.events[event] == 2, event
    assert server.events["row slices"]
    assert max(x["spec_accept_rate"] for x in reports) > 0.5


def test_a_model_accepts_all_its_own_drafts(serve, tmp_path):
    """A fault in a draft's attention changes no token, only this.

    SGLang's draft holds each token one place early. So it lacks a prompt's first, which here lies
    outside the window, and a shared prefix would end in another request's token.
    """
    checkpoint = models.windowed(tmp_path / "checkpoint" / "shallow", layers=1)
    with models.served(checkpoint, tmp_path) as model:
        prompts = [prompt for prompt in model.prompts if len(prompt) > 8]
        flags = "--disable-hybrid-swa-memory", "--disable-radix-cache", *drafting(model)
        with serve(model, *flags) as server:
            tokens, reports = generate(server, prompts)
    assert tokens == models.greedy(models.stock(checkpoint), prompts)
    assert [x["spec_verify_ct"] for x in reports] == [FEWEST_STEPS] * 3
    assert server.events.keys() >= {"decode", "verify"}


def eagle(target, folder):
    """The head holds each token one place early, so a shared prefix would end in another's."""
    config = eagle_head.eagle(folder, target) / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "LlamaForCausalLMEagle"))
    return [*from_files("EAGLE", folder), *CHAIN, "--disable-radix-cache"]


def test_an_eagle_head_and_mixed_batches_in_full_graphs(serve, target, tmp_path):
    flags = *eagle(target, tmp_path / "head"), GRAPHS, *PREFILL_GRAPHS, "--enable-mixed-chunk"
    with serve(target, *flags, "--page-size=4") as server:
        server.forget_events()
        tokens, reports = generate(server, target.prompts)
    assert tokens == target.expected
    assert max(x["spec_verify_ct"] for x in reports) == FEWEST_STEPS
    runners = "target Prefill", "target Decode", "draft EAGLEDraft", "draft EAGLEDraftExtend"
    assert server.events.keys() >= {"mixed", "ragged", *(f"{x}CudaGraphRunner" for x in runners)}


def test_an_eagle_head_under_dp_attention(serve, target, tmp_path):
    """The ranks' batches differ, so SGLang pads the draft model's after they are planned."""
    flags = *eagle(target, tmp_path / "head"), "--tp-size=2", "--attn-dp-size=2"
    flags += "--enable-dp-lm-head", "--max-running-requests=4", "--chunked-prefill-size=128"
    with serve(target, *flags) as server:
        tokens, reports = generate(server, target.prompts[:3])
        alone, _ = generate(server, target.prompts[3:])  # the other rank is idle
    assert tokens + alone == target.expected
    assert [x["spec_verify_ct"] for x in reports] == [FEWEST_STEPS] * 3
    assert server.events["decode"] == server.events["verify"] == 2


def test_a_dflash_drafter_with_a_window_has_all_its_drafts_accepted(serve, target, tmp_path):
    flags = from_files("DFLASH", block_drafter.dflash(tmp_path / "drafter", target, window=8))
    with serve(target, *flags, "--page-size=4") as server:
        tokens, reports = generate(server, target.prompts)
    assert tokens == target.expected
    assert [x["spec_verify_ct"] for x in reports] == [FEWEST_STEPS] * 4
    assert server.events.keys() >= {"non-causal", "window", "verify"}


def test_dspark_with_adaptive_verification_in_graphs(serve, target, tmp_path):
    """Each token costs so much that doubtful drafts are left out, though all are right."""
    sizes = [*range(1, 13)]
    costs = {"sample_batch_tokens": sizes, "sample_steps_per_sec": [99 / (1 + x) for x in sizes]}
    (tmp_path / "costs.json").write_text(json.dumps(costs | {"max_batch_tokens": 12}))
    flags = from_files("DSPARK", block_drafter.dspark(tmp_path / "drafter", target))
    flags += [f"--speculative-dspark-sps-table-path={tmp_path / 'costs.json'}"]
    flags += [GRAPHS, NO_PREFILL_GRAPHS, "--disable-overlap-schedule"]
    with serve(target, *flags, SGLANG_RAGGED_VERIFY_MODE="compact") as server:
        server.forget_events()
        tokens, reports = generate(server, target.prompts)
    assert tokens == target.expected
    runners = "target DecodeCudaGraphRunner", "draft DecodeCudaGraphRunner"
    assert server.events.keys() >= {"ragged", "uneven", *runners}
    assert 4 * FEWEST_STEPS < sum(x["spec_verify_ct"] for x in reports) < 4 * 2 * FEWEST_STEPS


def test_ngram_drafts(serve, smollm2):
    with serve(smollm2, *NGRAMS) as server:
        tokens, _ = generate(server, smollm2.prompts)
        again, reports = generate(server, smollm2.prompts)  # its corpus now holds the answers
    assert tokens == again == smollm2.expected
    assert server.events["verify"]
    assert min(x["spec_accept_rate"] for x in reports) > 0.5


@pytest.mark.ci
def test_latent_attention_and_remote_experts_over_tls_below_too_few_host_rows(serve, tiny):
    model = tiny("deepseek", remote_experts=True, over_tls=True)
    with serve(model, "--page-size=4", *PAGED_EXPERTS, FEW_HOST_ROWS) as server:
        server.forget_events()
        tokens, _ = generate(server, model.prompts)
    assert tokens == model.expected
    assert server.events.keys() >= {"latent", "prefill", "decode", "expert read"}


def test_sinks_a_pool_for_windows_and_remote_experts_with_biases(serve, tiny):
    model = tiny("gpt_oss", remote_experts=True)
    with serve(model, "--page-size=4", *PAGED_EXPERTS, FEW_HOST_ROWS) as server:
        server.forget_events()
        tokens, _ = generate(server, model.prompts)
    assert tokens == model.expected
    assert server.events.keys() >= {"sinks", "window", "full", "expert read"}


def test_chunks_and_remote_experts_that_all_fit_in_host_rows(serve, tiny):
    model = tiny("llama4", remote_experts=True)
    with serve(model, "--page-size=4", *PAGED_EXPERTS) as server:
        assert server.events["expert read"]
        server.forget_events()
        tokens, _ = generate(server, model.prompts)
    assert tokens == model.expected
    assert server.events.keys() >= {"chunk", "full"}
    assert not server.events["expert read"]


def test_heads_of_two_sizes_and_shared_kv_with_ngram_drafts_in_graphs(serve, tiny):
    model = tiny("gemma4")
    # SGLang has weights for the K and V that these layers borrow.
    model.options["padded"] = [f"*.[23].self_attn.{x}.weight" for x in ("qkv_proj", "k_norm")]
    with serve(model, "--page-size=4", *NGRAMS, GRAPHS, *PREFILL_GRAPHS) as server:
        assert server.events.keys() >= {"head 64", "head 128", "window"}
        server.forget_events()
        tokens, _ = generate(server, model.prompts)
        again, reports = generate(server, model.prompts)
    assert tokens == again == model.expected
    runners = "target PrefillCudaGraphRunner", "target DecodeCudaGraphRunner"
    assert server.events.keys() >= {"verify", *runners}
    assert max(x["spec_accept_rate"] for x in reports) > 0


def test_an_adapter_from_a_weight_server(serve, windowed, tmp_path):
    flags = "--enable-lora", "--max-lora-rank=8", "--lora-target-modules", *adapter.TARGETS
    flags += "--lora-backend=torch_native", "--disable-hybrid-swa-memory"
    with serve(windowed, *flags, f"--admin-api-key={adapter.KEY}") as server:
        expected = adapter.send(windowed, f"{server.url}/load_lora_adapter", tmp_path)
        tokens, _ = generate(server, windowed.prompts, lora_path=adapter.NAME)
    assert tokens == expected
    assert server.events["decode"]


def test_a_refusal_stops_the_server_and_names_the_flag(serve, windowed):
    advice = "pass --speculative-ngram-max-bfs-breadth 1"
    with pytest.raises(Stopped, match=advice), serve(windowed, "--speculative-algorithm=NGRAM"):
        pass
