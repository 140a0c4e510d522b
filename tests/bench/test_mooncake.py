"""Mooncake listens on every interface, so its benchmark starts it only where there is no other."""

import socket
import sys

import pytest

from bench.rdma import mooncake_peer


@pytest.mark.parametrize("step", [mooncake_peer.engine, mooncake_peer.Setting().tune_namespace])
def test_nothing_is_started_or_tuned_beside_another_interface(step, monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    # Should the guard fail, neither Mooncake nor the host's settings are within reach.
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    monkeypatch.setattr(mooncake_peer, "SYSCTLS", tmp_path)
    with pytest.raises(RuntimeError, match="would listen on eth0"):
        step()
    assert not list(tmp_path.iterdir())
