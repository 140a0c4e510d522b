"""A plug-in's steps on the engine's own pool and batch, captured and then replayed."""

from dataclasses import replace

import pytest
import torch

from ptx_emulator import counted
from slotwise.kvcache import LayerSpec, transfer
from slotwise.kvcache.attention import backend
from tests.engines.replayed_step import PLAIN, TOLERANCE, ReplayedStep
from tests.engines.traffic import DEVICE, Traffic

pytestmark = pytest.mark.emulator

# Long rows are split, lengths lie on each side of a page's end, and missing rows are padding.
BATCHES = [600, 17, 32, 257], [5, 333], [48, 49, 640]
LAYERS = {
    "bf16": {},
    "fp8": {"kv_dtype": torch.float8_e4m3fn, "scales": (0.25, 2.0)},
    "sinks": {"spec": replace(PLAIN, window=40, sinks=True)},
    "chunks": {"spec": replace(PLAIN, chunk=48)},
    "narrower v": {"spec": replace(PLAIN, head_dim=192, v_head_dim=128)},
    "latent": {"spec": LayerSpec(1, 512 + 64, v_head_dim=512, latent=True)},
}


def assert_replays(engine, tokens_per_row, counts=(None, None, None), **options):
    """Each replay is right, and needs nothing of the host."""
    torch.manual_seed(0)
    with Traffic() as traffic:
        layer = engine.Layer(engine.OURS, tokens_per_row, **options)
        step = ReplayedStep(layer, tokens_per_row, traffic)
        # CSR arrays, schedule, attention and its merge, which the latent kernel does itself.
        assert step.in_graph["kernels"] >= (3 if layer.spec.latent else 4)
        assert (step.in_graph["uploads"], step.in_graph["waits"]) == (0, 0)
        for batch in zip(BATCHES, counts, strict=True):
            seen, error = step.run(*batch)
            assert error < TOLERANCE
            assert seen == {"kernels": 0, "operators": 0, "uploads": 0, "waits": 0}


def assert_reads_a_shared_prefix_once(engine, monkeypatch, tokens_per_row, counts=None, **options):
    """Only with the setting. The group forms after the capture, and breaks in the next replay."""
    # Four rows would spare an H100 too little to be grouped.
    monkeypatch.setattr(backend, "count_multiprocessors", lambda device: 8)
    backends, sectors = {}, {}
    for setting in "0", "1":
        monkeypatch.setenv("SLOTWISE_CASCADE", setting)
        torch.manual_seed(0)
        with Traffic() as traffic:
            layer = engine.Layer(engine.OURS, tokens_per_row, **options)
            step = ReplayedStep(layer, tokens_per_row, traffic)
            with counted() as launches:
                together = step.run([600, 580, 640, 593], counts, shared_pages=36)
            apart = step.run(BATCHES[0], counts)
        assert (step.in_graph["uploads"], step.in_graph["waits"]) == (0, 0)
        for seen, error in together, apart:
            assert error < TOLERANCE
            assert not any(seen.values())
        backends[setting], sectors[setting] = layer.backends, sum(x.loads.sectors for x in launches)
    assert backends == {"0": ["flashinfer-device"], "1": ["flashinfer-cascade"]}
    assert sectors["1"] < 0.6 * sectors["0"]


@pytest.mark.parametrize("tokens_per_row", [1, 4], ids=["decode", "verify"])
@pytest.mark.parametrize("kind", LAYERS)
def test_decode_and_verification(engine, flashinfer, kind, tokens_per_row):
    assert_replays(engine, tokens_per_row, **LAYERS[kind])


@pytest.mark.parametrize("kind", LAYERS)
def test_adaptive_verification(engine, flashinfer, kind):
    assert_replays(engine, 4, ([1, 4, 2, 3], [4, 4], [3, 1, 1]), step="ragged", **LAYERS[kind])


@pytest.mark.parametrize("kind", ["bf16", "fp8", "sinks"])
def test_a_drafter_that_is_not_causal(engine, flashinfer, kind):
    assert_replays(engine, 4, causal=False, **LAYERS[kind])


@pytest.mark.parametrize("kind", ["bf16", "fp8", "sinks", "chunks"])
def test_mixed_batches_in_a_full_graph(engine, flashinfer, kind):
    assert_replays(engine, 1, ([1, 1, 32, 62], [5, 70], [1, 1, 1]), step="mixed", **LAYERS[kind])


@pytest.mark.parametrize(
    ("tokens_per_row", "options"),
    [
        pytest.param(1, {}, id="decode"),
        pytest.param(4, {}, id="verify"),
        pytest.param(4, {"step": "ragged", "counts": [1, 4, 2, 3]}, id="adaptive verify"),
        pytest.param(4, {"causal": False}, id="not causal"),
        pytest.param(1, LAYERS["fp8"], id="fp8"),
    ],
)
def test_cascade_attention(engine, flashinfer, monkeypatch, tokens_per_row, options):
    assert_reads_a_shared_prefix_once(engine, monkeypatch, tokens_per_row, **options)


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        ("uploads", lambda host, device: host.to(device.device)),
        ("uploads", lambda host, device: device[:2].copy_(host[:2])),
        ("uploads", lambda host, device: torch.tensor([1, 2], device="cuda")),
        ("uploads", lambda host, device: transfer.upload([1, 2], device.device)),
        ("waits", lambda host, device: device.cpu()),
        ("waits", lambda host, device: device[0].item()),
        ("waits", lambda host, device: host.copy_(device)),
        ("operators", lambda host, device: device.to(DEVICE).cumsum(0)),
        (None, lambda host, device: host.cumsum(0).cpu().tolist()),
    ],
)
def test_the_count_sees_each_kind_of_traffic(kind, work):
    with Traffic() as traffic:
        counts = traffic.of(work, torch.ones(3), torch.ones(3, device=DEVICE))
    assert counts == {each: int(each == kind) for each in counts}
