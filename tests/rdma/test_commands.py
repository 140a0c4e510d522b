"""The commands for stores and servers, as a user runs them."""

import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import huggingface_hub
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

from slotwise.rdma import ExpertClient, ExpertServer, WeightClient
from slotwise.serving.cli import app
from tests.mock_hub import COMMIT, mock_hub
from tests.rdma import samples
from tests.rdma.hosts import SLOTWISE, ServerProcess, slotwise
from tests.rdma.raw_peers import dial, eventually, frame, probe

pytestmark = pytest.mark.integration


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


def launcher_after(code):
    return [sys.executable, "-c", f"{code}\n{SLOTWISE[-1]}"]


def add_adapter(folder):
    samples.write_safetensors(folder / "adapter_model.safetensors", {"A": ("U8", [2], b"ab")})
    (folder / "adapter_config.json").write_text('{"r": 1}')


def scrape(url):
    text = build_opener(ProxyHandler({})).open(url, timeout=20).read().decode()
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_a_parent_and_a_hub_name_with_a_rescan_and_metrics(tmp_path):
    add_adapter(tmp_path / "hub" / "org" / "pirate")
    add_adapter(tmp_path / "adapters" / "old")
    log = tmp_path / "log"
    with mock_hub(tmp_path / "hub"), log.open("w") as stderr:
        hub = {"HF_ENDPOINT": huggingface_hub.constants.ENDPOINT, "HF_HUB_OFFLINE": "0"}
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path / "cache")}
        arguments = "serve-weights", tmp_path / "adapters", "org/pirate", "--metrics-port", 0
        server = ServerProcess(*arguments, env=environment, stderr=stderr)
    with server:
        assert server.banner.startswith("serving old, org/pirate on ")
        url = server.process.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        probe(url.split("/")[2])
        (tmp_path / "adapters" / "old").rename(tmp_path / "adapters" / 'a "new" one')
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: 'rescanned: added a "new" one; removed old' in log.read_text())
        with WeightClient(server.address, 'a "new" one', "tcp") as client:
            assert client.load()["A"].tolist() == list(b"ab")
            eventually(lambda: scrape(url)["slotwise_server_tcp_bytes_total",] == 2)
            metrics = scrape(url)
        assert metrics["slotwise_server_clients", "tcp"] == metrics["slotwise_server_ready",] == 1
        assert metrics["slotwise_server_errors_total", "dropped"] == 0
        held = {key[1:3] for key in metrics if key[0] == "slotwise_server_model_bytes"}
        assert held == {('a "new" one', ""), ("org/pirate", COMMIT)}
        server.process.terminate()
        assert server.process.wait(20) == 0
    assert "Traceback" not in log.read_text()
    manual = (Path(__file__).parents[2] / "docs" / "weights.md").read_text()
    names = {name for name, *_ in metrics if name.startswith("slotwise_")}
    assert [
        name for name in names if f"`{name.removeprefix('slotwise_server_')}" not in manual
    ] == []


def test_a_parent_that_cannot_be_listed_ends_no_server(tmp_path):
    add_adapter((parent := tmp_path / "adapters") / "lora")
    log = tmp_path / "log"
    with log.open("w") as stderr, ServerProcess("serve-weights", parent, stderr=stderr) as server:
        parent.rename(tmp_path / "elsewhere")
        parent.symlink_to(parent)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "cannot rescan, so nothing has changed" in log.read_text())
        with WeightClient(server.address, "lora", "tcp") as client:
            assert client.load()["A"].tolist() == list(b"ab")


def test_new_folders_take_no_descriptors_from_clients(tmp_path):
    (parent := tmp_path / "adapters").mkdir()
    launcher, log = ["prlimit", "--nofile=64:", *SLOTWISE], tmp_path / "log"
    arguments = "serve-weights", parent, "--max-connections", 600
    with (
        log.open("w") as stderr,
        ServerProcess(*arguments, launcher=launcher, stderr=stderr) as server,
    ):

        def room():
            soft, _ = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
            return soft - len(os.listdir(f"/proc/{server.process.pid}/fd"))

        before = room()
        for number in range(20):
            add_adapter(parent / str(number))
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "rescanned" in log.read_text())
        assert room() >= before > 600


def test_a_small_install_serves_and_asks_and_outlives_sighup(store, records, tmp_path):
    absent = dict.fromkeys(["torch", "zlib_ng", "prometheus_client"])
    launcher, log = launcher_after(f"import sys; sys.modules.update({absent})"), tmp_path / "log"

    def run(*arguments):
        return subprocess.run([*launcher, *arguments], capture_output=True, text=True, timeout=120)

    with (
        log.open("w") as stderr,
        ServerProcess("serve-experts", store, launcher=launcher, stderr=stderr) as server,
    ):
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: "SIGHUP changes nothing" in log.read_text())
        asked = run("status", server.address)
        assert (asked.returncode, "expert server, healthy" in asked.stdout) == (0, True)
    refused = run("serve-experts", store, "--listen", "127.0.0.1:0", "--metrics-port", "0")
    assert refused.stderr == "slotwise: --metrics-port needs `pip install prometheus-client`\n"


ENDLESS_READING = """
import threading, zlib
def crc32(*_):
    print("reading", flush=True)
    threading.Event().wait()
zlib.crc32 = crc32
"""


@pytest.mark.parametrize("command", ["serve-experts", "serve-weights"])
def test_signals_while_a_server_starts(store, command):
    folder = store if command == "serve-experts" else store.parent / "model"
    arguments = [*launcher_after(ENDLESS_READING), command, folder, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("reading")
            server.send_signal(signal.SIGHUP)
            server.terminate()
            assert server.wait(20) == 0
        finally:
            server.kill()


def test_sigterm_that_another_thread_takes_ends_a_starting_server(store):
    on_the_reader = """
import signal, threading, time, zlib
def crc32(*_):
    time.sleep(0.5)  # until the main thread waits for this one
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
    threading.Event().wait()
zlib.crc32 = crc32
"""
    arguments = [*launcher_after(on_the_reader), "serve-experts", store, "--listen", "127.0.0.1:0"]
    assert subprocess.run(arguments, timeout=20).returncode == 0


def test_sigterm_does_not_wait_for_a_save_to_be_read(tmp_path):
    samples.write_safetensors(tmp_path / "lora" / "adapter_model.safetensors", {})
    launcher = launcher_after(ENDLESS_READING)
    with ServerProcess("serve-weights", tmp_path, launcher=launcher) as server:
        add_adapter(tmp_path / "lora")
        with dial(server.address) as client:
            client.sendall(frame(b"lora"))
            assert server.process.stdout.readline().startswith("reading")
            server.process.terminate()
            assert server.process.wait(20) == 0


def test_a_folders_name_stays_text_in_an_error(tmp_path):
    (tmp_path / "\x1b[2J").mkdir()
    assert (
        r"/\x1b[2J has no" in slotwise("serve-weights", tmp_path, "--listen", "127.0.0.1:0").stderr
    )


def test_the_manuals_systemd_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    manual = (Path(__file__).parents[2] / "docs" / "weights.md").read_text()
    [unit] = re.findall(r"```ini\n(.*?)```", manual, re.DOTALL)
    start = re.search(r"^ExecStart=(.*)", unit.replace("\\\n", " "), re.MULTILINE)[1]
    program, command, *arguments = shlex.split(start)
    get_command(app).commands[command].make_context(command, arguments)  # refuses a wrong option
    path = tmp_path / "slotwise-weights.service"
    path.write_text(unit.replace(program, sys.executable))
    check = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    result = subprocess.run(check, capture_output=True, text=True, timeout=120)
    # An unknown key or a bad value is only a warning.
    assert (result.returncode, path.name in result.stderr) == (0, False), result.stderr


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
        ("serve-experts {store} --listen {free} --metrics-port {port}", "cannot serve metrics"),
        ("status {taken} --timeout nan", "positive number"),
        ("serve-weights {model} --listen {free} --tls-cert a --tls-ca b", "TLS files a, b"),
    ],
)
def test_a_mistake_gets_one_line(store, tmp_path, command, cause):
    with ExpertServer(store, rails=None) as other:
        values = {"store": store, "model": store.parent / "model", "taken": other.address}
        values["port"] = other.address.rpartition(":")[2]
        words = [word.format(free="127.0.0.1:0", **values) for word in command.split()]
        result = slotwise(*words, cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert any(option in line for option in cause.split("|"))
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
