"""Tests that need an engine are collected only in its environment: see `make test-engines`."""

from contextlib import ExitStack
from importlib import import_module

import pytest

from slotwise.rdma.transport.tls import server_context
from tests.certificates import mutual_tls
from tests.engines.installed import ENGINE

collect_ignore = [name for name in ("sglang", "vllm") if name != ENGINE]
if not ENGINE:
    collect_ignore += ["test_entry_points.py", "test_replayed_step.py"]


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    from tests.engines import models

    with models.served(models.smollm2(), tmp_path_factory.mktemp("smollm2")) as model:
        yield model


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    from tests.engines import models

    checkpoint = models.windowed(tmp_path_factory.mktemp("checkpoint") / "windowed")
    with models.served(checkpoint, tmp_path_factory.mktemp("windowed")) as model:
        yield model


@pytest.fixture(scope="session")
def engine():
    """The engine's `Layer`, and its names for our backend and FlashInfer's."""
    return import_module(f"tests.engines.{ENGINE}.layer")


@pytest.fixture
def tiny(tmp_path):
    """Serves the random model that `models` makes under a name."""
    from tests.engines import models

    def tiny(name, remote_experts=False, over_tls=False, **options):
        tls = None
        if over_tls:
            server, client = mutual_tls(tmp_path)
            tls = server_context(*server)
        checkpoint = getattr(models, name)(tmp_path / "checkpoint" / name)
        model = stack.enter_context(models.served(checkpoint, tmp_path, tls))
        if over_tls:
            model.options |= zip(("tls_cert", "tls_key", "tls_ca"), client, strict=True)
        if remote_experts:
            return stack.enter_context(models.with_remote_experts(model, tmp_path, tls, **options))
        return model

    with ExitStack() as stack:
        yield tiny
