"""Sinks, chunks, values of their own size and latents, against fp64 on each backend."""

import numpy as np
import pytest
import torch

from slotwise.kvcache import LayerSpec, PagedAttention
from tests.kvcache.flashinfer_harness import FP8
from tests.kvcache.own_engine import LATENT, Engine, decode_in_a_graph, run_mixed_batch

STEPS = [300, 0, 17, 5], [4, 640, 0, 129], [0, 0, 0, 0], [128, 257, 66, 639]
RARE = pytest.mark.slow, pytest.mark.rare


def named(**kinds):
    return pytest.mark.parametrize("kind", kinds.values(), ids=kinds)


ON_TORCH = named(
    sinks={"sinks": True},
    capped_sinks={"sinks": True, "window": 7, "soft_cap": 2.0},
    chunk={"chunk": 7},
    long_chunk={"chunk": 128, "layout": "HND"},
    narrow_v={"v_head_dim": 24, "sinks": True},
    wide_v={"v_head_dim": 80, "kv_dtype": FP8},
    latent=LATENT | {"head_dim": 24, "v_head_dim": 16},
    latent_fp8=LATENT | {"head_dim": 24, "v_head_dim": 16, "kv_dtype": FP8, "layout": "HND"},
)


@pytest.mark.filterwarnings("ignore:using torch attention")
class TestOnTorch:
    @ON_TORCH
    @pytest.mark.parametrize("tokens_per_row", [1, 4])
    def test_decode(self, device, kind, tokens_per_row):
        engine = Engine(device, STEPS[0], dtype=torch.float32, **kind)
        decode_in_a_graph(engine, tokens_per_row, STEPS)
        assert engine.attention.backends == ["torch"]

    @ON_TORCH
    def test_mixed_batch(self, device, kind):
        engine = Engine(device, [300, 0, 280, 130, 200, 0, 9], dtype=torch.float32, **kind)
        run_mixed_batch(engine, [1, 1, 280, 1, 0, 2, 4])


@pytest.mark.usefixtures("flashinfer")
class TestOnFlashInfer:
    DENSE = named(
        sinks={"sinks": True},
        windowed_sinks={"sinks": True, "window": 150, "layout": "HND"},
        chunk={"chunk": 64},
        chunk_of_odd_pages={"chunk": 258, "page_size": 3, "width": 220, "sinks": True},
    )

    @DENSE
    @pytest.mark.parametrize("tokens_per_row", [1, 4])
    def test_decode(self, device, kind, tokens_per_row):
        engine = Engine(device, STEPS[0], **kind)
        decode_in_a_graph(engine, tokens_per_row, STEPS)
        assert engine.attention.backends == ["flashinfer-device"]

    @DENSE
    def test_mixed_batch(self, device, kind):
        engine = Engine(device, [300, 0, 280, 130, 200, 0, 129, 256], **kind)
        run_mixed_batch(engine, [1, 1, 280, 1, 0, 2, 4, 128])
        assert engine.attention.backends == ["flashinfer-device", "flashinfer-prefill"]

    @pytest.mark.parametrize(
        ("heads", "num_kv_heads", "head_dim", "fields"),
        [
            pytest.param(64, 8, 64, {"window": 128, "sinks": True}, id="gpt-oss"),
            pytest.param(40, 8, 128, {"chunk": 128}, id="llama-4", marks=pytest.mark.slow),
            pytest.param(8, 2, 256, {"window": 128}, id="gemma-4-local", marks=RARE),
            pytest.param(16, 1, 512, {}, id="gemma-4-global", marks=RARE),
        ],
    )
    def test_heads_of_real_models(self, device, heads, num_kv_heads, head_dim, fields):
        shape = {"heads": heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        engine = Engine(device, [300, 0, 130], width=19, **shape, **fields)
        decode_in_a_graph(engine, 3, [[0, 304, 129]])
        run_mixed_batch(engine, [0, 2, 20])
        assert engine.attention.backends == ["flashinfer-device", "flashinfer-prefill"]

    def test_the_fallbacks_take_chunks_and_sinks(self, device):
        engine = Engine(device, STEPS[0], chunk=128, sinks=True, decode="each")
        decode_in_a_graph(engine, 3, STEPS)
        run_mixed_batch(engine, [9, 200, 1, 0])
        assert engine.attention.backends == ["flashinfer-each", "flashinfer-unsplit"]

    @pytest.mark.parametrize(
        ("heads", "tokens_per_row", "options"),
        [(16, 1, {}), (128, 2, {"layout": "HND"}), (20, 8, {"page_size": 1, "width": 640})],
    )
    def test_latent_decode(self, device, heads, tokens_per_row, options):
        """With 20 heads, FlashInfer's own tiles would lose a key of the row of 130."""
        steps = [300, 0, 130, 8], [0, 640, 65, 0]
        engine = Engine(device, steps[0], **LATENT | {"heads": heads} | options)
        decode_in_a_graph(engine, tokens_per_row, steps)
        assert engine.attention.backends == ["flashinfer-latent-device"]

    def test_latent_mixed_batch(self, device):
        engine = Engine(device, [300, 0, 70, 130, 200, 0], **LATENT | {"heads": 20})
        run_mixed_batch(engine, [1, 1, 70, 8, 0, 2])
        names = ["flashinfer-latent-device", "flashinfer-latent-prefill"]
        assert engine.attention.backends == names

    @pytest.mark.slow
    @pytest.mark.rare
    @pytest.mark.parametrize(
        ("decode", "names"), [("device", ["device", "prefill"]), ("each", ["each", "unsplit"])]
    )
    def test_values_of_their_own_size(self, device, decode, names):
        kind = {"head_dim": 192, "v_head_dim": 128, "sinks": True, "decode": decode}
        engine = Engine(device, STEPS[0], **kind)
        decode_in_a_graph(engine, 4, STEPS)
        run_mixed_batch(engine, [1, 1, 66, 3])
        assert engine.attention.backends == [f"flashinfer-{name}" for name in names]

    @pytest.mark.slow
    @pytest.mark.rare
    def test_latents_in_fp8(self, device):
        engine = Engine(device, [300, 0, 70], **LATENT, kv_dtype=FP8)
        run_mixed_batch(engine, [1, 1, 70])
        assert "torch" not in engine.attention.backends

    @pytest.mark.slow
    def test_more_latent_rows_than_clusters(self, device):
        lengths = np.random.default_rng(0).integers(0, 80, (2, 300)).tolist()
        lengths[1][7] = 2000
        decode_in_a_graph(Engine(device, lengths[0], width=125, max_rows=300, **LATENT), 1, lengths)

    @pytest.mark.parametrize(
        ("kind", "reason"),
        [
            ({"chunk": 7}, "whole pages of 16, not 7"),
            ({"v_head_dim": 32}, "keys of 64 with values of 32"),
            (LATENT | {"head_dim": 24, "v_head_dim": 16}, "not 16 with 8"),
            (LATENT | {"window": 9}, "no window"),
            (LATENT | {"heads": 129}, "takes 128 heads"),
        ],
    )
    def test_what_it_refuses_runs_on_torch_with_one_warning(self, device, kind, reason):
        engine = Engine(device, [30, 9], width=2, **kind)
        with pytest.warns(UserWarning, match=f"using torch attention.*{reason}") as given:
            run_mixed_batch(engine, [1, 5])
        assert (len(given), engine.attention.backends) == (1, ["torch"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window": 4, "chunk": 4}, "a window or a chunk, not both"),
        ({"chunk": 0}, "chunk must be from 1"),
        ({"v_head_dim": 1.5}, "v_head_dim must be an integer"),
        ({"sinks": torch.zeros(4)}, "sinks must be True or False, not a Tensor"),
        ({"latent": True}, "needs v_head_dim"),
        ({"latent": True, "v_head_dim": 65}, "needs v_head_dim"),
        ({"latent": True, "v_head_dim": 32, "num_kv_heads": 2}, "one KV head, not 2"),
        ({"shares_kv_with": -1}, "shares_kv_with must be from 0"),
    ],
)
def test_impossible_layers_are_refused(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LayerSpec(**{"num_kv_heads": 1, "head_dim": 64} | fields)


def test_equal_layers_are_equal_however_they_are_written():
    assert LayerSpec(2, 64, v_head_dim=np.int64(64), sinks=np.False_) == LayerSpec(2, 64)
    sharer = LayerSpec(2, 64, window=8, shares_kv_with=0)
    assert sharer.for_attention() == LayerSpec(2, 64, window=8)
    assert (sharer.numbers_per_token, LayerSpec(2, 64, v_head_dim=16).numbers_per_token) == (0, 160)


def test_arguments_must_suit_the_layer():
    def planned(**fields):
        attention = PagedAttention(LayerSpec(1, 8, **fields), 2, 4, device="cpu")
        attention.plan(torch.zeros(1, 1).int(), torch.ones(1).int())
        return attention

    q, k, pool = (torch.zeros(size).bfloat16() for size in ((1, 2, 8), (1, 1, 8), (1, 4, 1, 8)))
    with pytest.raises(ValueError, match="sinks=True, but no sinks were given"):
        planned(sinks=True).run(q, (pool, pool))
    with pytest.raises(ValueError, match="sinks=False, but sinks were given"):
        planned().run(q, (pool, pool), sinks=torch.zeros(2))
    with pytest.raises(ValueError, match=r"sinks has shape \[1\], expected \[2\]"):
        planned(sinks=True).run(q, (pool, pool), sinks=torch.zeros(1))
    with pytest.raises(ValueError, match=r"the V pool has shape .* expected \[1, 4, 1, 4\]"):
        planned(v_head_dim=4).run(q, (pool, pool))
    with pytest.raises(TypeError, match="v must be a tensor"):
        planned().append(k, None, (pool, pool))
    with pytest.raises(ValueError, match="v must be None"):
        planned(v_head_dim=4, latent=True).append(k, k, pool)
    with pytest.raises(TypeError, match="pool is one tensor"):
        planned(v_head_dim=4, latent=True).run(q, (pool, pool))
