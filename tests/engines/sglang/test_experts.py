"""FP8 records in SGLang's host rows, which no CPU can compute on; refusals; an outage."""

import os
import signal
import time
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from slotwise.rdma import ExpertServer, pack
from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.options import Options
from tests.engines import outage
from tests.engines.sglang.test_server import FEW_HOST_ROWS, PAGED_EXPERTS, generate, serve
from tests.rdma.samples import floats_model
from tests.serving import shipped

__all__ = ["serve"]

EXPERTS, BLOCK = 6, (128, 128)
SHAPES = {"gate": (256, 384), "up": (256, 384), "down": (384, 256)}


@pytest.fixture
def plugin(engine):
    return import_module("slotwise.serving.plugins.sglang.experts")


@pytest.fixture
def connect(plugin, tmp_path):
    def connect(model, quantize=None, expert_cache=None, **flags):
        pack(model, tmp_path / "store", quantize=quantize)
        server = stack.enter_context(ExpertServer(tmp_path / "store"))
        with plugin.get_exec().moe.override(**{"enable_paged_experts": True} | flags):
            tier = plugin.RemoteTier(Options(experts=server.address, expert_cache=expert_cache))
        stack.enter_context(tier.client)
        return tier

    with ExitStack() as stack:
        yield connect


def fp8_checkpoint(folder):
    """Returns the tensors that SGLang's own loader would make of it."""
    torch.manual_seed(0)
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{role}_proj.weight{suffix}": tensor
        for expert in range(EXPERTS)
        for role, shape in SHAPES.items()
        for suffix, tensor in shipped.fp8(shape, BLOCK)[0].items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    shipped.edit_config(folder, quantization_config=shipped.FP8 | {"weight_block_size": BLOCK})

    def stacked(roles, suffix):
        name = "model.layers.0.mlp.experts.{}.{}_proj.weight" + suffix
        rows = ([tensors[name.format(expert, x)] for x in roles] for expert in range(EXPERTS))
        return torch.stack([*map(torch.cat, rows)])

    return {
        f"{prefix}_weight{suffix}": stacked(roles, suffix)
        for prefix, roles in {"w13": ["gate", "up"], "w2": ["down"]}.items()
        for suffix in ("", "_scale_inv")
    }


def test_fp8_rows_hold_the_checkpoints_bytes(plugin, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(plugin, "STAGING_BYTES", 700_000)  # two records
    monkeypatch.setattr(
        "sglang.srt.layers.moe.paged_experts.store.pinned_host",
        lambda shape, dtype: torch.zeros(shape, dtype=dtype),
    )
    wanted = fp8_checkpoint(tmp_path / "model")
    rows = {name: (tuple(x.shape[1:]), x.dtype) for name, x in wanted.items()}
    store = plugin._Store(rows, EXPERTS, 5, plugin._Reader(connect(tmp_path / "model"), 0, rows))
    store.bind(SimpleNamespace(**{name: x[:2] for name, x in wanted.items()}), False)
    assert store.row_expert == [2, 3, 4, 5, 0]
    for name, tensor in wanted.items():
        held = store.host[name].view(torch.uint8)
        assert torch.equal(held, tensor.view(torch.uint8)[store.row_expert])


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"enable_paged_experts": False}, "pass --enable-paged-experts"),
        ({"paged_experts_enable_disk": True}, "leave out --paged-experts-enable-disk"),
        ({"expert_cache": "25%"}, "pass --paged-experts-host-memory-gb"),
        ({"quantize": "int4"}, "int4 experts under SGLang"),
    ],
)
def test_a_refusal_says_what_to_do(connect, tmp_path, settings, advice):
    with pytest.raises(UnsupportedFeature, match=advice):
        connect(floats_model(tmp_path / "model", inter=32, hidden=64), **settings)


def test_the_right_tokens_through_an_outage_and_ctrl_c_in_one(serve, tiny, tmp_path):
    whole = tiny("gpt_oss")
    pack(whole.checkpoint, tmp_path / "store")
    with (
        outage.on_two_shards(whole, tmp_path / "store") as (model, shard),
        serve(model, "--page-size=4", *PAGED_EXPERTS, FEW_HOST_ROWS) as server,
    ):
        request = partial(generate, server, model.prompts)
        reply = outage.wait_in_an_outage(server, shard, request, until=outage.GOES_ON)
        shard.start()
        assert reply.result()[0] == model.expected
        assert outage.ENDED in server._log.read_text()

        outage.wait_in_an_outage(server, shard, request, until=outage.BEGAN)
        os.killpg(server._process.pid, signal.SIGINT)
        while server._process.poll() is None and "to force quit" not in server._log.read_text():
            time.sleep(0.2)
        server._process.send_signal(signal.SIGINT)  # the first lets open requests finish
        server._process.wait(timeout=60)
