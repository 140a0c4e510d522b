"""Caches that FlashInfer accepts, and a small model that checks every row against fp64."""

import contextlib
import itertools

import torch

from ptx_emulator import Graph
from slotwise.kvcache import append_kv
from tests.kvcache.reference import dense_attention, make_cache

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 64
FP8 = torch.float8_e4m3fn
DECODE_BACKENDS = ("device", "each")


def flashinfer_cache(device, decode="auto", kernels="triton", **changes):
    """Its pages are shuffled, and NaN until written."""
    torch.manual_seed(0)
    sizes = {"num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "num_pages": 640, "page_size": 16}
    limits = {"max_seq_len": 8192, "dtype": torch.bfloat16, "decode": decode}
    return make_cache(device, kernels, **sizes | limits | changes)


def noise(cache, tokens, heads, spread=1.0):
    values = torch.randn(tokens, heads, cache.layers[0].head_dim, device=cache.device)
    return (spread * values).to(cache.dtype)


def load(cache, lengths):
    """Give the requests `{id: tokens}` random K and V, without attending."""
    for request_id in lengths.keys() - cache.request_ids:
        cache.acquire(request_id)
    step = cache.step(lengths)
    qo_indptr = torch.tensor([0, *itertools.accumulate(lengths.values())])
    for layer, (k_scale, v_scale) in enumerate(cache.pool.config.scales):
        k, v = (noise(cache, step.num_tokens, cache.layers[0].num_kv_heads) for _ in "kv")
        options = {"layout": cache.pool.config.layout, "k_scale": k_scale, "v_scale": v_scale}
        pages = cache.layer_pages(layer)
        append_kv(k, v, pages, step.metadata, qo_indptr, kernels="torch", **options)


def assert_rows_close(out, expected, tolerance=0.01):
    """Relative to each token's norm: a long row's output is too small for an absolute bound."""
    error = (out.double() - expected.double()).flatten(1).norm(dim=1)
    allowed = tolerance * expected.double().flatten(1).norm(dim=1)
    assert (error <= allowed).all(), f"errors {error.tolist()} exceed {allowed.tolist()}"


def assert_lse_close(lse, expected):
    """In base 2, so 0.02 is a sum that is off by 1.4%."""
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), expected, atol=0.02, rtol=0)


class Layers:
    """One attention call a layer, on inputs that stay in place so that a graph can hold them."""

    def __init__(self, cache, options=({}, {}), tokens=8, heads=HEADS, tolerance=0.01):
        self.cache, self.options, self.tolerance = cache, options, tolerance
        self.q = noise(cache, tokens, heads)
        self.k = noise(cache, tokens, cache.layers[0].num_kv_heads)
        # A new token's value stands out, so that losing it shows even in a long row.
        self.v = noise(cache, tokens, cache.layers[0].num_kv_heads, spread=20)

    def __call__(self, step):
        inputs = [part[: step.num_tokens] for part in (self.q, self.k, self.v)]
        return [step.attend(layer, *inputs, **each) for layer, each in enumerate(self.options)]

    def check(self, outs, new_tokens):
        """`new_tokens` is `{id: count}` in batch order, or ids, with None for an idle row."""
        rows = new_tokens.items() if isinstance(new_tokens, dict) else [(i, 1) for i in new_tokens]
        for layer, (out, options) in enumerate(zip(outs, self.options, strict=True)):
            first = 0
            for request_id, count in rows:
                own = slice(first, first := first + count)
                if request_id is None:
                    assert not out[own].any()
                else:
                    k, v = self.cache.read(request_id, layer)
                    expected = dense_attention(self.q[own], k, v, **options)
                    assert_rows_close(out[own], expected, self.tolerance)
            assert not out[first:].any()


@contextlib.contextmanager
def capturing(device):
    """A caller's own CUDA graph. torch's default stream for it may be another device's."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        yield graph


def capture_own_graph(device, work):
    """Capture `work` as a caller would, without `DecodeGraph`. It runs once on the way."""
    if device == "cpu":
        with (graph := Graph()).recording():
            result = work()
    else:
        with capturing(device) as graph:
            result = work()
        graph.replay()
    return graph.replay, result
