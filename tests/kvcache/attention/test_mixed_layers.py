"""One cache with a layer of each kind, some of which give pages back, against fp64."""

from collections import defaultdict

import pytest
import torch

from slotwise.kvcache import DecodeGraph, LayerSpec, PagedKvCache
from tests.kvcache.flashinfer_harness import assert_rows_close
from tests.kvcache.reference import dense_attention

pytestmark = pytest.mark.usefixtures("flashinfer")
HEADS = 4
SPECS = [
    LayerSpec(2, 64),
    LayerSpec(2, 64, chunk=32),
    LayerSpec(1, 64, window=20, sinks=True),
    LayerSpec(1, 64, window=20, sinks=True, shares_kv_with=2),
    LayerSpec(1, 576, v_head_dim=512, latent=True),
]


class Model:
    """It remembers all K and V, since the cache does not."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.inputs = torch.empty(len(SPECS), 3, 80, HEADS, 576, device=device).bfloat16()
        self.sinks = torch.linspace(0, 4, HEADS, device=device)
        self.stored = defaultdict(list)

    def qkv(self, layer, tokens):
        spec = SPECS[layer]
        q, k, v = self.inputs[layer, :, tokens, :, : spec.head_dim]
        k, v = k[:, : spec.num_kv_heads], v[:, : spec.num_kv_heads]
        return (q, k, None if spec.latent else v) if spec.numbers_per_token else (q, None, None)

    def __call__(self, step):
        tokens, sinks = slice(step.num_tokens), {True: self.sinks, False: None}
        return [
            step.attend(layer, *self.qkv(layer, tokens), sinks=sinks[spec.sinks])
            for layer, spec in enumerate(SPECS)
        ]

    def run_and_check(self, forward, counts):
        self.inputs.normal_()
        for layer, (spec, out) in enumerate(zip(SPECS, forward(), strict=True)):
            end = 0
            for request, count in counts.items():
                own = slice(end, end := end + count)
                q, k, v = self.qkv(layer, own)
                stored = self.stored[request, spec.shares_kv_with or layer]
                if k is not None:
                    stored.append((k.clone(), (k[..., :512] if spec.latent else v).clone()))
                options = {"window": spec.window, "chunk": spec.chunk}
                options["sinks"] = self.sinks if spec.sinks else None
                expected = dense_attention(q, *map(torch.cat, zip(*stored, strict=True)), **options)
                assert_rows_close(out[own], expected)
            assert not out[end:].any()


@pytest.mark.parametrize("decode", ["device", pytest.param("each", marks=pytest.mark.slow)])
def test_prompts_then_replayed_steps_with_drafts(device, decode):
    sizes = {"num_pages": 32, "max_slots": 4, "max_seq_len": 128}
    cache = PagedKvCache.for_layers(SPECS, **sizes, device=device, decode=decode)
    model = Model(device)
    for request in range(3):
        cache.acquire(request)
    for counts in {0: 70, 1: 3, 2: 2}, {0: 21, 1: 1, 2: 27}:
        model.run_and_check(lambda: model(cache.step(counts)), counts)  # noqa: B023
    graph = DecodeGraph(cache, model, tokens_per_row=3)
    for _ in range(4):  # row 0 has drafts on both sides of the edge at 96
        model.run_and_check(graph.replay, dict.fromkeys(range(3), 3))
    assert cache.shortest_cut(0) > 0
    names = "device", "latent-device", "latent-prefill", "prefill"
    if decode == "each":
        names = "unsplit", "latent-device", "latent-each", "each"
    assert set(cache.attention_backends) == {f"flashinfer-{name}" for name in names}
