"""The four commands, as a user runs them."""

import shutil
import signal
from pathlib import Path

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, WeightClient
from tests.rdma import samples
from tests.rdma.hosts import SLOTWISE, ServerProcess, slotwise


def test_pack_then_verify_with_awkward_paths(store, records, tmp_path):
    target = tmp_path / "[bold]my störe[/bold]" / "x"
    packed = slotwise("pack", f"{store.parent / 'model'}/", target)
    assert packed.stdout.startswith(f"packed model into {target}: 2 layers of 4 experts")
    assert "100%" in packed.stderr
    assert samples.stored_records(target) == records
    verified = slotwise("verify", target)
    assert (verified.returncode, verified.stdout) == (0, "all 8 records match their checksums\n")


def test_verify_names_each_damaged_record(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "store")
    first, second = sorted(copy.glob("*.xpr"))
    samples.flip_byte(first, 100)
    samples.flip_byte(first, 3 * 8192 - 1)
    second.write_bytes(second.read_bytes()[:-1])
    result = slotwise("verify", copy)
    assert result.stdout.splitlines() == [
        "layer 0, expert 0: wrong header",
        "layer 0, expert 2: wrong checksum",
        f"layer 1, expert 3: {second.name} ends early",
    ]
    assert result.returncode == 1
    with pytest.raises(ValueError, match="the store is damaged"):
        ExpertServer(copy)


def test_verify_takes_an_upstream_store(tmp_path):
    assert "no checksums" in slotwise("verify", samples.make_nvfp4_store(tmp_path)).stdout


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_server_loads_no_torch_and_stops_cleanly_with_a_client_attached(store, records, stop):
    # A script's background job ignores SIGINT, and the server would inherit that from pytest.
    launcher = ["env", "--default-signal=INT", *SLOTWISE]
    with (
        ServerProcess("serve-experts", store, launcher=launcher, listen="127.0.0.1:0") as server,
        ExpertClient(server.address) as client,
    ):
        assert client.fetch(0, 0) == records[0, 0]
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        server.process.send_signal(stop)
        assert server.process.wait(20) == 0


def test_serve_weights(store, tmp_path):
    adapter = samples.write_safetensors(tmp_path / "lora" / "adapter_model.safetensors", {})
    with ServerProcess(
        "serve-weights", store.parent / "model", adapter, listen="127.0.0.1:0"
    ) as server:
        assert server.banner.startswith("serving model, lora on 127.0.0.1:")
        with WeightClient(server.address, "model") as client:
            assert len(client.tensors) == 25
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("pack ./nowhere out", "nowhere is not a folder"),
        ("pack a/b/c out", "'a/b/c' is no folder"),
        ("pack {store} out", "has no model.safetensors"),
        ("verify nowhere", "no such folder"),
        ("serve-experts {model}", "`slotwise pack` makes one"),
        ("serve-experts {store} --listen 9909", "write HOST:PORT"),
        ("serve-experts {store} --listen {taken}", "already in use"),
        ("serve-experts {store} --listen {free} --allow 10.0.0/8", "not a network"),
        ("serve-experts {store} --listen {free} --rail nope", "RDMA device|pyverbs"),
        ("serve-experts {store} --listen {free} --tls-cert a", "needs both"),
        ("serve-weights {model} --listen {free} --tls-cert a --tls-ca b", "TLS files a, b"),
    ],
)
def test_a_mistake_gets_one_line(store, tmp_path, command, cause):
    with ExpertServer(store, rails=None) as other:
        values = {"store": store, "model": store.parent / "model", "taken": other.address}
        words = [word.format(free="127.0.0.1:0", **values) for word in command.split()]
        result = slotwise(*words, cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert any(option in line for option in cause.split("|"))
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
